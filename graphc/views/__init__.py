"""Seeing a plan: as a picture, and as measured."""
