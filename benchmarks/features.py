"""Every feature's speed and memory: `python benchmarks/features.py`. It needs the dev extra, and nothing else running.

Each side has its own process, and warms up with a turn that is not timed. A training row times one step with one
update, on the same batches. Its peer is TRL, or the floor where TRL lacks the feature. The ratio is the peer's seconds
over nanorl's, so above 1 nanorl is faster.
"""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import sides
import workloads
from floor import floor
from peer import SAMPLERS, Tuning
from sides import Job
from turns import ALLOCATOR, Turn, conclude, flags, processes
from workloads import Inputs, Workload

HEAD = ["Feature", "Through", "Input", "nanorl", "Peer", "Its time", "Ratio", "Peak GB"]
Side = Callable[[Job], None]
Figures = dict[str, Any]


@dataclass(frozen=True)
class Floor:
    """The passes that follow sampling, as `floor` counts them."""

    passes: int
    critic_passes: int = 0


@dataclass(frozen=True)
class Feature:
    title: str
    input: Callable[[Inputs], str]
    ours: Side
    theirs: Side | Floor
    peer: str = "TRL"
    through: str = "Python"
    rounds: int = 3
    tuning: Tuning = Tuning()


def training(title: str, make: Callable[[Inputs], Workload], by_command: bool = False, **others: Any) -> Feature:
    def side(train: Callable[[Workload, Job], None]) -> Side:
        return lambda job: train(make(job.inputs), job)

    ours = side(sides.train_by_command if by_command else sides.train_in_python)
    through = "command" if by_command else "Python"
    feature = Feature(title, lambda inputs: make(inputs).batch(), ours, side(sides.train_in_trl), through=through)
    return replace(feature, **others)


PAGED = Tuning(sampler="continuous")  # of TRL's samplers, only this can share a long prefix between rows
FEATURES = {
    "system-prompt": training("GRPO, a system prompt of 400 tokens", workloads.system_prompt, rounds=1, tuning=PAGED),
    "twelve-prompts": training(
        "The same, against one prompt",
        workloads.system_prompt,
        theirs=lambda job: sides.train_in_python(workloads.system_prompt(job.inputs, prompts=1), job),
        peer="nanorl, 1 prompt",
    ),
    "tools": training("GRPO with tools, Granite 350M", workloads.tools, rounds=1, tuning=PAGED),
    "sft": training("SFT", workloads.sft),
    "dpo": training("DPO", workloads.dpo, tuning=Tuning(rows=2)),
    "sft-all": training("SFT, every weight", partial(workloads.sft, lora_rank=0), rounds=2),
    "reward": training("Reward model", workloads.reward_model, by_command=True, rounds=2, tuning=Tuning(rows=2)),
    "ppo": training("PPO, every weight", workloads.ppo, theirs=Floor(3, critic_passes=4), peer="floor", rounds=2),
    "distill": training("Distillation from 360M", workloads.distillation, by_command=True, rounds=1),
    "game": training("GRPO, a game of five turns", workloads.game, theirs=Floor(2), peer="floor", rounds=2),
    "evaluation": Feature(
        "Evaluation",
        lambda inputs: f"{len(sides.problems(inputs))} × 1, up to {sides.EVALUATION_TOKENS} tokens",
        sides.evaluate,
        sides.evaluate_in_transformers,
        peer="`transformers`",
        rounds=1,
    ),
    "data": Feature(
        "Loading data",
        lambda inputs: f"{sides.rows_to_load(inputs):,} rows",
        sides.load_data,
        sides.load_data_in_trl,
        rounds=1,
    ),
    "import": Feature(
        "`import`",
        lambda _: "",
        partial(sides.time_import, "import nanorl"),
        partial(sides.time_import, "from trl import GRPOTrainer"),
        rounds=1,
    ),
    "start-up": Feature(
        "Start-up and a step of SFT", lambda _: "2 rows", sides.start_up, sides.start_up_in_trl, "TRL", "command", 1
    ),
    "checkpoint": Feature(
        "Saving a checkpoint", lambda _: "1.6 GB", sides.save_checkpoint, sides.save_checkpoint_in_trl, rounds=2
    ),
    "save": Feature(
        "Saving a model", lambda _: "0.5 GB", sides.save_model, sides.save_model_in_transformers, "`transformers`"
    ),
}


