"""Several tasks in one run, several held-out files, and nanorl.evaluate."""

import json
import runpy
import shutil
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch

import nanorl
from nanorl import Config, UserError
from nanorl.data.folders import set_names
from nanorl.report import curves, logs
from nanorl.report.findings import findings
from nanorl.report.grouping import by_setting
from nanorl.run.cli import main
from nanorl.support.files import read_json, write_json
from nanorl.tasks.evaluation import combined
from tests import support
from tests.games import Parity
from tests.rewards import odd_share
from tests.sums import FEW_SUMS, SUMS
from tests.support import REWARDS, ROOT, flags, metrics, resume, samples, train_without_curves, write_rows

QUICK = {"steps": 2, "prompts_per_step": 8, "group_size": 2, "max_new_tokens": 6, "eval_problems": 3, "lr": 1e-3}
QUICK |= {"device": "cpu", "quiet": True, "save_all_rollouts": True}
RECIPE = """
[tasks.sums]
data = "sums.jsonl"
prompt-template = "Add {prompt}"
reward = ["rewards.py:odd_share@2", "answer"]
max-new-tokens = 3
weight = 2

[tasks.with-tool]
data = "long.jsonl"
tools = "calculator"
reward = "rewards.py:odd_share"

[tasks.game]
env = "games.py:Parity"
max-new-tokens = 24

[tasks.exam]
eval-data = "exam.jsonl"
eval-samples = 2
weight = 0
"""


def write_recipe(folder):
    folder.mkdir(exist_ok=True)
    write_rows(folder / "sums.jsonl", FEW_SUMS)
    write_rows(folder / "long.jsonl", [{"prompt": f"{a}+7=", "answer": str(a + 7)} for a in range(100, 120)])
    write_rows(folder / "exam.jsonl", SUMS[1:3])
    shutil.copy(REWARDS, folder)
    shutil.copy(ROOT / "tests" / "games.py", folder)
    (folder / "mix.toml").write_text(RECIPE)
    return folder / "mix.toml"


def train(model, out, **settings):
    return train_without_curves(**support.fitting(QUICK, {"model": model, "out": out} | settings))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("recipe"))


@pytest.fixture(scope="module")
def mixed(model, recipe, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("mixed"), recipe=recipe)


def lines_of(run, split, task):
    return [line for line in samples(run) if (line["split"], line.get("task")) == (split, task)]


def test_each_task_has_its_own_prompt_rewards_and_limit(mixed):
    sums, tool, game = (lines_of(mixed, "train", task) for task in ("sums", "with-tool", "game"))
    assert (len(sums), len(tool), len(game), len(lines_of(mixed, "train", "exam"))) == (16, 8, 8, 0)
    assert all(line["prompt"].startswith("Add ") for line in sums) and {line["prompt"] for line in game} == {"Go:"}
    assert all(line["reward"] == 2 * line["rewards"]["odd_share"] + line["rewards"]["answer"] for line in sums)
    assert all("calls" in line for line in tool) and list(game[0]["rewards"]) == ["environment"]
    longest = [max(len(line["tokens"]["text"]) for line in lines) for lines in (sums, tool, game)]
    assert longest[:2] == [3, 6] and longest[2] > 6


def test_each_task_has_its_own_figures_and_the_whole_follows_the_weights(mixed):
    row = metrics(mixed)[-1]
    for task, split, prefix in [("sums", "train", ""), ("game", "train", ""), ("with-tool", "eval", "eval/")]:
        rewards = [line["reward"] for line in lines_of(mixed, split, task) if line["step"] == 2]
        assert row[f"{prefix}tasks/{task}/reward"] == pytest.approx(sum(rewards) / len(rewards))
    sums, tool, game = (row[f"eval/tasks/{task}/reward"] for task in ("sums", "with-tool", "game"))
    assert row["eval/reward"] == pytest.approx((2 * sums + tool + game) / 4)
    assert (row["tasks/sums/share"], row["eval/problems"], row["eval/tasks/exam/problems"]) == (0.5, 8, 2)
    assert "eval/tasks/exam/pass@2" in row and "eval/accuracy" not in row and "tasks/sums/turns" not in row
    assert logs.read(mixed).not_understood() == []


