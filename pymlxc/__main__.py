"""`python -m pymlxc` runs the command line."""

import sys

from pymlxc.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
