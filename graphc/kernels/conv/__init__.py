"""Convolutions, as implicit GEMMs."""
