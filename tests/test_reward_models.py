"""Training a reward model on pairs, and training and sampling against it."""

import json
import shutil
from statistics import fmean, stdev

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import nanorl
from nanorl import Episode, Rollouts, UserError, sequence_scores
from nanorl.data.reader import read_problems
from nanorl.pretrained import Pretrained
from nanorl.run.cli import main
from nanorl.support.console import printable
from tests.internals import given_episodes, load_split, reward_model_scores
from tests.sums import MANY_HELD_OUT, resume, train
from tests.support import (
    CPU,
    REWARDS,
    ROOT,
    assert_identical_runs,
    flags,
    metrics,
    random_model,
    samples,
    vowel_pairs,
    write_rows,
)

USER, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "Hi"), ("assistant", "Yes"), ("assistant", "No")])


def fit(model, out, data, **settings):
    return train(model, out, **{"algo": "reward", "data": data, "reward": (), "max_new_tokens": 20} | settings)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return vowel_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture(scope="module")
def judge(model, pairs, tmp_path_factory):
    settings = {"steps": 80, "lr": 1e-2, "prompts_per_step": 16, "eval_problems": 100}
    return fit(model, tmp_path_factory.mktemp("judge"), pairs, **settings)


def test_it_learns_held_out_pairs_that_length_does_not_decide(judge):
    first, *_, last = metrics(judge)
    assert first["eval/accuracy"] < 0.75 and last["eval/accuracy"] > 0.9 and 0 < first["eval/accuracy/se"] < 0.1
    assert last["eval/longer_accuracy"] == 0.5 and (judge / "calibration.png").is_file()


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, "Hi"),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, [USER]),
        ({"prompt": "Hi", "chosen": [GOOD], "rejected": [BAD]}, "Hi"),
        ({"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]}, [USER]),
        ({"prompt": [USER], "chosen": [BAD, USER, GOOD], "rejected": [BAD, USER, BAD]}, [USER, BAD, USER]),
        ({"chosen": [USER, GOOD], "rejected": [USER, BAD]}, [USER]),
        ({"messages": [USER], "chosen": "Yes", "rejected": "No"}, [USER]),
        ({"messages": [USER, GOOD], "chosen": "Yes", "rejected": "No"}, [USER]),
        (
            {
                "info": {"post": None, "title": "b", "article": "c"},
                "summaries": [{"text": "Yes"}, {"text": "No"}],
                "choice": 0,
            },
            "TITLE: b\n\nARTICLE: c\n\nTL;DR:",
        ),
        ({"chosen": "Human: Hi Assistant:Yes", "rejected": "Human: Hi Assistant:No"}, "Human: Hi Assistant:"),
        ({"chosen": "Yes", "rejected": "No"}, ""),
        (
            {
                "info": {"subreddit": "a", "title": "b", "post": "c"},
                "summaries": [{"text": "No"}, {"text": "Yes"}],
                "choice": 1,
            },
            "SUBREDDIT: r/a\n\nTITLE: b\n\nPOST: c\n\nTL;DR:",
        ),
    ],
)
def test_each_layout_gives_the_same_pair(row, prompt, tmp_path):
    (problem,) = read_problems(write_rows(tmp_path / "a.jsonl", [row]))
    assert (problem.prompt, problem.demonstration, problem.rejected) == (prompt, "Yes", "No")


def test_an_implicit_prompt_ends_at_a_word_and_other_conversations_are_refused(tmp_path):
    (problem,) = read_problems(write_rows(tmp_path / "a.jsonl", [{"chosen": "It is blue", "rejected": "It is black"}]))
    assert (problem.prompt, problem.demonstration, problem.raw) == ("It is", " blue", True)
    with pytest.raises(UserError, match="line 1: chosen and rejected must be one conversation"):
        read_problems(write_rows(tmp_path / "a.jsonl", [{"chosen": [USER, GOOD], "rejected": [BAD, BAD]}]))


def test_ties_and_pairs_made_identical_by_truncation_are_dropped_and_counted(model, capsys):
    answers = [("ab", "ac"), ("same", "same"), ("long start a", "long start b"), ("a", "b")]
    rows = [{"prompt": "p", "chosen": a, "rejected": b} for a, b in answers]
    rows[-1] |= {"score_chosen": 3, "score_rejected": 3}
    chosen, rejected = given_episodes(nanorl.load(model), rows, "reward", max_new_tokens=5)
    assert (len(chosen.prompt), len(chosen.completion), rejected.completion[-1]) == (2, 2, 256)  # "pa" is computed once
    said = capsys.readouterr().err
    assert "2 of 4 rows, with a tie" in said and "1 of 4 rows, with answers that are identical once cut" in said


