"""`python -m paradev` is the `paradev` command."""

import sys

from paradev.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
