"""The @k figures, against a list of every subset, and `sample.py`'s evaluation."""

import itertools
import json
from collections import Counter
from random import Random
from statistics import fmean, stdev

import pytest

from nanorl.collect import Attempt, Question
from nanorl.rollouts import Episode
from nanorl.run.cli import main
from nanorl.tasks.evaluation import majority_at_k, pass_at_k, summarise
from nanorl.tasks.problems import Problem
from tests.support import ROOT, flags


def attempts_of(group, answers, scores):
    """ "R" is the right answer, and None is none."""
    question, episode = Question(Problem("Q", "R"), [], []), Episode([], group, finished=True)
    return [
        Attempt(question, episode, score=score, correct=float(answer == "R"), last_turn=f"#### {answer}" * bool(answer))
        for answer, score in zip(answers, scores, strict=True)
    ]


def won_vote(answers):
    counts = Counter(answer for answer in answers if answer)
    winners = [answer for answer in counts if counts[answer] == max(counts.values())]
    return ("R" in winners) / max(1, len(winners))


@pytest.mark.parametrize("n", [1, 4, 7, 10])
def test_every_figure_is_the_mean_over_all_subsets_and_its_error_is_over_problems(n):
    random = Random(n)
    problems = [
        (random.choices(["R", "R", "a", "a", "b", "c", None], k=n), random.choices(range(5), k=n)) for _ in range(20)
    ]
    figures = summarise([attempt for i, problem in enumerate(problems) for attempt in attempts_of(i, *problem)])
    ways = {"pass": lambda some: "R" in some, "worst": lambda some: set(some) == {"R"}, "maj": won_vote, "best": max}
    sizes = [k for k in (1, 2, 4, 8) if k < n] + [n]
    assert sorted(int(name[4:]) for name in figures if name.startswith("maj@") and "/" not in name) == sizes
    for (name, way), k in itertools.product(ways.items(), sizes):
        means = [fmean(map(way, itertools.combinations(problem[name == "best"], k))) for problem in problems]
        assert (figures[f"{name}@{k}"], figures[f"{name}@{k}/se"]) == pytest.approx(
            (fmean(means), stdev(means) / 20**0.5)
        )
    assert figures[f"mean@{n}"] == pytest.approx(figures["pass@1"])


def test_one_success_in_thirty_passes_at_thirty_and_more_than_n_is_refused():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1] and pass_at_k(30, 1, 30) == 1
    for figure in (lambda: pass_at_k(4, 1, 5), lambda: majority_at_k(4, 1, [], 5)):
        with pytest.raises(ValueError, match="at least 5 samples"):
            figure()


def test_sample_py_saves_every_completion_and_overwrites_nothing(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["sample", *flags(model=model, data=ROOT / "data/layouts/table.csv", samples=4, max_new_tokens=9)]
    assert main([*words, "--json"]) == 0
    assert {"mean@4", "pass@2", "worst@4", "maj@1", "maj@4/se"} <= json.loads(capsys.readouterr().out).keys()
    (saved,) = tmp_path.glob("runs/*/samples.jsonl")
    before = saved.read_bytes()
    assert len(before.splitlines()) == 40
    assert main([*words, "--out", str(saved)]) == 2 and saved.read_bytes() == before
    assert main([*words, "--out", "again.jsonl"]) == 0 and (tmp_path / "again.jsonl").read_bytes() == before
    assert "maj@4" in capsys.readouterr().out
