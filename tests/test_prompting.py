"""A model carries how it was prompted, and sample.py measures it as its run did."""

import json
import os
import shutil

import pytest

import nanorl
from nanorl import TrainingStopped, UserError
from nanorl.run import sample as sample_command
from nanorl.run.cli import main
from nanorl.storage.run_folder import read_log, saved_config
from nanorl.support.files import read_json, write_json
from tests.support import QUICK, flags, metrics, random_model, samples, train, write_rows

TEMPLATE = "{{ mood }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
PROMPTED = {"prompt_template": "Q: {prompt} A:", "system_prompt": "Be brief.", "chat_arg": ["mood=calm"]}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A LoRA run with every way of prompting, and with a measure of its own."""
    folder = tmp_path_factory.mktemp("project")
    (random_model(folder / "base") / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tool.py").write_text("def look(word: str):\n    return word\n")
    for name in ("train", "test"):
        write_rows(folder / f"{name}.jsonl", [{"asked": f"{name} {n}", "answer": "1"} for n in range(20)])
    settings = {"data": folder / "train.jsonl", "eval_data": folder / "test.jsonl", "prompt_column": "asked"}
    settings |= {"tools": f"{folder}/tool.py:look", "tool_format": "tags", "temperature": 0.6, "eval_samples": 2}
    train(folder / "base", folder / "run", **settings, **PROMPTED, lora_rank=2, steps=1, seed=3)
    return folder


def evaluate(capsys, out, **settings):
    capsys.readouterr()
    assert main(["sample", *flags(**settings, out=out, json=True)]) == 0
    return json.loads(capsys.readouterr().out), list(read_log(out))


def assert_repeats(run, figures, lines):
    last = metrics(run)[-1]
    expected = [line for line in samples(run) if (line["step"], line["split"]) == (last["step"], "eval")]
    assert [(x["prompt"], x["completion"]) for x in lines] == [(x["prompt"], x["completion"]) for x in expected]
    assert (figures["reward"], figures["length"]) == (last["eval/reward"], last["eval/length"])


def reply(capsys, model, *words):
    capsys.readouterr()
    assert main(["sample", "--model", str(model), "--json", "--max-new-tokens", "8", *words]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("part", ["", "model", "adapter", "checkpoints/step-1"])
def test_sample_py_repeats_the_runs_last_evaluation(part, project, tmp_path, capsys):
    data = shutil.copy(project / "test.jsonl", tmp_path / "copy.jsonl")
    assert_repeats(
        project / "run", *evaluate(capsys, tmp_path / "out", model=project / "run" / part, data=data, seed=3)
    )


@pytest.mark.parametrize("problems", [{"task": "calculator"}, {"env": "guess"}, {"data": "rows"}], ids=str)
def test_it_repeats_it_on_a_task_a_game_and_a_file_that_was_split(problems, model, tmp_path, capsys):
    if "data" in problems:
        problems = {"data": write_rows(tmp_path / "rows.jsonl", [{"prompt": f"p{n}"} for n in range(30)])}
    run = train(model, tmp_path / "run", **problems, steps=0)
    assert_repeats(run, *evaluate(capsys, tmp_path / "out", model=run, **problems))


def test_a_new_file_with_the_same_columns_gets_the_runs_columns_and_reward_for_every_row(project, tmp_path, capsys):
    rows = [{"asked": f"new {n}", "answer": "1"} for n in range(9)]
    run, alike = project / "run", write_rows(tmp_path / "alike.jsonl", rows)
    _, lines = evaluate(capsys, tmp_path / "alike", model=run, data=alike, samples=1)
    assert len(lines) == 9 and lines[0]["rewards"].keys() == {"odd_share"}
    unlike = write_rows(tmp_path / "unlike.jsonl", [{"question": "other", "answer": "1"}])
    assert evaluate(capsys, tmp_path / "unlike", model=run, data=unlike)[1][0]["rewards"].keys() == {"answer"}


def test_an_older_runs_settings_come_from_its_config(project, tmp_path, capsys):
    run = shutil.copytree(project / "run", tmp_path / "run")
    (run / "model" / "nanorl.json").unlink()
    own_code = {"tools": f"{project}/tool.py:look", "reward": QUICK["reward"]}
    assert_repeats(run, *evaluate(capsys, tmp_path / "out", model=run, data=project / "test.jsonl", **own_code))


def test_the_settings_leave_the_run_with_the_model_and_each_can_be_switched_off(project, tmp_path, capsys):
    moved = shutil.copytree(project / "run" / "model", tmp_path / "moved")
    bare = shutil.copytree(moved, tmp_path / "bare", ignore=shutil.ignore_patterns("nanorl.json"))
    inherited = reply(capsys, moved, "--tools", "none", "hi")
    assert inherited == reply(capsys, bare, *flags(**PROMPTED), "hi")
    assert nanorl.load(moved).generate("hi", tools="none", max_new_tokens=8) == [inherited["text"]]
    for name in PROMPTED:
        others = {other: value for other, value in PROMPTED.items() if other != name}
        without = reply(capsys, moved, *flags(**{name: "none"}, tools="none"), "hi")
        assert without == reply(capsys, bare, *flags(**others), "hi") != inherited


def test_raw_is_inherited_and_a_template_of_columns_leaves_a_bare_prompt_alone(project, tmp_path, capsys):
    rows = [{"a": n, "answer": "1"} for n in range(20)]
    run = train(project / "base", tmp_path, data=rows, prompt_template="{a}=", raw=True, steps=0)
    assert reply(capsys, run, "7=") == reply(capsys, project / "base", "--raw", "7=")
    assert reply(capsys, run, "--no-raw", "7=") == reply(capsys, project / "base", "7=") != reply(capsys, run, "7=")
    assert nanorl.load(run).generate([{"a": 7}]) == nanorl.load(run).generate(["7="])


def test_training_prints_what_it_inherits_and_a_recipe_or_a_flag_wins(project, tmp_path, capsys):
    (tmp_path / "recipe.toml").write_text("chat-arg = 'none'")
    run = train(project / "run", tmp_path / "run", steps=0, system_prompt="Mine.", recipe=tmp_path / "recipe.toml")
    said, settings = capsys.readouterr().err, saved_config(run)["settings"]
    assert "--prompt-template 'Q: {prompt} A:'" in said and "tool.py:look" in said and "Be brief" not in said
    assert [settings[name] for name in PROMPTED] == ["Q: {prompt} A:", "Mine.", []]
    assert read_json(run / "model" / "nanorl.json")["settings"]["tools"] == [f"{project}/tool.py:look"]


def test_a_loop_of_your_own_inherits_and_saves_them(project, tmp_path):
    policy = nanorl.load(project / "run")
    source = nanorl.make_source(policy, ["x"], "length", algo="grpo", system_prompt="Mine.", tools="none")
    assert policy.tokenizer.decode(source.data.rows[0].prompt) == "calm[system]Mine.[user]Q: x A:"
    saved = nanorl.load(policy.save(tmp_path))
    assert saved.generate("x") == policy.generate("x", system_prompt="Mine.", tools="none")


@pytest.mark.parametrize("how", ["copied", "edited", "python"])
def test_code_that_a_models_folder_names_is_not_run_unasked(how, project, model, tmp_path, capsys):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef look(): pass")
    theirs = f"{tmp_path}/theirs.py:look"
    if how == "copied":
        run = shutil.copytree(project / "run", tmp_path / "run")
    else:
        run = train(model, tmp_path / "run", steps=0)
        write_json(run / "model" / "nanorl.json", {"settings": {"tools": [theirs if how == "edited" else "python"]}})
    for words in (["sample", "hi"], ["sample", "--task", "addition"], ["train", "--dry-run"]):
        assert main([*words, "--model", str(run)]) == 2
        assert "Give --tools yourself" in capsys.readouterr().err
    with pytest.raises(UserError, match="Give --tools yourself"):
        nanorl.load(run).generate("hi")
    assert reply(capsys, run, "--tools", "none", "hi") and not (tmp_path / "ran").exists()


def test_nor_is_the_reward_or_the_game_that_its_config_names(model, tmp_path, capsys):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run, theirs = train(model, tmp_path / "run", steps=0), f"{tmp_path}/theirs.py:f"
    saved = read_json(run / "config.json")
    for change, status in [({"reward": [theirs]}, 0), ({"env": theirs}, 2)]:
        write_json(run / "config.json", saved | {"settings": saved["settings"] | change})
        assert main(["sample", *flags(model=run, task="addition", out=tmp_path / f"out-{status}")]) == status
        assert theirs in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_task_brings_its_measure_even_to_a_model_that_has_another(project, tmp_path, monkeypatch):
    def report(model, task, groups, count, sampling, *rest):
        raise TrainingStopped(f"{len(groups)} at {sampling.temperature}, {sampling.max_new_tokens} tokens")

    monkeypatch.setattr("nanorl.run.evaluate.play_and_score", report)
    for model in ("base", "run"):
        config = sample_command.SampleConfig(
            model=str(project / model), task="word-problems", out=str(tmp_path / model)
        )
        with pytest.raises(TrainingStopped, match="200 at 0.7, 20 tokens"):
            sample_command.sample(config)


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="this system has no file that is always full")
def test_on_a_full_disk_the_figures_are_printed_and_the_error_is_clear(model, capsys):
    assert main(["sample", *flags(model=model, task="addition", eval_problems=2, out="/dev/full")]) == 1
    said = capsys.readouterr()
    assert "accuracy" in said.out and "cannot write the completions to /dev/full: No space left" in said.err
