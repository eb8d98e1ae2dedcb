"""Automatic differentiation, and rematerialisation."""
