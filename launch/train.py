"""torchrun [--nproc-per-node N] launch/train.py +stage=hd4 [overrides]"""

import sys

from hdtrain.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
