"""From a fused part to a layout, and from layouts to CUDA source. One module a family."""
