"""GEMMs of a few rows, or by quantized weights, which take as long as their weights do to read."""