def test_the_errors_of_several_tasks_add_as_variances():
    a, b = {"problems": 9, "reward": 1.0, "reward/se": 0.1}, {"problems": 90, "reward": 0.0, "reward/se": 0.4}
    whole = combined({"a": a, "b": b, "c": a}, {"a": 3, "b": 1, "c": 0})
    assert [whole[name] for name in a] == pytest.approx([99, 0.75, 0.5 / 4])


def test_the_shares_hold_in_every_stretch_whatever_the_sizes(model, tmp_path):
    tables = {"few": (SUMS[:3], 0.7), "many": (SUMS[3:103], 0.1), "some": (SUMS[103:113], 0.2)}
    tasks = {name: {"data": rows, "eval_data": SUMS[-1:], "weight": weight} for name, (rows, weight) in tables.items()}
    with nanorl.Run(Config(**QUICK | {"steps": 0}, model=model, out=tmp_path, tasks=tasks)) as run:
        order = run.source.order(5, range(1000))
        assert [
            problem for start in range(0, 1000, 8) for problem in run.source.order(5, range(start, start + 8))
        ] == order
        assert run.source.order(6, range(1000)) != order
    for start in range(0, 990, 7):
        assert abs(sum(problem < 3 for problem in order[start : start + 10]) - 7) <= 1
    counts = Counter(order)
    assert {counts[problem] for problem in range(3)} == {233, 234}
    assert [counts[problem] for problem in range(3, 113)] == [1] * 100 + [20] * 10


def test_no_task_trains_on_what_another_holds_out(model, tmp_path, capsys):
    tasks = {
        "plain": {"data": SUMS[:6], "eval_data": SUMS[6:8]},
        "framed": {"data": SUMS[4:10], "eval_data": SUMS[:1], "prompt_template": "Add {prompt}"},
        "exam": {"data": SUMS[5:6], "weight": 0, "prompt_template": "Exam: {prompt}"},
    }
    out = train(model, tmp_path, tasks=tasks, steps=1)
    assert {line["prompt"] for line in lines_of(out, "train", "plain")} == {SUMS[n]["prompt"] for n in (1, 2, 3, 4)}
    assert {line["prompt"][4:] for line in lines_of(out, "train", "framed")} == {SUMS[n]["prompt"] for n in (4, 8, 9)}
    assert "the task framed skips 3 rows" in capsys.readouterr().err


