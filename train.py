"""The same as `xrayfuse train`."""

import sys

from xrayfuse.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
