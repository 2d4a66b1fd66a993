"""Train a model: `torchrun train.py --algo grpo`, or the same with `python`. --help lists the flags."""

import sys

from nanorl.run.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