def test_a_cut_off_episode_ranks_last_only_within_its_own_task(model, tmp_path):
    tasks = {
        "game": {"env": Parity},
        "costly": {"data": FEW_SUMS, "reward": lambda completions: [-50] * len(completions)},
    }
    out = train(model, tmp_path, tasks=tasks, steps=1, max_new_tokens=9)
    assert any(not line["finished"] for line in lines_of(out, "train", "game"))
    assert min(line["reward"] for line in lines_of(out, "train", "game")) > -5
    assert {line["reward"] for line in lines_of(out, "train", "costly")} == {-50}


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_given_data_mixes_too(algo, model, tmp_path):
    rows = (
        [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in SUMS]
        if algo == "dpo"
        else SUMS
    )
    out = train(
        model, tmp_path, algo=algo, steps=1, tasks={"a": {"data": rows[:20], "weight": 3}, "b": {"data": rows[20:40]}}
    )
    assert len(lines_of(out, "train", "a")) == 3 * len(lines_of(out, "train", "b")) > 0
    row = metrics(out)[-1]
    name = "loss" if algo == "sft" else "accuracy"
    assert row[name] == pytest.approx(0.75 * row[f"tasks/a/{name}"] + 0.25 * row[f"tasks/b/{name}"])
    assert row["eval/loss"] == pytest.approx(0.75 * row["eval/tasks/a/loss"] + 0.25 * row["eval/tasks/b/loss"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": ["addition"]}, "a table of settings for each name"),
        ({"tasks": {"a/b": {"task": "addition"}}}, "'a/b' cannot name a task"),
        ({"tasks": {"": {"task": "addition"}}}, "cannot name a task"),
        ({"tasks": {"a": {"task": "addition", "lr": 1}}}, "the task a: lr does not describe a task"),
        ({"tasks": {"a": {"task": "addition", "wieght": 1}}}, "the task a: .* Did you mean weight"),
        ({"tasks": {"a": {"task": "addition", "max_turns": 0}}}, "the task a: --max-turns must be at least 1"),
        *[({"tasks": {"a": {"weight": bad}}}, "its weight must be a number") for bad in (-1, "2", True, float("nan"))],
        ({"tasks": {"a": {"task": "addition", "weight": 0}}}, "every task has the weight 0"),
        ({"tasks": {"a": {"eval_data": SUMS}}}, "the task a: .* give it the weight 0"),
        ({"tasks": {"a": {"task": "adition"}}}, "the task a: --task adition is unknown"),
        ({"tasks": {"a": {"task": "addition"}}, "data": SUMS}, "--data belongs in the table"),
        ({"tasks": {"a": {"data": SUMS, "reward": "length"}}, "algo": "dpo"}, "the task a: --reward does nothing"),
    ],
)
def test_a_mistake_in_the_tasks_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        Config(**settings)


def test_a_tasks_own_setting_wins_over_the_runs_and_that_over_a_built_in_default():
    config = Config(tasks={"a": {"task": "sorting"}, "b": {"task": "addition", "max_new_tokens": 9}})
    assert config.hyperparameters().max_new_tokens == 32
    assert replace(config, max_new_tokens=5).hyperparameters().max_new_tokens == 9


def test_a_dry_run_shows_every_task(model, recipe, capsys):
    assert main(["train", *flags(model=model, recipe=recipe, dry_run=True)]) == 0
    said = capsys.readouterr().out
    assert "sums (50% of the prompts)" in said and "exam (only evaluated)" in said
    assert [said.count(words) for words in ("the first prompt", "\nAdd ", "tools: calculator", "Go:")] == [4, 1, 1, 1]


def test_a_mixture_resumes_bit_for_bit_after_a_move_and_refuses_a_change(model, mixed, tmp_path):
    out = train(model, tmp_path / "run", recipe=write_recipe(tmp_path / "here"), steps=1)
    moved = (tmp_path / "here").rename(tmp_path / "there") / "mix.toml"
    with pytest.raises(UserError, match="gone"):
        resume(out, steps=2)
    resume(out, steps=2, recipe=moved)
    torch.testing.assert_close(support.weights(out), support.weights(mixed), atol=0, rtol=0)
    assert metrics(out)[-1] == metrics(mixed)[-1]
    assert [line for line in samples(out) if line["step"] == 2] == [
        line for line in samples(mixed) if line["step"] == 2
    ]
    assert len(by_setting(logs.read_all([out, mixed]))) == 1

    write_rows(moved.with_name("long.jsonl"), SUMS[100:120])
    with pytest.raises(UserError, match="the data of the task with-tool has changed"):
        resume(out, steps=3)


def test_a_mixture_from_python_resumes_with_the_same_config(model, tmp_path):
    tasks = {"sums": {"data": FEW_SUMS, "reward": odd_share, "weight": 3}, "game": {"env": Parity}}
    out = train(model, tmp_path, tasks=tasks, steps=1)
    with pytest.raises(UserError, match=r"weight of the task sums \(the run has 3.0\)"):
        resume(out, tasks=tasks | {"sums": tasks["sums"] | {"weight": 1}})
    with pytest.raises(UserError, match="the run has sums, game"):
        resume(out, tasks={"sums": tasks["sums"]})
    assert metrics(train(model, out, tasks=tasks, resume=True))[-1]["tasks/sums/share"] == 0.75


