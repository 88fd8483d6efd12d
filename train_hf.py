"""The same as `hhrrs train`, as a script for `torchrun` and `accelerate launch`."""

import sys

from modeling_hhrrs.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
