"""Programs that were written against an earlier release keep working. No code of nanorl's own uses these names."""

import importlib
import sys
from dataclasses import replace
from types import ModuleType

from torch import Tensor

from nanorl.collect import fill_batch
from nanorl.hyperparameters import Hyperparameters
from nanorl.learner import Learner
from nanorl.loop import Trainer
from nanorl.losses.bradley_terry import REWARD_MODEL
from nanorl.rollouts import Rollouts

# A module's released name -> the modules that hold its names today. All are under nanorl.
MOVED = {
    "algorithms": ["run.algorithms"],
    "batching": ["engine.batching"],
    "cli": ["run.cli"],
    "clock": ["support.clock"],
    "config": ["run.config"],
    "console": ["support.console"],
    "fast_paths": ["engine.chunked_logits", "engine.attention", "engine.packed_weights", "engine.graphs"],
    "files": ["support.files"],
    "logprobs": ["logprobs", "engine.chunked_logits"],
    "loop": ["loop", "support.compatibility"],
    "parallel": ["engine.parallel"],
    "problems": ["tasks.problems"],
    "run.reward_run": ["run.held_out"],
    "run.signals": ["support.signals"],
    "run_folder": ["run.run_folder"],
    "sample": ["run.sample"],
    "settings": ["support.settings", "support.flags"],
    "task_settings": ["tasks.settings"],
    "tasks.environment": ["collect", "tasks.questions"],
    "tiny": ["run.tiny"],
    "user_code": ["support.user_code"],
    "version": ["support.version"],
}


def install() -> None:
    """A module that only moved gets its old name as a second one. One that was split gets the names of its parts."""
    for old, places in MOVED.items():
        parts = [importlib.import_module(f"nanorl.{place}") for place in places]
        module = parts[0] if len(parts) == 1 or places[0] == old else ModuleType(f"nanorl.{old}")
        for part in parts:
            for name, value in list(vars(part).items()):
                if not name.startswith("_"):
                    vars(module).setdefault(name, value)
        sys.modules[f"nanorl.{old}"] = module
        package, _, name = f"nanorl.{old}".rpartition(".")
        setattr(sys.modules[package], name, module)
    Trainer.weigh = Trainer.compute_advantages  # type: ignore[attr-defined]
    Trainer.collect = lambda self, sample: fill_batch(iter(sample, None), self.algorithm, self.hp)  # type: ignore[attr-defined]


def fit_pairs(reward_model: Learner, batch: Rollouts, micro_batch_tokens: int) -> tuple[Tensor, float]:
    """One optimizer step of a reward model. Returns the scores [rows] before it, and the gradient's norm."""
    trainer = Trainer(REWARD_MODEL, Hyperparameters(micro_batch_tokens=micro_batch_tokens), reward_model)
    [[update]] = trainer.step(replace(batch, score=batch.score.new_ones(len(batch))))
    return update.logp.sum(-1), update.grad_norm