def tunings(feature: Feature, given: argparse.Namespace) -> Iterator[Tuning]:
    rows, samplers = given.trl_rows or [feature.tuning.rows], given.trl_sampler or [feature.tuning.sampler]
    return itertools.starmap(Tuning, itertools.product(rows, samplers))


def measure(name: str, tuning: Tuning, given: argparse.Namespace) -> Figures:
    """Each side's median seconds and tokens, and its peak memory."""
    feature = FEATURES[name]
    roles = ["ours"] if given.alone or isinstance(feature.theirs, Floor) else ["ours", "theirs"]
    side = {role: json.dumps([name, role, asdict(tuning)]) for role in roles}
    turns: dict[str, list[Figures]] = {role: [] for role in roles}
    with processes({side[role]: ALLOCATOR for role in roles[1:] if "nanorl" not in feature.peer}) as take_turn:
        for role in roles * (given.rounds or feature.rounds):
            turn = take_turn(side[role])
            turns[role].append(turn)
            label = "nanorl" if role == "ours" else f"{feature.peer}, {tuning}"
            print(f"{name}, {label}: {turn['seconds']:.2f} s, {turn['tokens']} tokens", file=sys.stderr)

    figures: Figures = {"tuning": asdict(tuning)}
    for role, taken in turns.items():
        figures[role] = {key: statistics.median(turn[key] for turn in taken) for key in taken[0]}
        figures[role]["peak"] = max(turn["peak"] for turn in taken)
    if isinstance(feature.theirs, Floor):
        work = [figures["ours"][key] for key in ("prefilled", "decoded", "rows")]
        figures["theirs"] = {"seconds": floor(work[0], work[1], int(work[2]), **asdict(feature.theirs))}
    return figures


def cells(feature: Feature, inputs: Inputs, figures: Figures) -> list[str]:
    ours, theirs = figures["ours"], figures.get("theirs", {})
    against = ["", "", ""]
    if theirs:
        against = [feature.peer, f"{theirs['seconds']:.2f} s", f"{theirs['seconds'] / ours['seconds']:.2f}"]
    peaks = " / ".join(f"{side['peak'] / 1e9:.2f}" for side in (ours, theirs) if side.get("peak"))
    return [feature.title, feature.through, feature.input(inputs), f"{ours['seconds']:.2f} s", *against, peaks]


def run_side(given: argparse.Namespace, inputs: Inputs) -> None:
    name, role, tuning = json.loads(given.side)
    feature = FEATURES[name]
    turn = Turn(warm_up=True, profile=f"{name}.prof" if given.profile and role == "ours" else None)
    getattr(feature, role)(Job(inputs, given.rounds or feature.rounds, turn, Tuning(**tuning)))


def main() -> None:
    parser = flags(__doc__, rounds=0)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES), help="the rows to measure")
    parser.add_argument("--size", choices=["small", "large"], default="small", help="of the inputs")
    parser.add_argument("--alone", action="store_true", help="run only nanorl's side")
    parser.add_argument("--profile", action="store_true", help="write cProfile's ROW.prof, of nanorl's timed turns")
    parser.add_argument("--trl-rows", nargs="+", type=int, help="in its micro-batch; of several, the fastest counts")
    parser.add_argument("--trl-sampler", nargs="+", choices=SAMPLERS, help="of several, the fastest counts")
    given = parser.parse_args()
    inputs = Inputs("check" if given.small else given.size, given.data)
    if given.side:
        return run_side(given, inputs)

    table, results = [HEAD], dict[str, Figures]()
    print("|", " | ".join(HEAD), "|\n|" + "---|" * len(HEAD))
    for name in given.only:
        tried = [measure(name, tuning, given) for tuning in tunings(FEATURES[name], given)]
        results[name] = min(tried, key=lambda figures: figures["ours" if given.alone else "theirs"]["seconds"])
        table.append(cells(FEATURES[name], inputs, results[name]))
        print("|", " | ".join(table[-1]), "|", flush=True)
    conclude("Training has LoRA of rank 8, unless the row says otherwise", results | {"table": table}, given.json)


if __name__ == "__main__":
    main()
