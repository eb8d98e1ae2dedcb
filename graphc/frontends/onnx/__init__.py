"""ONNX import: a table of translations into our ops, one module a family."""
