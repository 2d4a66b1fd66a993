"""Where a setting's value comes from, and how a wrong one is reported."""

import copy
import pickle
import shlex
from dataclasses import dataclass, field, fields, replace

import numpy as np
import pytest

import nanorl
from nanorl import Config, Hyperparameters, Trainer, UserError
from nanorl.losses.built_in import BUILT_IN
from nanorl.losses.dapo import DAPO
from nanorl.losses.grpo import GRPO
from nanorl.run.cli import main
from nanorl.support.flags import parse_flags
from tests.support import REWARDS, ROOT, flags, resume, train

QUESTIONS = ROOT / "data" / "questions.jsonl"
HIGH_ENTROPY = ROOT / "examples" / "high_entropy_tokens.py"


@pytest.mark.parametrize(
    "change",
    [
        *({"algo": name} for name in BUILT_IN if name not in ("reward", "dpo", "distill")),
        {"algo": "dpo", "task": "sentiment", "model": "owner/name"},
        {"algo": "distill", "teacher": "owner/name"},
        {"model": "owner/name"},
        {"task": "sorting"},
        {"data": QUESTIONS},
        {"recipe": "gsm8k-llama-1b"},
    ],
    ids=str,
)
@pytest.mark.parametrize("start", [{"algo": "grpo"}, {"algo": "dapo", "seed": 3}], ids=str)
def test_replace_gives_what_the_constructor_would(start, change):
    assert replace(Config(**start), **change) == Config(**start | change)


def test_replace_keeps_a_choice_that_happens_to_equal_the_old_default():
    grpo = Config(algo="grpo")
    assert (grpo.clip_high, grpo.dynamic_sampling) == (0.2, False)
    at_once = replace(grpo, algo="dapo", clip_high=0.2, dynamic_sampling=False)
    in_turn = replace(replace(grpo, clip_high=0.2, dynamic_sampling=False), algo="dapo")
    assert at_once == in_turn == Config(algo="dapo", clip_high=0.2, dynamic_sampling=False) != Config(algo="dapo")


