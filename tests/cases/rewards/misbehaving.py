"""Reward functions that do what real ones sometimes do. Those that fail do so at step 7."""

import os
import sys
import time
from pathlib import Path

import torch


def plain(completions):
    return [float(len(text) % 2 + text.endswith("1")) for text in completions]


def sorts(completions):
    completions.sort()
    return [0.0] * len(completions)


def hangs(completions, trainer_state):
    if trainer_state.global_step == 7:
        time.sleep(3600)
    return plain(completions)


def exits(completions, trainer_state):
    if trainer_state.global_step == 7:
        sys.exit()
    return plain(completions)


def changes_folder(completions):
    os.chdir(Path.home())
    return plain(completions)


def turns_off_gradients(completions):
    torch.set_grad_enabled(False)
    return plain(completions)
