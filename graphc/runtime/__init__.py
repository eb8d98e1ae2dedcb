"""Running plans: contexts, their memory, and the arrays in it."""
