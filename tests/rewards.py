"""Reward functions that the tests pass to --reward."""

import os
import signal
import time


def odd_share(completion_ids):
    """It varies within nearly every group, even for a random model."""
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def starts_odd(completion_ids):
    """About a quarter of the groups of three are tied."""
    return [float(ids[0] % 2) for ids in completion_ids]


def zero(completions):
    return [0.0] * len(completions)


def sabotage(completions, trainer_state):
    """Adds nothing. SABOTAGE="rank step action" makes that rank fail during that step, which counts from 1."""
    rank, step, action = os.environ.get("SABOTAGE", "- - -").split()
    if rank == os.environ.get("RANK", "0") and step == str(trainer_state.global_step + 1):
        if action == "raise":
            raise ValueError("sabotage")
        if action == "sleep":
            time.sleep(9)
        else:
            os.kill(os.getpid(), getattr(signal, action))
    return zero(completions)
