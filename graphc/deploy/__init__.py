"""Exporting an artifact as a C library that needs nothing but the driver."""
