"""What do long observations and slow steps cost? `python benchmarks/environments.py`"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import nanorl
from nanorl import Env, Sampling, Step, play

MODEL, TOKENS, EPISODES, SLEEP = "HuggingFaceTB/SmolLM2-135M-Instruct", 500, 64, 0.2


class Reader(Env):
    """A prompt, one action token, an observation, and one more action token."""

    def __init__(self, prompt: int, observation: int) -> None:
        self.prompt, self.observation = [5] * prompt, [6] * observation

    def reset(self) -> list[int]:
        return self.prompt

    def ends_turn(self, action: list[int]) -> bool:
        return True

    def step(self, action: list[int]) -> Step:
        return Step(observation=self.observation)


class Sleeper:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.turns = seconds, 0

    def reset(self, seed: int) -> tuple[str, dict[str, float]]:
        return "Say hi.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, float]]:
        time.sleep(self.seconds)
        self.turns += 1
        return "Again.", 0.0, self.turns == 3, False, {}


def median_seconds(work: Callable[[], object]) -> float:
    work()  # a warm-up
    times = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def observations() -> None:
    model = nanorl.load(MODEL, device="cpu").model

    def seconds(prompt: int, observation: int) -> float:
        sampling = Sampling(max_new_tokens=observation + 2)
        return median_seconds(partial(play, model, [[Reader(prompt, observation)]], [0], sampling))

    short = seconds(1, 1)
    as_prompt, as_observation = seconds(1 + TOKENS, 1) - short, seconds(1, 1 + TOKENS) - short
    print(f"{TOKENS} more tokens cost {as_prompt:.2f} s in a prompt, and {as_observation:.2f} s in an observation.")
    print(f"That is {as_observation / as_prompt:.2f} prefills, in {model.norm.weight.dtype}.")


def waits() -> None:
    policy = nanorl.tiny_model()
    policy.tokenizer.stop_ids[:] = range(257)  # every turn is one token long, so every episode has its three turns
    hp = nanorl.Hyperparameters(prompts_per_step=EPISODES // 8, group_size=8)

    def seconds(sleep: float) -> float:
        source = nanorl.make_source(policy, env=partial(Sleeper, sleep), algo="grpo", hp=hp)
        return median_seconds(partial(source.collect, policy.model))

    waited, one_by_one = seconds(SLEEP) - seconds(0), 3 * EPISODES * SLEEP
    print(f"{EPISODES} episodes of three steps that sleep for {SLEEP} s wait {waited:.2f} s in all.")
    print(f"One after another, they would wait {one_by_one:.1f} s, which is {one_by_one / waited:.0f} times as long.")


if __name__ == "__main__":
    observations()
    waits()
