"""Data files, and the loops that train a graph on them or run it over them."""
