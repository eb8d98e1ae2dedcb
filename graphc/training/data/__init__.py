"""From files as people have them, to batches on a device; and from results back to files."""