def test_a_copy_remembers_what_was_chosen():
    config = Config(algo="grpo", lr=0.5)
    for twin in (copy.copy(config), copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert replace(twin, algo="dapo") == Config(algo="dapo", lr=0.5) and hash(twin) == hash(config)


def test_a_subclass_and_vars_keep_their_values():
    @dataclass(frozen=True)
    class Mine(Hyperparameters):
        own: float = 0.1
        clip_high: float = field(default=0.5, kw_only=True)

    hp = GRPO.with_defaults(Mine(0.9))
    assert (hp.own, hp.clip_high, hp.mini_batches) == (0.9, 0.5, 4)
    assert GRPO.with_defaults(Hyperparameters(**vars(Hyperparameters()) | {"epochs": 3})).epochs == 3
    assert Config(**vars(Config()) | {"steps": 5}).steps == 5


def test_numpys_numbers_are_settings_and_true_is_no_number():
    config = Config(seed=np.int64(1), lr=np.float32(0.5))
    assert config == Config(seed=1, lr=0.5) and (type(config.seed), type(config.lr)) == (int, float)
    with pytest.raises(UserError, match="whole number"):
        Config(seed=True)


def test_a_resumed_config_can_start_a_new_run_with_the_same_settings(model, tmp_path):
    saved = Config(out=train(model, tmp_path, algo="dapo"), resume=True)
    fresh = replace(saved, resume=False, out="another")
    assert (fresh.algo, fresh.lr, fresh.steps, fresh.reward) == ("dapo", 1e-3, 3, saved.reward)
    assert replace(fresh, algo="grpo").clip_high == 0.2


def test_a_trainer_takes_its_algorithms_defaults_for_what_was_not_given():
    hp = Trainer(DAPO, Hyperparameters(overlong_mask=False), policy=None).hp
    assert (hp.clip_high, hp.dynamic_sampling, hp.mini_batches, hp.overlong_mask) == (0.28, True, 4, False)
    assert Trainer(DAPO, replace(hp, clip_high=0.2), policy=None).hp.clip_high == 0.2
    assert Trainer(GRPO, hp, policy=None).hp == GRPO.with_defaults(Hyperparameters())  # none of DAPO's is left
    assert Trainer(GRPO, Config(), policy=None).hp.group_size == 4  # a Config has all its defaults already


@pytest.mark.parametrize("name", [each.name for each in fields(Config)])
@pytest.mark.parametrize(
    "value",
    [{"column": ["x" * 30] * 8100}, [{"a": 1}, *range(8100)], "x" * 300_000, "a line\n" * 8100],
    ids=["dict", "list", "word", "lines"],
)
def test_no_message_echoes_more_than_a_line_of_a_value(name, value):
    try:
        Config(**{name: value})
    except UserError as error:
        assert len(str(error)) < 400 and len(str(error).splitlines()) == 1
    else:  # free text, or a name that is checked when the run starts
        assert isinstance(value, str) or name == "set"


def test_nor_does_one_that_comes_later(model, tmp_path):
    def talkative(completions):
        raise ValueError("a line\n" * 8100)

    out = train(model, tmp_path / "run", system_prompt="a line\n" * 50)
    long = "x" * 300_000
    for fails in [
        lambda: resume(out, system_prompt="another"),
        lambda: train(model, tmp_path / "a", reward=talkative),
        lambda: train(model, tmp_path / "b", reward=lambda completions: [long] * 99),
        *(lambda name=name: train(model, tmp_path / "c", **{name: long}) for name in ("device", "logger", "chat_arg")),
        lambda: train(model, tmp_path / "c", data=[{f"column {i}": 1 for i in range(8100)}]),
        lambda: train(model, tmp_path / "c", data=QUESTIONS, prompt_column=long),
    ]:
        with pytest.raises(UserError) as caught:
            fails()
        assert len(str(caught.value)) < 700 and len(str(caught.value).splitlines()) <= 2


def test_a_config_of_8100_rows_prints_as_their_number():
    config = Config(data=[{"prompt": f"{i}+1=", "answer": i + 1} for i in range(8100)])
    assert "data=<8,100 rows from Python>" in repr(config) and len(repr(config)) < 3000


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algo": "dapo", "clip_high": 0.2, "dynamic_sampling": False, "eval_greedy": False},
        {"task": "calculator", "tools": "none", "entropy_coef": -1e-5},
        {"data": QUESTIONS, "reward": ["answer", f"{REWARDS}:zero@0.5"], "system_prompt": '-It\'s "so",\n$HOME `x`'},
        {"algo": HIGH_ENTROPY, "set": ["top_share=0.5"]},
        {"algo": "sft", "recipe": ROOT / "examples" / "passages.toml", "model": "MODEL", "raw": True},
        {"algo": "dpo", "data": ROOT / "data" / "preferences.jsonl"},
    ],
    ids=range(7),
)
def test_the_settings_of_a_dry_run_can_be_pasted_back_as_flags(settings, model, capsys):
    config = Config(**{name: model if value == "MODEL" else value for name, value in settings.items()})
    nanorl.train(replace(config, dry_run=True))
    line = capsys.readouterr().out.partition("\nsettings: ")[2].partition("\nthe first ")[0]
    assert Config(**parse_flags(Config, shlex.split(line), program="")) == config


def test_the_learning_rate_is_shown_and_the_tiny_model_gets_a_warning_with_its_own(model, tmp_path, capsys):
    nanorl.tiny_model().save(tmp_path / "tiny")
    for given, shown, warned in [
        ({"model": tmp_path / "tiny"}, "1e-06", "Give --lr 0.001."),
        ({"model": tmp_path / "tiny", "algo": "sft"}, "2e-05", "Give --lr 0.002."),
        ({"model": tmp_path / "tiny", "lr": 1e-6}, "1e-06", None),
        ({"model": model}, "1e-06", None),
        ({}, "0.001", None),
    ]:
        assert main(["train", *flags(**given, dry_run=True)]) == 0
        said = capsys.readouterr()
        assert f"learning rate {shown} " in said.out
        assert warned in said.err if warned else not said.err
