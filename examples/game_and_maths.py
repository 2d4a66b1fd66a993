"""A game of TextArena beside a maths task, in one run. It needs `pip install textarena`.

    python examples/game_and_maths.py HuggingFaceTB/SmolLM2-135M-Instruct

Each task has its own prompt, reward and limits. Its figures are tasks/NAME/... and eval/tasks/NAME/...
"""

import sys
from typing import Any

import textarena

import nanorl


class Arena:
    """A game of TextArena for one player, in Gymnasium's interface."""

    def __init__(self, name: str = "GuessTheNumber-v0-raw") -> None:  # without -raw, it repeats all earlier turns
        self.game = textarena.make(name)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.game.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        done, _ = self.game.step(action)
        if not done:
            return self._news(), 0.0, False, False, {}
        rewards, about = self.game.close()  # TextArena pays only at the end
        return about[0]["reason"], rewards[0], True, False, {"invalid_move": about[0]["invalid_move"]}

    def _news(self) -> str:
        """What the game has said since the last turn. It also echoes the player, whose words the model has already."""
        player, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != player)


TASKS: dict[str, dict[str, Any]] = {
    "maths": {"task": "word-problems", "weight": 2},  # two prompts in three
    "game": {"env": Arena, "max_new_tokens": 256, "max_turns": 10, "eval_problems": 20},
}

if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    run = nanorl.train(nanorl.Config(model=model, tasks=TASKS, prompts_per_step=6, steps=50, lr=1e-5))
    assert run  # only a dry run has no folder
    first, *_, last = nanorl.read_metrics(run)
    for name in TASKS:
        metric = f"eval/tasks/{name}/reward"
        print(f"{name}: the held-out reward went from {first[metric]:.2f} to {last[metric]:.2f}")
