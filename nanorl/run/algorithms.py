"""From --algo and --loss-mean to an Algorithm."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nanorl.engine import parallel
from nanorl.losses import Algorithm, grpo, ppo, reinforce, zero_without_advantage
from nanorl.losses.built_in import BUILT_IN
from nanorl.support import guest
from nanorl.support.console import TrainingStopped, UserError, brief
from nanorl.support.settings import path_text
from nanorl.support.user_code import import_file, name_of, place_of, source_files, text_of

_LOSS_MEANS = {
    "sum": reinforce.sequence_sum,
    "token": ppo.token_mean,
    "sequence": grpo.sequence_mean,
    "constant": grpo.constant_mean,
}
# A built-in algorithm reads one of these only if it has a default for it.
_METHOD_SETTINGS = (
    *("baseline", "gamma", "gae_lambda", "whiten_advantages", "whiten_rewards", "best_k", "dpo_beta"),
    *("clip_low", "clip_high", "dual_clip"),
    *("dynamic_sampling", "max_refills", "overlong_mask", "overlong_buffer", "overlong_penalty"),
)
_CRITIC_SETTINGS = ("value_clip", "value_coef", "critic", "critic_lr")
_NOT_FOR_PAIRS = ("reward", "kl_coef", "entropy_coef", "loss_mean")
_POLICY_SETTINGS = ("epochs", "mini_batches", "tools", "system_prompt", "chat_arg", "token_budget")
_TRAINING_SAMPLES = ("group_size", "importance_cap")
_ANY_SAMPLES = ("temperature", "sampler_rows", "eval_samples", "eval_greedy", "unfinished_score")


def name_or_algorithm(name: str, value: Any) -> str | Algorithm:
    """The check of the algo setting. A built-in Algorithm becomes its name, which the command line can resume."""
    if isinstance(value, Algorithm):
        return next((known for known, algorithm in BUILT_IN.items() if algorithm is value), value)
    if callable(value):
        raise UserError(f"algo must be a name, a .py file or a nanorl.Algorithm, not {brief(value)}.")
    return path_text(name, value)


def load_algorithm(name: str | Algorithm, loss_mean: str | None = None) -> Algorithm:
    if isinstance(name, Algorithm):
        algorithm = name
    elif name in BUILT_IN:
        algorithm = BUILT_IN[name]
    elif name.endswith(".py"):
        found = getattr(import_file(Path(name)), "ALGORITHM", None)
        if not isinstance(found, Algorithm):
            raise UserError(
                f"--algo {name}: the file must set ALGORITHM to a nanorl.Algorithm, as examples/gspo.py does."
            )
        algorithm = found
    else:
        raise UserError(f"--algo {name} is unknown. Choose {', '.join(BUILT_IN)}, or give your own .py file.")
    return replace(algorithm, weights=_LOSS_MEANS[loss_mean]) if loss_mean else algorithm


def is_built_in(algo: str | Algorithm) -> bool:
    return isinstance(algo, str) and algo in BUILT_IN


def unused_for_sampling(algorithm: Algorithm) -> list[str]:
    """SFT samples only to evaluate, and learning from pairs never samples."""
    if algorithm.source == "samples":
        return []
    return [*_TRAINING_SAMPLES, *(_ANY_SAMPLES if algorithm.source == "pairs" else ())]


def unused_settings(algo: str | Algorithm) -> list[str]:
    """Those that would do nothing. A user's algorithm may read any setting, except those of the sampler."""
    algorithm = load_algorithm(algo)
    unused = unused_for_sampling(algorithm)
    if not is_built_in(algo):
        return unused
    unused += [name for name in _METHOD_SETTINGS if name not in algorithm.defaults]
    if not algorithm.critic:
        unused += _CRITIC_SETTINGS
    if not algorithm.teacher:
        unused.append("teacher")
    if algorithm.source == "pairs":
        unused += _NOT_FOR_PAIRS
    if algorithm.scalar_head:
        unused += _POLICY_SETTINGS
    return unused


def own_parts(algorithm: Algorithm) -> dict[str, Callable[..., Any]]:
    """The functions in it that the user wrote, by the names of their fields."""
    return {role: part for role, part in vars(algorithm).items() if callable(part) and source_files([part])}


def guarded(algorithm: Algorithm) -> Algorithm:
    """The same algorithm, with the user's functions called as guests."""
    parts: dict[str, Any] = {role: _guarded_part(role, part) for role, part in own_parts(algorithm).items()}
    if "token_loss" in parts and algorithm.may_skip_rows:
        zero_without_advantage(parts["token_loss"])
    return replace(algorithm, **parts) if parts else algorithm


def _guarded_part(role: str, part: Callable[..., Any]) -> Callable[..., Any]:
    name = f"the algorithm's function {name_of(part)} (its {role})"

    @functools.wraps(part)
    def guarded_part(*arguments: Any) -> Any:
        # Every rank calls each part equally often. So they can all hear of one rank's failure, and save together.
        return parallel.together(functools.partial(_call_part, name, part, arguments))

    return guarded_part


def _call_part(name: str, part: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return guest.call(name, functools.partial(part, *arguments))
    except guest.Failed as failure:
        error = failure.error
    if isinstance(error, UserError | TrainingStopped | torch.OutOfMemoryError):  # these have their own messages
        raise error
    raise UserError(f"{name} failed: {place_of(error) or 'it'} raised {text_of(error)}.") from error


def files_of(algo: str | Algorithm) -> list[str]:
    """The files, or notebook cells, that hold the user's own code for this algorithm."""
    files = source_files(own_parts(load_algorithm(algo)).values())
    if isinstance(algo, str) and not is_built_in(algo):
        files.insert(0, algo)
    return list(dict.fromkeys(files))
