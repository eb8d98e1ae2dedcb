"""SPMD partitioning: from a computation on whole arrays to the one that each rank runs."""
