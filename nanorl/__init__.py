"""Reinforcement learning for language models, from scratch.

README.md gives the reading order, and docs/python.md describes the names below.
"""

from nanorl.answers.check import is_correct
from nanorl.collect import fill_batch
from nanorl.drawing import Sampling
from nanorl.env import Env, Step
from nanorl.hyperparameters import Hyperparameters
from nanorl.learner import Learner
from nanorl.logprobs import sequence_scores, token_logprobs, token_values
from nanorl.loop import Trainer, with_advantages
from nanorl.lora import LoRA
from nanorl.losses import Algorithm
from nanorl.model import Architecture, Transformer
from nanorl.report.comparison import compare
from nanorl.report.metrics import step_metrics
from nanorl.report.page import view
from nanorl.rollouts import Episode, Rollouts
from nanorl.run.cli import command_line
from nanorl.run.config import Config
from nanorl.run.evaluate import evaluate
from nanorl.run.own_loop import make_source, task_rows, tiny_model
from nanorl.run.policy import Policy, load
from nanorl.run.run import Run
from nanorl.run.training import lr_factor, train
from nanorl.sampler import generate, play
from nanorl.storage.run_folder import read_metrics
from nanorl.support.console import TrainingStopped, UserError
from nanorl.support.version import __version__

__all__ = [
    # Whole runs
    "Config",
    "train",
    "evaluate",
    "read_metrics",
    "view",
    "compare",
    "load",
    "Policy",
    "is_correct",
    "UserError",
    "TrainingStopped",
    "__version__",
    # A copy of train.py
    "command_line",
    "Run",
    "lr_factor",
    # A loop of your own
    "task_rows",
    "tiny_model",
    "make_source",
    "Hyperparameters",
    "Algorithm",
    "Rollouts",
    "Learner",
    "LoRA",
    "Trainer",
    "step_metrics",
    "token_logprobs",
    "with_advantages",
    # Below text, in token ids
    "Architecture",
    "Transformer",
    "Episode",
    "Env",
    "Step",
    "Sampling",
    "generate",
    "play",
    "fill_batch",
    "token_values",
    "sequence_scores",
]
