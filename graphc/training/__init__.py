"""Training a graph on data."""
