"""Maps and views."""
