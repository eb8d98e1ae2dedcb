"""From fusions to a plan: launches in order, and a place in memory for every buffer."""
