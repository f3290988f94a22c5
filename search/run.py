"""`python -m search.run SWEEP`, which is `yolosweep run SWEEP`."""

import sys

from search import _cli

if __name__ == "__main__":
    sys.exit(_cli.main(["run", *sys.argv[1:]]))
