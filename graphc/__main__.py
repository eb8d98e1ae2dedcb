"""The `graphc` command as a process of its own."""

import gc
import sys


def run() -> int:
    """Run the command line. What the imports make lives to the end, so no collection visits it."""
    gc.disable()
    from graphc.cli.main import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
