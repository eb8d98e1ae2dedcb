"""Deciding which nodes share a kernel."""