@pytest.mark.integration
def test_a_mixture_is_the_same_run_on_one_rank_and_on_three(model, recipe, mixed, tmp_path):
    support.train_all([QUICK | {"model": model, "recipe": recipe, "out": tmp_path}], ranks=3)
    support.assert_same_run_up_to_rounding(mixed, tmp_path)


@pytest.mark.parametrize("task", ["sums", "with-tool", "game", "exam"])
def test_evaluate_measures_a_task_as_its_run_did(task, mixed):
    figures, logged = nanorl.evaluate(mixed, task=task), metrics(mixed)[-1]
    names = ("problems", "reward", "length")
    assert [figures[name] for name in names] == pytest.approx([logged[f"eval/tasks/{task}/{name}"] for name in names])


def test_sample_py_finds_a_task_by_its_data_and_prompts_as_a_task_did(mixed, recipe, tmp_path, capsys):
    def sample(*words, **settings):
        assert main(["sample", *flags(model=mixed, json=True, **settings), *words]) == 0
        return capsys.readouterr()

    printed = json.loads(sample(data=recipe.with_name("sums.jsonl"), out=tmp_path / "a.jsonl").out)
    assert printed == nanorl.evaluate(mixed, task="sums")
    plain = sample("Add 1+2=")
    assert sample("1+2=", task="sums").out == plain.out != sample("1+2=").out
    assert "this model had the tasks sums, with-tool, game, exam" in plain.err


def test_a_further_run_prompts_each_task_as_its_model_was_prompted_for_it(mixed, tmp_path):
    out = train(mixed, tmp_path, tasks={"sums": {"data": SUMS[:9]}, "new": {"data": SUMS[9:18]}}, steps=0)
    assert [lines_of(out, "eval", task)[0]["prompt"].startswith("Add ") for task in ("sums", "new")] == [True, False]


def test_evaluate_takes_rows_functions_and_a_policy_and_writes_nothing(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"data": SUMS[:3], "samples": 4, "reward": odd_share, "max_new_tokens": 4}
    figures = nanorl.evaluate(model, **settings)
    assert figures["problems"] == 3 and 0 < figures["reward"] < figures["best@4"] and "pass@4" in figures
    assert nanorl.evaluate(nanorl.load(model), **settings) == figures and list(tmp_path.iterdir()) == []
    with pytest.raises(UserError, match="Did you mean samples"):
        nanorl.evaluate(model, data=SUMS, sample=4)


def test_several_held_out_files_are_scored_apart_unless_an_older_run_pooled_them(model, tmp_path):
    files = [write_rows(tmp_path / "big.jsonl", SUMS[100:150]), write_rows(tmp_path / "small.jsonl", SUMS[150:152])]
    settings = {"data": SUMS[:9], "reward": f"{REWARDS}:odd_share", "steps": 0}
    (row,) = metrics(train(model, tmp_path / "both", eval_data=files, **settings))
    (alone,) = metrics(train(model, tmp_path / "alone", eval_data=files[1], **settings))
    assert (row["eval/tasks/big/problems"], row["eval/tasks/small/reward"]) == (3, alone["eval/reward"])
    assert row["eval/reward"] == pytest.approx((3 * row["eval/tasks/big/reward"] + 2 * alone["eval/reward"]) / 5)

    old = train(model, tmp_path / "old", eval_data=files, pool_eval_data=True, **settings)
    config = read_json(old / "config.json")
    del config["settings"]["pool_eval_data"], config["settings"]["tasks"]
    write_json(old / "config.json", config | {"given": None})
    assert metrics(resume(old, data=SUMS[:9], steps=1))[-1]["eval/problems"] == 3