def test_a_cut_answer_still_ends_with_the_stop_token_and_is_counted(model, capsys):
    rows = [{"prompt": "p", "chosen": "a" * 30, "rejected": "bb"}]
    chosen, _ = given_episodes(nanorl.load(model), rows, "reward", max_new_tokens=8)
    assert (len(chosen.completion), chosen.completion[-1]) == (9, 256)
    assert "in 1 of 1 rows, an answer is cut" in capsys.readouterr().err


def test_a_question_stays_on_one_side_whatever_its_answers_share(tmp_path):
    rows = [
        {"chosen": f"Q{i}? It is blue", "rejected": f"Q{i}? {bad}"} for i in range(30) for bad in ("It is red", "No")
    ]
    task = load_split(data=write_rows(tmp_path / "a.jsonl", rows))
    train, held_out = ({p.prompt.split()[0] for p in side} for side in (task.train, task.held_out))
    assert len(held_out) == 3 and not train & held_out


def test_pairs_without_a_prompt_are_reported_and_do_not_change_how_the_others_are_read(model, tmp_path, capsys):
    rows = [{"prompt": str(i), "chosen": "a", "rejected": "b"} for i in range(20)]
    data = write_rows(tmp_path / "a.jsonl", [*rows, {"topic": "x", "chosen": "a", "rejected": "b"}])
    assert not Pretrained(fit(model, tmp_path / "run", data, eval_data=data)).raw
    said = capsys.readouterr().err
    assert "If it is in ['topic'], give --prompt-column" in said and "1 of 21 rows, with no prompt" in said


def test_a_text_beyond_its_context_is_refused(judge):
    with pytest.raises(ValueError, match="5,002 tokens, and it reads 4,096"):
        reward_model_scores(judge, ["a" * 5000], ["b"])


def test_the_split_and_the_standard_error_go_by_prompt(model, pairs, tmp_path):
    task = load_split(data=pairs)
    assert not {p.prompt for p in task.train} & {p.prompt for p in task.held_out}
    rows = [{"prompt": "a", "chosen": "long", "rejected": letter} for letter in "wxyz"]
    rows += [{"prompt": "b", "chosen": letter, "rejected": "long"} for letter in "wxyz"]
    (row,) = metrics(fit(model, tmp_path, rows, eval_data=rows, eval_problems=8, steps=0))
    assert (row["eval/longer_accuracy"], row["eval/longer_accuracy/se"]) == (0.5, 0.5)  # as for two pairs


def test_the_score_is_read_at_the_last_real_token_even_if_that_is_the_pad_id(judge):
    net = Pretrained(judge).load()

    def score(*rows):
        return sequence_scores(net, Rollouts.of([Episode(ids, i) for i, ids in enumerate(rows)], CPU))[0].item()

    assert score([5, 0, 6, 0], [1] * 9) == pytest.approx(score([5, 0, 6, 0]), abs=1e-5)
    assert abs(score([5, 0, 6, 0]) - score([5, 0, 6])) > 1e-3 < abs(score([5, 0, 6, 0]) - score([5, 0, 6, 0, 0]))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt_neox", "chat"])
