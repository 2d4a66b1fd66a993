"""Run under torchrun: trains each of a JSON list of settings in one process group, to pay for one start-up."""

import json
import sys

import torch

from nanorl.engine import parallel
from tests.support import train_without_curves

if __name__ == "__main__":
    with parallel.process_group(torch.device("cpu"), timeout_minutes=2):
        for settings in json.loads(sys.argv[1]):
            train_without_curves(**settings)
