"""Tools with state. The same class works as `environment_factory` in TRL's GRPOTrainer.

python train.py --model HuggingFaceTB/SmolLM2-135M-Instruct --tools examples/counter.py:Counter --dry-run
"""

import random
from typing import Any


class Counter:
    def reset(self, **row: Any) -> str:
        """The text that this returns is added to the prompt. nanorl seeds `random` before it calls this."""
        self.value = 0
        self.target = int(row.get("target") or random.randint(2, 9))
        return f"Bring the counter to {self.target}."

    def add(self, amount: int) -> int:
        """Add to the counter.

        Args:
            amount: How much to add

        Returns:
            The counter's new value
        """
        self.value += amount
        return self.value

    def get_reward(self) -> float:
        return float(self.value == self.target)
