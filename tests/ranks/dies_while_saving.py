"""train.py, but the second rank is killed halfway through its shard of step 4."""

import os
import signal
import sys

from nanorl.run.cli import main
from nanorl.storage import checkpoints
from nanorl.support.files import write_tensors


def write_and_die(path, tensors):
    write_tensors(path, tensors)
    if path.parent.stem == "step-4" and path.stem == "rank-1":
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    checkpoints.write_tensors = write_and_die
    sys.exit(main(["train", *sys.argv[1:]]))
