"""The `cuda` device. Only this package imports PyCUDA and cuda-bindings, and only on demand."""
