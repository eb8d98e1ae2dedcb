"""From fused fusions to a plan: launches in order, and a place in memory for every buffer."""

from graphc.schedule import text

__all__ = ["text"]
