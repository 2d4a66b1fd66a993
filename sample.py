"""Sample from a model, or evaluate it: `python sample.py --model RUN_FOLDER "47+38="`."""

import sys

from nanorl.run.cli import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
