"""Run under torchrun: trains, and then prints the names of this rank's threads as a JSON list."""

import json
import sys
from pathlib import Path

from nanorl.run.cli import main

if __name__ == "__main__":
    status = main(["train", *sys.argv[1:]])
    names = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
    sys.stdout.write(json.dumps(names) + "\n")  # one write, so that the ranks' lines do not mix
    sys.exit(status)
