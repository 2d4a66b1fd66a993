"""Each example's loop, whole and in two parts, in one launch of several ranks. The arguments: a model and a folder."""

import sys
from pathlib import Path
from unittest import mock

import torch

import nanorl
from nanorl.engine import parallel
from tests.test_own_loop_state import train_with
from tests.test_research_examples import ON_RANKS, SETTINGS

model, folder = sys.argv[1:]
loops = {example.__name__: example.train for example in ON_RANKS}
loops["NAdam"] = lambda config: train_with(torch.optim.NAdam, config)  # its state also has scalars
with parallel.process_group(torch.device("cpu"), timeout_minutes=30), mock.patch("nanorl.report.curves.draw"):
    for name, loop in loops.items():
        for part, settings in [("whole", {}), ("parts", {"steps": 2}), ("parts", {"resume": True})]:
            loop(nanorl.Config(**SETTINGS | settings, model=model, out=Path(folder, name, part)))