def test_the_folder_loads_in_transformers_with_the_same_scores_up_to_the_shift(kind, tmp_path):
    layout = {"gpt_neox": {"num_key_value_heads": None, "num_attention_heads": 2}, "chat": {"model_type": "llama"}}
    settings = {"model_type": kind, "tie_word_embeddings": True, "pad_token_id": 256} | layout.get(kind, {})
    model = random_model(tmp_path / "model", **settings)
    if kind == "chat":
        (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>\n{% endfor %}")
    out = fit(model, tmp_path / "run", ROOT / "data" / "preferences.jsonl", max_new_tokens=200) / "model"

    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    ids = tokenizer.apply_chat_template([USER, GOOD]) if kind == "chat" else tokenizer("HiYes<|end|>")
    expected = theirs(torch.tensor([ids["input_ids"]])).logits.item() - theirs.config.score_shift
    assert reward_model_scores(out, ["Hi", "Hi"], ["Yes", "Yet longer"])[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("column", ["chosen", "reference"])
def test_reference_answers_average_zero(column, model, tmp_path):
    rows = [{"prompt": str(i), "chosen": "a" * i, "rejected": "b"} | {column: "c" * i} for i in range(1, 6)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    values = reward_model_scores(
        fit(model, tmp_path / "run", data, eval_data=data), *zip(*((r["prompt"], r[column]) for r in rows), strict=True)
    )
    assert sum(values) == pytest.approx(0, abs=1e-4) and max(values) > 0.01


def test_a_reward_run_resumes_exactly_and_draws_its_curves(model, pairs, tmp_path):
    settings = {"lr_decay": "constant", "eval_every": 1}
    fit(model, tmp_path / "a", pairs, steps=2, **settings)
    nanorl.train(nanorl.Config(out=tmp_path / "a", resume=True, steps=3))
    assert_identical_runs(tmp_path / "a", fit(model, tmp_path / "b", pairs, **settings))
    assert (tmp_path / "a" / "curves.png").is_file()


@pytest.mark.parametrize("algo", ["ppo", "rejection"])
def test_a_policy_learns_from_it_beside_a_function(algo, judge, model, tmp_path):
    settings = {"steps": 20, "lr": 3e-2, "prompts_per_step": 12, "group_size": 8, "unfinished_score": -20}
    critic = {"critic": judge} if algo == "ppo" else {}
    train(model, tmp_path, algo=algo, reward=[f"{judge}@0.5", f"{REWARDS}:zero"], **settings, **critic, **MANY_HELD_OUT)
    ended = [row for row in samples(tmp_path) if row["split"] == "eval" and row["finished"]]
    before, after = ([row["rewards"]["model"] for row in ended if row["step"] == step] for step in (0, 20))
    assert fmean(after) > fmean(before) + 4 * stdev(before) / len(before) ** 0.5  # the model's scale is arbitrary
    cut_off = [row for row in samples(tmp_path) if not row["finished"]]
    assert cut_off and all((row["rewards"]["model"], row["reward"]) == (-20, -10) for row in cut_off)


def test_ppos_critic_starts_as_the_reward_model(judge, model, tmp_path):
    out = train(model, tmp_path, algo="ppo", reward=judge, critic=judge, critic_lr=0, steps=1)
    saved = load_file(out / "checkpoints" / "step-1" / "rank-0.safetensors")
    for name, parameter in Pretrained(judge).load().named_parameters():
        assert torch.equal(saved[f"critic/{name}"], parameter)


def test_its_tokenizer_need_not_be_the_policys_unless_it_is_the_critic(judge, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    content = json.loads((other / "tokenizer.json").read_bytes())
    content["model"]["vocab"] = {byte: 255 - i for byte, i in content["model"]["vocab"].items()}
    tokenizers.Tokenizer.from_str(json.dumps(content)).save(str(other / "tokenizer.json"))
    rows = [row for row in samples(train(other, tmp_path / "a", reward=judge)) if row["finished"]]
    expected = reward_model_scores(judge, [row["prompt"] for row in rows], [row["completion"] for row in rows])
    assert [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="needs the same tokenizer"):
        train(other, tmp_path / "b", algo="ppo", reward=judge, critic=judge)


def test_a_run_does_not_resume_against_another_reward_model(judge, model, pairs, tmp_path):
    mine = shutil.copytree(judge / "model", tmp_path / "judge")
    out = train(model, tmp_path / "run", reward=mine)
    shutil.copytree(fit(model, tmp_path / "other", pairs) / "model", mine, dirs_exist_ok=True)
    with pytest.raises(UserError, match="the reward model has changed"):
        resume(out, steps=4)


def test_sample_gives_the_best_of_n(judge, model, capsys):
    words = ["sample", *flags(model=model, reward=judge, samples=8, max_new_tokens=8, unfinished_score=99), "hi"]
    assert main([*words, "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    ranks = [(row["finished"], row["reward"]) for row in rows]
    assert len(set(ranks)) > 2 and len(rows) == 8 and ranks == sorted(ranks, reverse=True)
    assert main(words) == 0
    assert capsys.readouterr().out == printable(rows[0]["text"]) + "\n"


def test_the_wrong_kind_of_folder_or_file_is_refused(judge, model, tmp_path, capsys):
    ties = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "chosen": "a", "rejected": "a"} for p in "abc"])
    for settings, said in [
        ({"reward": model}, "is a language model, not a reward model"),
        ({"model": judge}, "is a reward model, which cannot write text"),
        ({"algo": "reward"}, "Give --data a file with chosen and rejected"),
        ({"algo": "reward", "data": ROOT / "data" / "questions.jsonl"}, "each has no chosen and rejected answers"),
        ({"algo": "reward", "data": ties}, "no row is left: each has a tie"),
    ]:
        assert main(["train", *flags(**settings, out=tmp_path / "run")]) == 2
        assert said in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "count", "longer"), [("batch13.json", 1097, 0.706), ("batch18.json", 674, 0.561)])
def test_openais_comparisons_are_read_whole(name, count, longer, public_data):
    problems = read_problems(public_data / "tldr" / name)
    wins = [(len(p.demonstration) > len(p.rejected)) + (len(p.demonstration) == len(p.rejected)) / 2 for p in problems]
    assert (len(wins), sum(wins) / count) == (count, pytest.approx(longer, abs=0.005))
