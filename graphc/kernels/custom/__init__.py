"""Kernels from users' own templates."""
