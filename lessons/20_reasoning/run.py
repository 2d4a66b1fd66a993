"""The tiny model learns to think: what RL changes, what voting or asking would give, and what a token's price does."""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

from matplotlib.axes import Axes

from lessons import lab, reasoning
from lessons.worlds import Question
from nanorl import Algorithm, Hyperparameters, Rollouts, Transformer
from nanorl.answers.check import vote
from nanorl.losses.grpo import DR_GRPO
from nanorl.tasks.evaluation import majority_at_k, pass_at_k

PRICES = {"no penalty": 0.0, "price 0.07": 0.07, "price 0.3": 0.3}  # of each token
SAMPLES, TRIES = 16, (1, 2, 4, 8, 16)
DIGITS, EASY, HARD = range(2, 7), 2, 6


def with_length_penalty(price: float) -> Algorithm:
    def charge_each_token(batch: Rollouts, hp: Hyperparameters) -> Rollouts:
        return replace(batch, reward=batch.reward - price * batch.acted)

    return replace(DR_GRPO, shape=charge_each_token)


def train(world: reasoning.Reasoning, price: float, options: lab.Options) -> tuple[Transformer, lab.Rows]:
    measured = []

    def measure(policy: Transformer) -> dict[str, float]:
        measured.append(policy)
        return world.measure(policy)

    algorithm, steps = with_length_penalty(price), options.count(130)
    rows = lab.train(world, algorithm, steps=steps, lr=5e-4, seed=options.seed, measure=measure, mini_batches=1)
    return measured[-1], rows


def of_length(questions: list[Question], digits: int) -> list[Question]:
    return [question for question in questions if sum(map(str.isdigit, question.text)) == digits]


def thinking_share(world: reasoning.Reasoning, batch: Rollouts) -> float:
    (think,) = world.tokenizer.encode("<think>")
    return float((batch.tokens == think).any(-1).float().mean())


def many_tries(world: reasoning.Reasoning, policy: Transformer, questions: list[Question]) -> lab.Rows:
    """pass@k and maj@k, for each k."""
    batch = world.answer(policy, questions, "tries", samples=SAMPLES)
    right = batch.by_group(batch.score).sum(-1).int().tolist()
    wrong_votes: list[Counter[object]] = [Counter() for _ in questions]
    for row in ((batch.score == 0) & batch.finished).nonzero()[:, 0].tolist():
        text = world.tokenizer.text(batch.tokens[row][batch.acted[row]].tolist())
        if (answer := vote(text, questions[row // SAMPLES].answer)) is not None:
            wrong_votes[row // SAMPLES][answer] += 1
    wrong = [list(votes.values()) for votes in wrong_votes]
    return [
        {
            "k": k,
            "pass": fmean(pass_at_k(SAMPLES, count, k) for count in right),
            "maj": fmean(majority_at_k(SAMPLES, *counts, k) for counts in zip(right, wrong, strict=True)),
        }
        for k in TRIES
    ]


def before_and_after(world: reasoning.Reasoning, trained: Transformer, count: int, axes: Axes) -> dict[str, float]:
    results: dict[str, float] = {}
    questions = world.held_out[:count]
    for name, policy, color in [("before RL", world.start, "C1"), ("after RL", trained, "C0")]:
        rows = many_tries(world, policy, questions)
        lab.plot(axes, rows, "pass", f"pass@k {name}", x="k", color=color)
        lab.plot(axes, rows, "maj", f"maj@k {name}", x="k", color=color, linestyle="--")
        results |= {f"{name}, pass@1": rows[0]["pass"], f"{name}, pass@16": rows[-1]["pass"]}
        results[f"{name}, maj@16"] = rows[-1]["maj"]
        for label, opening in {"made to think": "<think>", "made to answer at once": "Answer: "}.items():
            begun = [q._replace(prompt=q.prompt + world.tokenizer.encode(opening)) for q in world.held_out]
            results[f"{name}, {label}"] = float(world.answer(policy, begun, label).score.mean())
    axes.plot(TRIES, [1 - 0.9**k for k in TRIES], ":", color="grey", label="pass@k of a random digit")
    axes.set_xscale("log", base=2)
    axes.set_xticks(TRIES, [str(k) for k in TRIES])
    return results


def main(options: lab.Options) -> None:
    accuracy, length, tries, by_digits = lab.panels(
        ("Held-out accuracy", "step", "accuracy"),
        ("Length of the completions", "step", "tokens"),
        ("Many tries, without a penalty", "k", "share of problems solved"),
        ("When does it think?", "digits in the problem", "share of completions with working"),
    )
    world = reasoning.digit_sums(options)
    world.train = of_length(world.train, EASY) + of_length(world.train, HARD)
    results: dict[str, float] = {}
    policies = {"start": world.start}
    for name, price in PRICES.items():
        policies[name], rows = train(world, price, options)
        lab.plot(accuracy, rows, "accuracy", name)
        lab.plot(length, rows, "length", name)
    for name, policy in policies.items():
        results |= {f"{name}, {figure}": value for figure, value in world.measure(policy).items()}
        batches = [
            world.answer(policy, of_length(world.held_out, digits)[:20], str(digits), samples=8) for digits in DIGITS
        ]
        shares = {digits: thinking_share(world, batch) for digits, batch in zip(DIGITS, batches, strict=True)}
        by_digits.plot(DIGITS, list(shares.values()), ".-", label=name, color="grey" if name == "start" else None)
        results |= {f"{name}, thinks on {digits} digits": shares[digits] for digits in (EASY, HARD)}
    by_digits.set_xticks(DIGITS)
    results |= before_and_after(world, policies["no penalty"], options.count(100), tries)
    lab.finish(options, accuracy, results)


if __name__ == "__main__":
    main(lab.options())
