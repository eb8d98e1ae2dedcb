"""The `graphc` command as a process of its own."""

import gc
import sys


def run() -> int:
    """Run the command line, with the imported modules frozen out of garbage collection."""
    gc.disable()
    from graphc.cli.main import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
