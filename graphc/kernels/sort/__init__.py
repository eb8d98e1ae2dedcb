"""Merge sort."""
