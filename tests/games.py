"""Environments for the tests. A random model can play them all."""

import io
import os
import random
import sys
import time


class Parity:
    """Two to four turns. Each pays if the action's length has a hidden parity, which the reply gives away."""

    def reset(self, seed=None, options=None):
        self.random = random.Random(seed)
        self.turns_left = int(options["turns"]) if options else self.random.randint(2, 4)
        self.seed, self.hits = seed, 0
        return "Go:", {"planned": self.turns_left, "note": "no number"}

    def step(self, action):
        hit = len(action) % 2 == self.random.randrange(2)
        self.hits += hit
        self.turns_left -= 1
        return "yes" if hit else "no", 0.3 * hit - 0.1, self.turns_left == 0, False, {"hits": self.hits}


class Hangs(Parity):
    """From the second training step on, if a step has four groups of three."""

    made = 0

    def reset(self, seed):
        Hangs.made += seed >= 2**20
        return super().reset(seed)

    def step(self, action):
        if Hangs.made > 12:
            sys.stdout.write("hanging\n")
            sys.stdout.flush()
            time.sleep(100)
        return super().step(action)


class Careless(Parity):
    def step(self, action):
        os.chdir("..")
        sys.stdout = io.StringIO()
        return super().step(action)


class FailsOnRankOne(Parity):
    def step(self, action):
        if os.environ["RANK"] == "1" and self.seed >= 2**20:
            raise KeyError("lost")
        return super().step(action)


class Tally:
    """A tool with state, which pays for each call."""

    def reset(self, **row):
        self.calls = 0

    def add(self, terms: str):
        """Add numbers up."""
        self.calls += 1
        return sum(int(term) for term in terms.split("+"))

    def get_reward(self):
        return 0.25 * self.calls
