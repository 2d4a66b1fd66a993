"""Ten times the prompts in a step: `python benchmarks/growth.py`. The step is otherwise that of step.py.

With `--inputs`: ten times each shape of input in input_shapes.py, for the readers and the answer checker.
"""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from input_shapes import SHAPES
from step import run_ours
from turns import Turn, conclude, flags, questions, take_turns


def cost(work: Callable[[], object]) -> tuple[float, int]:
    """The least CPU seconds of three tries, which other programs disturb little, and the peak of Python's memory."""
    seconds = []
    for _ in range(3):
        began = time.process_time()
        work()
        seconds.append(time.process_time() - began)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def grow_inputs(as_json: bool) -> None:
    print("| Ten times the | From | Seconds | Times the time | Times the memory |\n|---|---|---|---|---|")
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (count, prepare) in SHAPES.items():
            (short, small), (long, large) = (cost(prepare(size, Path(folder))) for size in (count, 10 * count))
            ratios[name] = long / short
            print(f"| {name} | {count:,} | {short:.4f} | {long / short:.1f} | {large / small:.1f} |", flush=True)
    print(json.dumps(ratios) if as_json else f"\nAt most {max(ratios.values()):.1f} times the time.")


def main() -> None:
    parser = flags(__doc__, rounds=1)
    parser.add_argument("--prompts", type=int, default=2, help="in the smaller step")
    parser.add_argument("--inputs", action="store_true", help="grow files, logs and answers, and not the step")
    given = parser.parse_args()
    if given.inputs:
        return grow_inputs(given.json)
    sizes = {f"{count} prompts": count for count in (given.prompts, 10 * given.prompts)}
    if given.side:  # only the small step warms up, which counts against the large one
        count = sizes[given.side]
        return run_ours(questions(given.data)[:200], Turn(warm_up=count == given.prompts), count)
    small, large = take_turns([*sizes], given.rounds).values()
    ratios = {name: large[name] / small[name] for name in ("seconds", "peak_memory_gb")}
    conclude("{:.1f} times the time, and {:.2f} times the memory".format(*ratios.values()), ratios, given.json)


if __name__ == "__main__":
    main()
