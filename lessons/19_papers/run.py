"""Train with a verifier that has a loophole, and with one that has none."""

import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

from lessons import lab, verified_runs
from nanorl import is_correct


def first_attempt(completion: str, answer: str) -> float:
    """The verifier of find.py, as it came."""
    return float(all(written == wanted for written, wanted in zip(completion.strip(), answer, strict=False)))


def library_check(completion: str, answer: str) -> float:
    return float(is_correct(completion, answer))


def main(options: lab.Options) -> None:
    results: dict[str, float] = {}
    reward, accuracy = lab.panels(
        ("The loophole earns more reward...", "step", "training reward"),
        ("...and ruins the model", "step", "held-out accuracy"),
    )
    for name, verify in {"loophole": first_attempt, "no loophole": library_check}.items():
        rows = verified_runs.train(verify, options, page=options.out.with_name(f"19_{name.replace(' ', '_')}.html"))
        lab.plot(reward, rows, "reward", name)
        lab.plot(accuracy, rows, "eval/accuracy", name)
        results[f"{name}, final reward"] = fmean(row["reward"] for row in rows[1:][-10:])  # one step is too noisy
        results[f"{name}, starting accuracy"] = rows[0]["eval/accuracy"]
        results[f"{name}, final accuracy"] = rows[-1]["eval/accuracy"]
    lab.finish(options, reward, results)


if __name__ == "__main__":
    main(lab.options())
