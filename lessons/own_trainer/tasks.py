"""The tasks that a student's trainer is given. All of them speak in token ids."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import torch

from lessons.worlds import Puzzles
from nanorl import Transformer


@dataclass(frozen=True)
class Task:
    prompts: Callable[[], list[list[int]]]  # each call gives new prompts for one batch, always the same number
    reward: Callable[[list[int], list[int]], float]  # of a prompt and one of its completions
    max_new_tokens: int
    stop_ids: list[int]  # the EOS (stop) tokens


Train = Callable[[Transformer, torch.optim.Optimizer, Task, int], None]  # model, optimizer, task, steps


def task_of(world: Puzzles, batch_prompts: int, seed: int) -> Task:
    random = Random(seed)
    questions = {tuple(question.prompt): question for question in world.train}

    def prompts() -> list[list[int]]:
        return [question.prompt for question in random.sample(world.train, batch_prompts)]

    def reward(prompt: list[int], completion: list[int]) -> float:
        return float(world.is_right(questions[tuple(prompt)], completion))

    return Task(prompts, reward, world.defaults["max_new_tokens"], world.tokenizer.stop_ids)
