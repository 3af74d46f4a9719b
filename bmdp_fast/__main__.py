"""Run the command as ``python -m bmdp_fast``."""

import sys

from bmdp_fast.cli import main

if __name__ == "__main__":
    sys.exit(main())
