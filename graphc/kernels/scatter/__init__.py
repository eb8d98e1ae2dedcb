"""Scatters without atomics: segment sums over sorted ids."""
