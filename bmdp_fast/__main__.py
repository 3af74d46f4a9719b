"""The process of the command, as ``bmdp-fast`` or ``python -m bmdp_fast``."""

import gc
import sys

from bmdp_fast.cli import main

OBJECTS_PER_COLLECTION = 500_000  # About as many as the imports make, none of which is garbage.


def run() -> None:
    """Run the command and exit. Searching the imports for garbage would take a fifth of a start."""
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    status = main()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run()
