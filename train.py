"""Train a model: `torchrun train.py --algo grpo`, or the same with `python`. --help lists the flags."""

import sys

if __name__ == "__main__":
    # Imported here, because every process that a reward function spawns imports this file again.
    from nanorl.run.cli import main_and_exit

    main_and_exit(["train", *sys.argv[1:]])
