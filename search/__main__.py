"""`python -m search COMMAND`."""

import sys

from search import _cli

if __name__ == "__main__":
    sys.exit(_cli.main())
