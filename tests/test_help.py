"""`--help`, `--help-all`, and the hints for a setting that does not exist."""

import re
import shlex
from dataclasses import fields

import pytest

from nanorl import Config, UserError
from nanorl.run.cli import main
from nanorl.support.console import flag
from nanorl.support.flags import parse_flags
from nanorl.support.peer_names import PEER_NAMES


@pytest.fixture
def help_text(capsys, monkeypatch):
    def help_text(which, columns=80):
        monkeypatch.setenv("COLUMNS", str(columns))
        with pytest.raises(SystemExit, match="0"):
            main(["train", which])
        return capsys.readouterr().out

    return help_text


def test_help_fits_two_screens_and_its_examples_are_valid(help_text):
    text = help_text("--help")
    assert len(text.splitlines()) <= 70 and max(map(len, text.splitlines())) <= 80
    assert "--help-all" in text and "--lora-rank" in text and "--gae-lambda" not in text
    examples = re.findall(r"^  nanorl train (.*)", text.replace("\\\n", ""), re.MULTILINE)
    assert len(examples) >= 3
    assert all(parse_flags(Config, shlex.split(example, comments=True), program="") for example in examples)


def test_help_all_has_every_flag_once_in_small_groups(help_text):
    groups = [re.findall(r"^  (--[\w-]+)", group, re.MULTILINE) for group in help_text("--help-all").split("\n\n")]
    expected = ["--help-all", *(flag(field.name) for field in fields(Config))]
    assert sorted(name for group in groups for name in group) == sorted(expected)
    assert max(map(len, groups)) <= 22


def test_each_default_that_is_shown_is_the_one_that_a_run_gets(help_text):
    entries = re.split(r"\n  --", help_text("--help-all", columns=400))
    pattern = r"([\w-]+).*\(default: (\S+?)(?: with --algo (\S+)|; tiny model: (\S+))?\)"
    shown = [found.groups() for entry in entries if (found := re.match(pattern, entry, re.DOTALL))]
    assert len(shown) > 50
    for name, value, algo, for_tiny_model in shown:
        name, settings = name.replace("-", "_"), {"algo": algo or "grpo", "data": "rows.csv"}
        assert str(getattr(Config(**settings, model="owner/name"), name)) == value, name
        assert algo or str(getattr(Config(**settings), name)) == (for_tiny_model or value), name


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("beta", "kl_coef"),
        ("learning_rate", "lr"),
        ("num_generations", "group_size"),
        ("max_completion_length", "max_new_tokens"),
        ("max_prompt_length", "max_prompt_tokens"),
        ("num_train_epochs", "steps"),
        ("epsilon", "clip_low"),
        ("gradient_checkpointing", "activation_checkpointing"),
        ("lora_r", "lora_rank"),
        ("eval_dataset", "eval_data"),
        ("entropy_coeff", "entropy_coef"),
        ("clip_ratio_high", "clip_high"),
        ("clip_ratio_low", "clip_low"),
        ("ppo_epochs", "epochs"),
        ("ppo_mini_batch_size", "mini_batches"),
    ],
)
def test_another_librarys_name_gets_ours_as_a_hint(theirs, ours, tmp_path, capsys):
    for spelling in (f"--{theirs}", flag(theirs)):
        assert main(["train", spelling, "1"]) == 2
        assert f"no setting {spelling}. Did you mean {flag(ours)}?" in capsys.readouterr().err
    (tmp_path / "mine.toml").write_text(f"{theirs} = 1")
    for settings in ({theirs: 1}, {"recipe": tmp_path / "mine.toml"}):
        with pytest.raises(UserError, match=rf"no setting {theirs}. Did you mean {ours}\?"):
            Config(**settings)


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("--algo dpo --beta 0.1", "--dpo-beta"),
        ("actor_rollout_ref.rollout.n=5", "--group-size"),
        ("actor_rollout_ref.actor.optim.lr=1e-6", "--lr"),
        ("--kl_coef=0.1", "--kl-coef"),
    ],
)
def test_dpos_beta_and_verls_way_of_writing_get_their_hints(words, hint, capsys):
    assert main(["train", *words.split()]) == 2
    assert f"Did you mean {hint}?" in capsys.readouterr().err


def test_the_hints_lead_from_names_that_we_lack_to_names_that_we_have():
    ours = {field.name for field in fields(Config)}
    assert set(PEER_NAMES) <= ours and not ours & {name for names in PEER_NAMES.values() for name in names}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"max_answer_tokens": 9}, "--max-answer-tokens does nothing with --algo grpo"),
        ({"algo": "examples/gspo.py", "teacher": "owner/name"}, "--teacher does nothing .* It is for distill"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, said):
    with pytest.raises(UserError, match=said):
        Config(**settings)
