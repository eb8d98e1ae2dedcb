"""Starting a job on this machine: `graphc launch` and `graphc.spawn`."""
