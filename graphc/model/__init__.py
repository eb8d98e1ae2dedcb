"""What users hold: a graph, its params, and the programs compiled from it."""
