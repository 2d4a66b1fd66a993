"""Does one long row slow the short ones down? `python benchmarks/mixed_lengths.py`

One prompt of 2,000 tokens and 63 of 16 run apart, and then together. The update takes them in one micro-batch. The
tiny model is the harder case, since attention is most of its work.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from turns import CPU, DTYPE, MODEL, conclude, flags

import nanorl
from nanorl.losses.sft import SFT

LONG, SHORT = [[5] * 2000], [[6 + row] * 16 for row in range(63)]
CASES = {"long": LONG, "short": SHORT, "together": SHORT[:30] + LONG + SHORT[30:]}
Work = Callable[[list[list[int]]], object]


def phases(policy: nanorl.Policy) -> dict[str, Work]:
    trainer = nanorl.Trainer(SFT, nanorl.Hyperparameters(micro_batch_tokens=64 * 2048), policy.learner(lr=0.0))

    def prefill(prompts: list[list[int]]) -> object:
        return nanorl.generate(policy.model, prompts, range(len(prompts)), max_new_tokens=1, stop_ids=())

    def update(prompts: list[list[int]]) -> object:
        batch = nanorl.Rollouts.of([nanorl.Episode(ids, row, [1, 2, 3, 4]) for row, ids in enumerate(prompts)], CPU)
        return trainer.step(replace(batch, score=torch.ones(len(batch))))

    return {"prefill": prefill, "update": update}


def median_seconds(work: Work, rounds: int) -> dict[str, float]:
    work(SHORT)  # to warm up
    seconds: dict[str, list[float]] = {case: [] for case in CASES}
    for case in [*CASES] * rounds:
        began = time.perf_counter()
        work(CASES[case])
        seconds[case].append(time.perf_counter() - began)
    return {case: statistics.median(taken) for case, taken in seconds.items()}


def main() -> None:
    given, ratios = flags(__doc__).parse_args(), {}
    smollm = nanorl.load(MODEL, device="cpu", dtype="bfloat16" if torch.bfloat16 == DTYPE else "float32")
    print("| Model | Phase | The long row | The short rows | Together | Against the sum |\n|---|---|---|---|---|---|")
    for name, policy in {"tiny": nanorl.tiny_model(), "SmolLM2-135M": smollm}.items():
        for phase, work in phases(policy).items():
            long, short, together = median_seconds(work, given.rounds).values()
            ratio = ratios[f"{name}, {phase}"] = together / (long + short)
            print(f"| {name} | {phase} | {long:.2f} s | {short:.2f} s | {together:.2f} s | {ratio:.2f} |", flush=True)
    conclude(f"Together they take at most {max(ratios.values()):.2f} times the sum of the parts", ratios, given.json)


if __name__ == "__main__":
    main()
