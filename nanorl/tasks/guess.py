"""The built-in game. It has Gymnasium's interface, and you can copy it as the start of your own environment."""

import functools
import re
from random import Random
from typing import Any

from nanorl.collect import TRAINING_SEEDS
from nanorl.pretrained import Chat
from nanorl.rollouts import Episode

NUMBERS = range(10, 40)
GUESSES = 5
PROMPT = "I have a number from 10 to 39. Guess it in five tries. Reply with one number, and I will say higher or lower."


class Guess:
    """Find a number from 10 to 39 in five guesses. Binary search always wins."""

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self.secret = Random(seed).choice(NUMBERS)
        self.guesses = 0
        return PROMPT, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.guesses += 1
        numbers = re.findall(r"\b\d{1,9}\b", action)
        guess = int(numbers[-1]) if numbers else None
        info = {}
        if self.guesses == 1 and guess is not None and guess in NUMBERS:
            info["first_guess_from_middle"] = abs(guess - 24.5)
        if guess is None:
            reply = "say a number"
        elif guess == self.secret:
            reply = "right"
        else:
            reply = "higher" if self.secret > guess else "lower"
        won = guess == self.secret
        # Running out of guesses is a rule of the game, so the episode is terminated, and not truncated.
        return reply, float(won), won or self.guesses == GUESSES, False, info


def random_play(seed: int) -> list[str]:
    """The prompt, and then each guess and its reply, for a player who picks any number that is still possible.

    That player wins 55% of its games. The tiny model is warmed up on them.
    """
    game, random = Guess(), Random(f"player/{seed}")
    texts = [game.reset(seed)[0]]
    possible = list(NUMBERS)
    while True:
        guess = random.choice(possible)
        reply, _, terminated, _, _ = game.step(str(guess))
        if terminated:
            return [*texts, str(guess)]
        texts += [str(guess), reply]
        possible = [number for number in possible if (number > guess if reply == "higher" else number < guess)]


def demonstrations(chat: Chat) -> list[list[Episode]]:
    """That player's games in tokens, each as a group of one."""
    encode = functools.cache(chat.encode)
    groups = []
    for seed in TRAINING_SEEDS[:20_000]:
        prompt, *texts = random_play(seed)
        episode = Episode(encode(prompt), finished=True)
        for turn, text in enumerate(texts):
            if turn % 2:
                episode.append_observation(encode(text))
            else:
                for token in encode(text) + chat.stop_ids[:1]:
                    episode.append_action(token, 0.0)
        groups.append([episode])
    return groups
