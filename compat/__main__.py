"""`python -m compat`."""

import sys

from compat._tools.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