def test_held_out_files_get_names_that_differ():
    assert set_names(["a/aime.jsonl", "a/math.csv.gz"]) == ["aime", "math"]
    assert set_names(["a/test.jsonl", "b/test.jsonl"]) == ["a-test", "b-test"]
    assert set_names(["a/test.jsonl", "a/test.csv"]) == ["test-1", "test-2"]
    assert set_names(["test-00000-of-00002.parquet", "test-00001-of-00002.parquet"]) == ["test", "test"]


def test_a_task_that_fails_is_found_although_the_whole_looks_well(mixed):
    log = logs.read(mixed)
    figures = {
        "tied_groups": 0.5,
        "tasks/sums/tied_groups": 0.0,
        "tasks/game/tied_groups": 1.0,
        "tasks/game/reward": 0.0,
    }
    log.steps = [{"step": step} | figures for step in range(1, 9)]
    [alarm] = [finding for finding in findings(log) if finding.level == "alarm"]
    assert (alarm.kind, alarm.task) == ("tied_groups", "game") and alarm.evidence.startswith("Task game: ")


def test_the_report_has_a_summary_and_a_curve_for_each_task(mixed, capsys):
    assert main(["report", str(mixed)]) == 0
    assert "Task exam\n  eval/reward" in capsys.readouterr().out
    panels = curves.panels_of([logs.read(mixed)])
    assert (
        list(panels["task game: reward"]) == ["tasks/game/reward", "eval/tasks/game/reward"]
        and "task exam: reward" in panels
    )


@pytest.mark.integration
def test_the_viewer_filters_by_task(mixed, visit):
    tab = visit(mixed / "report.html")
    assert tab.locator("#groups .group").count() == 8
    tab.select_option("#task", "sums")
    tab.reload()
    assert ["task: sums" in title for title in tab.locator("#groups h3").all_text_contents()] == [True] * 4
    assert "× 2" in tab.locator("#groups .rollout").first.text_content()
    tab.select_option("#problem", "game/1")
    assert "Go:" in tab.locator("#answers .prompt").text_content()


def test_the_example_plays_textarena_by_its_rules_beside_maths(model, tmp_path):
    pytest.importorskip("textarena")
    example = runpy.run_path(ROOT / "examples" / "game_and_maths.py")
    game, low, high = example["Arena"](), 1, 20
    assert "between 1 and 20" in game.reset(seed=3)[0]
    for _ in range(5):
        guess = (low + high) // 2
        hint, reward, won, _, _ = game.step(f"I say [{guess}]")
        if won:
            break
        assert hint in ("The target number is higher.", "The target number is lower.") and reward == 0
        low, high = (guess + 1, high) if "higher" in hint else (low, guess - 1)
    assert reward == 1 and (low, high) != (1, 20)

    tasks = example["TASKS"] | {"game": example["TASKS"]["game"] | {"eval_problems": 2}}
    row = metrics(train(model, tmp_path, tasks=tasks, steps=1, prompts_per_step=3))[-1]
    assert (
        row["tasks/maths/share"] == 2 / 3 and row["tasks/game/env/invalid_move"] == 1 and row["tasks/game/turns"] == 2
    )


@pytest.mark.slow
def test_the_tiny_model_learns_two_tasks_at_once(tmp_path):
    """Both have the same words, so only the prompt's template says what to do with one."""
    random = Random(0)
    words = sorted({"".join(random.choices("bcdfghjk", k=5)) for _ in range(3000)})
    answers = {"reverse": lambda word: word[::-1], "sort": lambda word: "".join(sorted(word))}
    tasks = {
        name: {
            "data": [{"prompt": word, "answer": answer(word)} for word in words],
            "prompt_template": name[0] + "{prompt}=",
        }
        for name, answer in answers.items()
    }
    settings = {"steps": 40, "prompts_per_step": 64, "max_new_tokens": 6, "eval_every": 0, "eval_greedy": False}
    first, *_, last = metrics(train_without_curves(tasks=tasks, out=tmp_path, **settings))
    for task in tasks:
        assert last[f"eval/tasks/{task}/accuracy"] > first[f"eval/tasks/{task}/accuracy"] + 0.2
