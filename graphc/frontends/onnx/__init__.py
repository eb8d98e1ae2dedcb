"""Importing ONNX models. Only the modules in this package need the `onnx` package."""
