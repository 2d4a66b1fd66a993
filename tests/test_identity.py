"""Models, a user's code and the runs of a comparison are known by their content."""

import functools
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import nanorl
from nanorl import UserError
from nanorl.pretrained import Pretrained, folder, open_model
from nanorl.support.code_identity import bound_values
from nanorl.support.files import read_json, write_json
from tests.released.golden import STOPPED
from tests.support import assert_identical_runs, random_model, resume, train, vowel_pairs, write_rows

ROWS = [f"p{number}" for number in range(12)]


def change(model, *names):
    """One number of each of these tensors. The file is written in place, so a hard link changes with it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    for name in names:
        tensors[name].view(-1)[-1] += 1
    save_file(tensors, model / "changed")
    shutil.copyfile(model / "changed", model / "model.safetensors")


def test_a_fingerprint_covers_every_tensor_and_not_the_layout_of_the_files(model, tmp_path, monkeypatch):
    source, copy = Pretrained(model), shutil.copytree(model, tmp_path / "copy")
    names, seen = list(load_file(model / "model.safetensors")), {source.fingerprint()}
    for name in names:
        change(copy, name)
        seen.add(Pretrained(copy).fingerprint())
    assert len(seen) == len(names) + 1
    monkeypatch.setattr(folder, "SHARD_BYTES", 1000)
    source.save(copy, source.weight)
    assert len(list(copy.glob("*.safetensors"))) > 2 and Pretrained(copy).fingerprint() == source.fingerprint()


@pytest.mark.parametrize("role", ["model", "teacher", "reward model"])
def test_a_model_that_differs_only_in_q_and_v_is_refused(role, model, tmp_path):
    other = random_model(tmp_path / "other", seed=1)
    if role == "reward model":
        source = Pretrained(other)
        judge = source.as_classifier()
        judge.save(other, lambda name: source.weight(name)[: judge.shapes[name][0]].clone())
    uses = {
        "model": {"model": other},
        "teacher": {"algo": "distill", "teacher": other},
        "reward model": {"reward": other},
    }
    out = train(**{"model": model} | uses[role], out=tmp_path / "run", lora_rank=2, steps=1, data=ROWS)
    before = (out / "model" / "model.safetensors").read_bytes()
    change(other, *(f"model.layers.0.self_attn.{name}_proj.weight" for name in "qv"))
    with pytest.raises(UserError, match=f"the {role} has changed"):
        resume(out, steps=2, data=ROWS)
    assert (out / "model" / "model.safetensors").read_bytes() == before
    for name in ("adapter", "checkpoints/step-1") if role == "model" else ():
        with pytest.raises(UserError, match="has changed since the adapters"):
            nanorl.load(out / name)


def test_an_adapter_with_the_fingerprint_of_the_last_release_opens_and_is_still_protected(tmp_path):
    out, base = shutil.copytree(STOPPED / "run", tmp_path / "run"), shutil.copytree(STOPPED / "base", tmp_path / "base")
    old = read_json(out / "config.json")["fingerprints"]
    resume(out, model=base, data=STOPPED / "sums.csv")
    assert read_json(out / "config.json")["fingerprints"] == old | {"model": Pretrained(base).fingerprint()}
    write_json(out / "adapter" / "nanorl.json", {"base_fingerprint": old["model"]})
    assert open_model(str(out / "adapter")).adapter
    change(base, f"model.layers.{Pretrained(base).arch.layers - 1}.mlp.down_proj.weight")
    with pytest.raises(UserError, match="has changed since the adapters"):
        open_model(str(out / "adapter"))


@pytest.mark.parametrize(
    ("role", "part", "first_rank"),
    [
        ("model", "model", 0),
        ("model", "adapter", 2),
        ("teacher", "checkpoints/step-1", 0),
        ("teacher", "checkpoints/step-1", 2),
        ("reward", "", 0),
        ("reward", "checkpoints/step-1", 2),
    ],
)
def test_a_run_resumes_after_the_run_that_it_builds_on_was_extended(
    role, part, first_rank, model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    steady = {"lr": 0.01, "lr_decay": "constant", "keep_checkpoints": 1}
    pairs = {"algo": "reward", "reward": (), "data": vowel_pairs(tmp_path / "pairs.jsonl")} if role == "reward" else {}
    first = train(model, "first", **steady, **pairs, lora_rank=first_rank, steps=1)
    settings = {"model": model, "data": ROWS, role: first / part, "lora_rank": 2} | steady
    settings |= {"algo": "distill"} if role == "teacher" else {}
    unbroken, out = (train(out=f"{steps} steps", **settings, steps=steps, eval_every=1) for steps in (2, 1))
    if part == "model":
        assert (out / "start" / "model.safetensors").samefile(first / "model" / "model.safetensors")
    resume(first, steps=3)
    assert_identical_runs(resume(out, data=ROWS, steps=2, **{role: settings[role]}), unbroken)
    assert_identical_runs(resume(out, data=ROWS), unbroken)
    for name in ("adapter", "checkpoints/step-2"):
        torch.testing.assert_close(nanorl.load(out / name).model.state_dict(), nanorl.load(out).model.state_dict())


IMPORTS = {  # the helper's folder, and the lines before the function and in it
    "inside the function": ("rewards", "", "import NAME"),
    "relative, inside the function": ("rewards", "", "from . import NAME"),
    "by its name": ("rewards", "import importlib", "importlib.import_module('NAME')"),
    "from a sibling folder": ("common", "sys.path.insert(0, SIBLING); import NAME", ""),
    "from a sibling folder, inside the function": ("common", "", "sys.path.insert(0, SIBLING); import NAME"),
}


@pytest.mark.parametrize("how", IMPORTS)
def test_an_edit_to_any_module_that_a_reward_imports_is_noticed(how, model, tmp_path, monkeypatch, capsys):
    (place, before, inside), name = IMPORTS[how], f"helper_{list(IMPORTS).index(how)}"
    for each in ("rewards", "common"):
        (tmp_path / each).mkdir()
    (tmp_path / place / f"{name}.py").write_text(f"def later():\n    import {name}_deeper")
    deeper = tmp_path / place / f"{name}_deeper.py"
    deeper.write_text("POINTS = 1")
    source = f"import sys\n{before}\ndef f(prompts):\n    {inside}\n    return [1] * len(prompts)"
    (tmp_path / "rewards" / "r.py").write_text(
        source.replace("NAME", name).replace("SIBLING", repr(str(deeper.parent)))
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        out = train(model, tmp_path / "run", reward=f"{tmp_path}/rewards/r.py:f", steps=1, data=ROWS)
        sys.modules.pop(name, None)  # as in a new process
        sys.path[:] = [each for each in sys.path if each != str(tmp_path / "common")]
        deeper.write_text("POINTS = 2")
        resume(resume(out, data=ROWS), data=ROWS)
    assert capsys.readouterr().err.count(f"{deeper} has changed") == 1


def scaled(completions, k=1, seed=0):
    return [float(k * len(text)) for text in completions]


def closure(k):
    return lambda completions: scaled(completions, k)


def with_default(k):
    return lambda completions, k=k: scaled(completions, k)


def in_a_notebook(k):
    cell = {"K": k}
    exec("def helper(text): return K\ndef reward(completions): return [helper(text) for text in completions]", cell)
    return cell["reward"]


class Judge:
    def __init__(self, k):
        self.k, self.calls = k, 0

    def __call__(self, completions):
        self.calls += 1
        return scaled(completions, self.k)


MAKERS = {
    "a partial": lambda k: functools.partial(scaled, k=k),
    "by position": lambda k: functools.partial(scaled, k),
    "a closure": closure,
    "a default": with_default,
    "a global": in_a_notebook,
    "an object": Judge,
    "a method": lambda k: Judge(k).__call__,
    "under a decorator": lambda k: functools.cache(closure(k)),
    "in containers": lambda k: Judge({"weights": [SimpleNamespace(k=k), {"a", "b"}]}),
    "in a long array": lambda k: Judge(np.where(np.arange(5000) == 2500, k, 0)),
    "in a model": lambda k: Judge(torch.nn.Embedding.from_pretrained(torch.full((9, 9), float(k)))),
    "in a secret": lambda k: Judge(f"secret {k}"),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_bound_value_is_part_of_a_function(kind):
    one, same, other = (bound_values(MAKERS[kind](k), "reward") for k in (1, 1, 50))
    assert one == same != other and "secret" not in str(one)


def rows_of(runs):
    return [(result.label, result.seeds) for result in nanorl.compare(runs).results]


def test_rewards_with_other_arguments_are_other_settings_and_a_resume_says_so(model, tmp_path, capsys):
    runs = []
    for k, seed in [(1, 0), (1, 1), (50, 0), (50, 1)]:
        reward = functools.partial(scaled, k=k, seed=seed)
        runs.append(train(model, tmp_path / f"{k}-{seed}", data=ROWS, steps=0, seed=seed, reward=reward))
    assert rows_of(runs) == [("reward:k=1", 2), ("reward:k=50", 2)]
    resume(runs[1], data=ROWS, reward=reward)
    assert "reward:k has changed" in capsys.readouterr().err


def test_what_a_reward_counts_as_it_runs_does_not_split_its_seeds(model, tmp_path, capsys):
    judge = Judge(1)
    runs = [train(model, tmp_path / str(seed), data=ROWS, steps=0, seed=seed, reward=judge) for seed in range(2)]
    resume(runs[0], data=ROWS, reward=judge)
    assert rows_of(runs) == [("algo=grpo", 2)] and "has changed" not in capsys.readouterr().err


def test_one_sft_run_then_two_settings_over_three_seeds_are_two_rows(model, tmp_path):
    sft = train(model, tmp_path / "sft", algo="sft", data=[{"prompt": row, "answer": "1"} for row in ROWS], steps=1)
    runs = [
        train(sft, tmp_path / f"{lr}-{seed}", data=ROWS, lr=lr, seed=seed, steps=0)
        for lr in (0.1, 0.2)
        for seed in range(3)
    ]
    assert rows_of(runs) == [("lr=0.1", 3), ("lr=0.2", 3)] and nanorl.compare(runs).results[1].p_value is not None
    later = [train(run, tmp_path / f"then-{seed}", data=ROWS, seed=seed, steps=0) for seed, run in enumerate(runs[:3])]
    assert rows_of(later) == [("algo=grpo", 3)]


def test_copies_in_other_places_are_one_setting_and_other_weights_in_one_place_are_two(model, tmp_path):
    runs = []
    for seed, place in enumerate("abb"):
        copy = shutil.copytree(model, tmp_path / place, dirs_exist_ok=True)
        data = write_rows(copy / f"{place}.jsonl", [{"prompt": row} for row in ROWS])
        (copy / f"{place}.py").write_text("def f(prompts): return [1] * len(prompts)")
        if seed == 2:
            change(copy, "model.norm.weight")
        runs.append(train(copy, tmp_path / str(seed), data=data, reward=f"{copy}/{place}.py:f", seed=seed, steps=0))
    assert rows_of(runs) == [(f"model={tmp_path / 'a'}", 2), (f"model={tmp_path / 'b'}", 1)]
