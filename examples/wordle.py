"""Wordle, for a chat model.

python sample.py --model HuggingFaceTB/SmolLM2-135M-Instruct --env examples/wordle.py:Wordle --max-new-tokens 400
"""

import re
from collections import Counter
from random import Random
from typing import Any

WORDS = """
    apple beach brain bread chair cloud dance dream earth field flame fruit ghost glass grape green heart horse house
    juice knife lemon light money mouse music night ocean paper party piano plant queen river robot round sheep smile
    snake stone storm sugar table tiger train voice water whale world zebra
"""
GUESSES = 6
RULES = (
    f"Let's play Wordle. Find my five-letter word in {GUESSES} guesses. After each guess I mark its letters: "
    "green is in the right place, yellow is elsewhere in the word, and grey is not in it. Reply with one word."
)


def marks(guess: str, secret: str) -> list[str]:
    """Each letter of the secret can make only one letter of the guess green or yellow."""
    unmatched = Counter(wanted for given, wanted in zip(guess, secret, strict=True) if given != wanted)
    colours = []
    for given, wanted in zip(guess, secret, strict=True):
        if given == wanted:
            colours.append("green")
        elif unmatched[given]:
            unmatched[given] -= 1
            colours.append("yellow")
        else:
            colours.append("grey")
    return colours


class Wordle:
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """With --data, each row's `word` is the secret."""
        self.secret = options["word"].lower() if options else Random(seed).choice(WORDS.split())
        self.guesses = 0
        self.found: set[int] = set()  # the places that have been green
        return RULES, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.guesses += 1
        is_last = self.guesses == GUESSES
        words = re.findall(r"\b[a-z]{5}\b", action.lower())
        if len(words) != 1:  # a list of words must not earn more than one guess does
            return "Reply with one five-letter word.", 0.0, is_last, False, {"won": False}

        guess = words[0]
        colours = marks(guess, self.secret)
        # A beginner seldom wins, so each newly green place earns a little too. A whole game is worth at most 1.
        newly_green = {place for place, colour in enumerate(colours) if colour == "green"} - self.found
        self.found |= newly_green
        won = guess == self.secret
        reward = 0.1 * len(newly_green) + 0.5 * won
        observation = ", ".join(f"{letter} {colour}" for letter, colour in zip(guess, colours, strict=True))
        return observation, reward, won or is_last, False, {"won": won}
