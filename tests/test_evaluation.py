"""The @k figures, against a list of every subset, and `sample.py`'s evaluation."""

import itertools
import json
import math
from collections import Counter
from random import Random
from statistics import fmean, stdev

import pytest

from nanorl import Episode
from nanorl.data.problems import Problem
from nanorl.report.headline import interval
from nanorl.run.cli import main
from tests.internals import majority_at_k, pass_at_k, some_of, summarise
from tests.support import CASES, ROOT, flags, metrics, train, vowel_pairs, write_rows

REPEATED = CASES / "data" / "repeated_eval.jsonl"


def episodes_of(group, answers, scores, prompt=None):
    """ "R" is the right answer, and None is none. Each `log` is as in samples.jsonl."""
    episodes = []
    for answer, score in zip(answers, scores, strict=True):
        log = {"prompt": prompt or f"Q{group}", "gold": "R", "completion": f"#### {answer}" * bool(answer)}
        log |= {"finished": True, "correct": float(answer == "R"), "reward": score, "rewards": {}}
        episodes.append(Episode([], group, finished=True, log=log))
    return episodes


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
    figures = summarise([episode for i, problem in enumerate(problems) for episode in episodes_of(i, *problem)])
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


def test_a_vote_among_a_thousand_samples_is_exact():
    for k in (1, 2, 64, 511, 1000):
        # Where all answers have as many votes, each is as likely to win.
        for answers in (2, 10, 500, 1000):
            votes = 1000 // answers
            assert majority_at_k(1000, votes, [votes] * (answers - 1), k) == pytest.approx(1 / answers, abs=1e-9)
        # Against one rival, the right answer's votes are hypergeometric.
        wins = sum(math.comb(510, r) * math.comb(490, k - r) * ((2 * r > k) + (2 * r >= k)) for r in range(k + 1))
        assert majority_at_k(1000, 510, [490], k) == pytest.approx(wins / (2 * math.comb(1000, k)), abs=1e-9)
    votes = [*range(1, 32), *[1] * 480]  # someone wins, unless all who were drawn abstain
    wins = {v: majority_at_k(1000, v, [*votes[: v - 1], *votes[v:]], 4) for v in set(votes)}
    assert sum(wins[v] for v in votes) == pytest.approx(1 - math.comb(24, 4) / math.comb(1000, 4), abs=1e-7)
    assert [majority_at_k(2000, right, [2000 - right], 2000) for right in (999, 1001)] == [0, 1]


def test_copies_of_a_problem_are_pooled_however_many_each_has():
    rows = [("p", "R"), ("q", "a"), ("p", "a"), ("q", "a"), ("p", "b"), ("q", "a"), ("q", "a"), ("q", "a")]
    episodes = []
    for row, (prompt, answer) in enumerate(rows):
        episodes += episodes_of(row, [answer], [0], prompt)
    figures = summarise(episodes)
    assert figures["problems"] == 2 and "pass@4" not in figures
    assert [figures[name] for name in ("accuracy", "accuracy/se", "pass@3")] == pytest.approx([1 / 6, 1 / 6, 1 / 2])


def test_another_id_is_a_copy_and_another_gold_answer_is_another_problem(model, tmp_path, capsys):
    rows = [{"prompt": "p", "answer": answer, "id": number} for number, answer in enumerate(["101", "101", "202"])]
    data = write_rows(tmp_path / "a.jsonl", [*rows, {"prompt": "no gold"}])
    assert main(["sample", *flags(model=model, data=data, max_new_tokens=2, json=True, out=tmp_path / "b.jsonl")]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["problems"], figures["accuracy/problems"]) == (3, 2)
    assert interval(figures, "accuracy") == pytest.approx((0, 0.6576), abs=1e-4)


@pytest.mark.parametrize(
    ("problems", "expected"),
    [
        (["a"] * 30, (0, 0.1135)),
        (["R"] * 30, (0.8865, 1)),
        (["R"], (0.2065, 1)),
        (["R", "a"], (0.0945, 0.9055)),
        (["R"] * 81 + ["a"] * 182, (0.2553, 0.3662)),
        (["Ra", "aR"], (0.1712, 0.8288)),  # their standard error is 0
    ],
)
def test_an_interval_is_wilsons_and_always_has_a_width(problems, expected):
    episodes = []
    for row, answers in enumerate(problems):
        episodes += episodes_of(row, answers, [0] * len(answers))
    assert interval(summarise(episodes), "accuracy") == pytest.approx(expected, abs=1e-4)


def test_repeated_rows_are_four_problems_with_eight_samples_in_training(model, tmp_path, capsys):
    last = metrics(
        train(
            model,
            tmp_path,
            reward=(),
            data=ROOT / "data/questions.jsonl",
            eval_data=REPEATED,
            eval_problems=256,
            steps=0,
        )
    )[-1]
    assert (last["eval/problems"], last["eval/pass@8"]) == (4, 0)
    said = capsys.readouterr().out
    assert "accuracy 0.0% (95%: 0.0% to 49.0%)" in said and "4 problems with 8 samples each" in said


def test_sample_py_counts_distinct_problems(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["sample", *flags(model=model, data=REPEATED, max_new_tokens=3)]
    assert main(words) == 0
    said = capsys.readouterr().out
    assert said.startswith("4 problems with 8 samples each: ") and "pass@8 0.0% (95%: 0.0% to 49.0%)" in said
    assert main([*words, "--eval-problems", "3", "--samples", "3", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["problems"] == 3 and {"pass@3", "mean@3", "pass@24", "mean@24"} <= figures.keys()


def test_the_rows_that_a_saved_run_evaluates_on_never_change():
    distinct, repeated = [Problem(str(n)) for n in range(50)], [Problem(str(n // 5)) for n in range(50)]
    for problems in (distinct, repeated):
        assert some_of(problems, 7) == Random("evaluate").sample(problems, 7)
    assert some_of(distinct, 7, with_copies=True) == some_of(distinct, 7)
    assert list(Counter(problem.prompt for problem in some_of(repeated, 7, with_copies=True)).values()) == [5] * 7


def test_the_interval_of_pair_accuracy_counts_prompts(model, tmp_path):
    data = vowel_pairs(tmp_path / "pairs.jsonl")
    (row,) = metrics(train(model, tmp_path / "run", algo="reward", reward=(), data=data, eval_problems=999, steps=0))
    assert row["eval/problems"] == 2 * row["eval/accuracy/problems"]


def test_rows_that_differ_only_in_their_system_message_are_different_problems(model, tmp_path):
    rows = [{"prompt": "Q", "answer": "1", "system": system} for system in ("Be brief.", "Be kind.", "Be brief.")]
    out = train(model, tmp_path, data=[{"prompt": "R", "answer": "2"}], eval_data=rows, steps=0)
    assert metrics(out)[0]["eval/problems"] == 2
