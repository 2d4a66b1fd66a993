"""Sample from a model, or evaluate it: `python sample.py --model RUN_FOLDER "47+38="`."""

import sys

if __name__ == "__main__":
    # Imported here, because every process that a reward function spawns imports this file again.
    from nanorl.run.cli import main_and_exit

    main_and_exit(["sample", *sys.argv[1:]])
