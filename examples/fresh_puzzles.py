"""A task of reasoning-gym (`pip install reasoning-gym`), with a fresh problem for every seed and its own scorer.

python train.py --recipe examples/fresh_puzzles.toml
"""

from typing import Any

import reasoning_gym


class Puzzle:
    """An environment with one turn. `task` and `settings` are those of reasoning_gym.create_dataset."""

    def __init__(self, task: str, **settings: Any) -> None:
        self.task = task
        self.settings = settings

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self.dataset = reasoning_gym.create_dataset(self.task, size=1, seed=seed, **self.settings)
        self.entry = self.dataset[0]
        return self.entry["question"], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        score = self.dataset.score_answer(answer=action.strip(), entry=self.entry)
        return "", score, True, False, {"solved": score == 1}  # the scorer also gives partial credit


def chain_sum() -> Puzzle:
    return Puzzle("chain_sum", min_terms=2, max_terms=3, min_digits=1, max_digits=2)
