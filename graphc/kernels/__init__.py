"""The kernel families, a folder each: from a fusion to its config, and from that to CUDA."""
