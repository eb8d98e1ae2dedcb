"""Scans after autodiff: hoisting, outlining, persistent kernels and graph replay."""
