"""The built-in tasks. Each is one entry: where its problems come from, its defaults, and its tiny model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanorl.data.problems import Split
from nanorl.data.settings import TaskSettings
from nanorl.pretrained import Chat
from nanorl.rollouts import Episode
from nanorl.support.console import UserError
from nanorl.tasks import generated, gsm8k, guess, sentiment, tldr


@dataclass(frozen=True, kw_only=True)
class BuiltInTask:
    defaults: dict[str, Any] = field(default_factory=dict)  # a recipe or a flag overrides them

    # Its problems come from one of these.
    generate: Callable[[], Split] | None = None
    download: Callable[[], Path] | None = None  # ordinary data, which --data may replace
    preferences: Callable[[Path | None, bool, TaskSettings], Split] | None = None  # (--data, whether to give pairs)
    game: Callable[[], Any] | None = None  # --env takes the task's name for it too

    # The tiny model.
    tiny_defaults: dict[str, Any] = field(default_factory=dict)  # for algorithms that sample
    tiny_critic_defaults: dict[str, Any] = field(default_factory=dict)  # over those, for a critic without groups
    tiny_config: dict[str, Any] = field(default_factory=dict)  # changes to its config.json
    tiny_phrases: tuple[str, ...] = ()  # each gets a token of its own
    warm_up: Callable[[Chat], list[list[Episode]]] | None = None  # what it imitates, if not the problems' answers


TASKS = {
    "addition": BuiltInTask(generate=generated.addition, defaults={"max_new_tokens": 6}),
    "sorting": BuiltInTask(
        generate=generated.sorting,
        defaults={"max_new_tokens": 32},
        # A long answer needs every letter right, and larger steps lose that.
        tiny_defaults={"lr": 3e-4, "prompts_per_step": 16, "steps": 100},
        tiny_critic_defaults={"group_size": 1, "prompts_per_step": 128},  # it learns more from many different prompts
    ),
    "word-problems": BuiltInTask(
        generate=generated.word_problems,
        defaults={
            "max_new_tokens": 20,
            "temperature": 0.7,
            "lr": 2e-5,  # at twice this, training every weight can damage the model's arithmetic
            "lr_decay": "linear",
            "steps": 70,
            "eval_every": 35,
            "eval_problems": 200,
            "epochs": 1,
            "mini_batches": 1,
        },
    ),
    "think": BuiltInTask(
        generate=generated.digit_sums,
        defaults={"max_new_tokens": 16},
        tiny_defaults={"lr": 3e-4, "prompts_per_step": 32, "steps": 60, "start_steps": 600, "eval_every": 20},
        tiny_phrases=("<think>", "</think>", "Answer: "),
    ),
    "arithmetic": BuiltInTask(generate=generated.arithmetic, defaults={"max_new_tokens": 256, "eval_problems": 100}),
    "calculator": BuiltInTask(
        generate=generated.long_sums,
        defaults={"max_new_tokens": 40, "tools": ("calculator",)},
        # The warm-up must teach it to copy a sum into a call, which its accuracy would hardly show.
        tiny_defaults={"lr": 3e-4, "prompts_per_step": 16, "steps": 50, "start_steps": 600, "eval_problems": 500},
    ),
    "guess": BuiltInTask(
        game=guess.Guess,
        defaults={"env": "guess"},
        tiny_defaults={
            "lr": 1e-3,
            "prompts_per_step": 30,
            "mini_batches": 1,
            "steps": 400,
            "start_steps": 550,  # a longer warm-up would match its teacher, who wins 55% of the games
            "weight_decay": 0.0,
            "eval_every": 100,
            "max_new_tokens": 64,
        },
        tiny_config={"num_hidden_layers": 2, "num_attention_heads": 4},
        tiny_phrases=(guess.PROMPT, "higher", "lower"),  # its episodes are then a third as long
        warm_up=guess.demonstrations,
    ),
    "gsm8k": BuiltInTask(download=gsm8k.download, defaults={"max_new_tokens": 256}),
    "sentiment": BuiltInTask(preferences=sentiment.load, defaults={"max_new_tokens": 32, "max_answer_tokens": 32}),
    "tldr": BuiltInTask(
        preferences=tldr.load, defaults={"max_new_tokens": 53, "max_answer_tokens": 53, "max_prompt_tokens": 640}
    ),
}


def entry(task: str | None) -> BuiltInTask:
    """An empty one, if the problems are the user's own."""
    if task and task not in TASKS:
        raise UserError(f"--task {task} is unknown. Choose {', '.join(TASKS)}, or give a file with --data.")
    return TASKS[task] if task else BuiltInTask()


def check_has_reward(task: str | None, has_reward: bool) -> None:
    if entry(task).preferences and not has_reward:
        raise UserError(
            f"--task {task} has no gold answers. Train a reward model with --algo reward, and give its folder to "
            "--reward. docs/algorithms.md has the three commands."
        )
