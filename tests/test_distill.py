"""--algo distill, from the flags to a trained model. identities/test_distill.py has the mathematics."""

import shutil
from dataclasses import replace

import pytest
import torch

import nanorl
from nanorl import Config, UserError
from nanorl.loop import teacher_logprobs
from nanorl.losses.distill import DISTILL
from nanorl.pretrained import Pretrained, hub
from nanorl.report import findings, logs
from nanorl.run import tiny
from nanorl.storage import checkpoints
from nanorl.support.files import read_json, write_json
from tests.support import CPU, PYTHIA, SMOLLM, logits, metrics, random_model, resume, train, weights, write_rows

NEOX = {"architectures": ["GPTNeoXForCausalLM"], "model_type": "gpt_neox", "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another architecture and size than the student, and with a padded vocabulary."""
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 264}
    return random_model(tmp_path_factory.mktemp("teacher") / "model", seed=3, **NEOX, **shape)


def distil(model, teacher, out, **settings):
    return train(model, out, **{"algo": "distill", "teacher": teacher, "reward": ()} | settings)


@pytest.mark.parametrize(("lora_rank", "lr"), [(0, 1e-2), (4, 1e-3)])
def test_it_needs_no_reward_no_gold_and_no_group(lora_rank, lr, model, teacher, tmp_path, capsys):
    if lora_rank:  # adapters cannot change the output matrix, so they get a teacher that has the student's
        teacher = train(model, tmp_path / "teacher", lora_rank=lora_rank, lr=5e-3, steps=3)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{number}?"} for number in range(600)])
    settings = {"steps": 12, "prompts_per_step": 64, "group_size": 1, "temperature": 0.5, "eval_problems": 60}
    out = distil(model, teacher, tmp_path / "run", **settings, lr=lr, data=data, lora_rank=lora_rank, keep_best=True)
    start, *_, last = metrics(out)
    assert last["eval/teacher_kl"] < 0.7 * start["eval/teacher_kl"]
    assert last["reward"] is None and "eval/reward" not in last
    assert checkpoints.read_state(out / "checkpoints" / "best") == {"step": 12, "score": -last["eval/teacher_kl"]}

    said = capsys.readouterr()
    assert "with no reward" in said.out and "KL to the teacher" in said.out
    kinds = {finding.kind for finding in findings.findings(logs.read(out))}
    assert "teacher_kl" in kinds and not kinds & {"unscored", "tied_groups"}
    assert not logs.read(out).not_understood()


def test_gold_answers_are_measured_but_not_paid_unless_a_reward_is_given(model, teacher, tmp_path):
    alone = distil(model, teacher, tmp_path / "alone")
    unpaid = distil(model, teacher, tmp_path / "unpaid", reward="length@0")
    paid = distil(model, teacher, tmp_path / "paid", reward="length")
    assert "eval/accuracy" in metrics(alone)[-1] and "rewards/answer" not in metrics(alone)[-1]
    torch.testing.assert_close(weights(alone), weights(unpaid), atol=0, rtol=0)
    assert metrics(paid)[1]["grad_norm"] != metrics(alone)[1]["grad_norm"]


def test_each_advantage_is_the_teachers_log_prob_minus_the_students(model, teacher):
    student, wise = nanorl.load(model, device="cpu"), Pretrained(teacher).load()
    hp = nanorl.Hyperparameters(prompts_per_step=2, group_size=1, max_new_tokens=8, temperature=0.7)
    batch = nanorl.make_source(student, ["a", "bcd"], hp=hp, algo=DISTILL).collect(student.model)
    batch = nanorl.Trainer(DISTILL, hp, student.learner(0.0), teacher=wise).compute_advantages(batch)
    for row in range(2):
        ids = batch.tokens[row, : batch.length[row]]
        theirs, ours = ((logits(net, ids.tolist()) / 0.7).log_softmax(-1) for net in (wise, student.model))
        expected = torch.stack([theirs[t - 1, ids[t]] - ours[t - 1, ids[t]] for t in batch.acted[row].nonzero()[:, 0]])
        torch.testing.assert_close(batch.advantage[row, batch.acted[row]], expected, atol=1e-4, rtol=0)

    with pytest.raises(UserError, match="needs a teacher"):
        nanorl.Trainer(DISTILL, hp, student.learner(0.0)).step(batch)


def test_a_padding_id_that_only_the_student_has_is_very_unlikely_and_no_crash(model):
    batch = nanorl.Rollouts.of([nanorl.Episode([1], 0, [2, 260, 3], [0.0] * 3)], CPU)
    logp = teacher_logprobs(Pretrained(model).load(), nanorl.Hyperparameters(), batch)[0]
    assert logp[2] == -50 and -20 < min(logp[1], logp[3]) < 0


@pytest.mark.parametrize("student", [None, SMOLLM])
def test_another_vocabulary_is_refused_before_the_warm_up_and_before_any_weights(student, tmp_path, monkeypatch):
    fetched, download = [], hub._download
    monkeypatch.setattr(hub, "_download", lambda name, files: fetched.extend(files) or download(name, files))
    monkeypatch.setattr(tiny, "warm_up", None)
    with pytest.raises(UserError, match=r"--teacher EleutherAI/pythia-160m: its vocabulary differs.* 50,277 and"):
        distil(student, PYTHIA, tmp_path / "run")
    assert fetched and not any("safetensors" in name for name in fetched)
    assert not (tmp_path / "run").exists()


def test_a_vocabulary_of_the_same_size_in_another_order_is_refused_too(model, tmp_path):
    path = shutil.copytree(model, tmp_path / "teacher") / "tokenizer.json"
    tokenizer = read_json(path)
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    write_json(path, tokenizer)
    with pytest.raises(UserError, match="'a' has the ids"):
        distil(model, path.parent, tmp_path / "run")


def test_a_prompt_beyond_the_teachers_context_is_skipped(model, tmp_path, capsys):
    short_sighted = random_model(tmp_path / "teacher", max_position_embeddings=20)
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "x" * length} for length in (1, 2, 3, 30)])
    distil(model, short_sighted, tmp_path / "run", data=data, eval_data=data, steps=0)
    assert "3 training rows" in capsys.readouterr().out


def test_a_resume_follows_a_teacher_that_has_moved_and_refuses_one_that_has_changed(model, teacher, tmp_path):
    out = distil(model, shutil.copytree(teacher, tmp_path / "here"), tmp_path / "run", steps=1)
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(UserError, match="--teacher .*here"):
        resume(out, steps=2)
    resume(out, steps=2, teacher=tmp_path / "there")
    with pytest.raises(UserError, match="the teacher has changed"):
        resume(out, steps=3, teacher=model)


def test_the_flag_and_the_algorithm_need_each_other():
    with pytest.raises(UserError, match="Give --teacher"):
        Config(algo="distill")
    with pytest.raises(UserError, match="--teacher does nothing with --algo grpo"):
        Config(teacher="any")
    assert Config(algo=replace(DISTILL, shape=None), teacher="any", task="sentiment").teacher == "any"


def test_the_dry_run_counts_the_teachers_memory(model, teacher, tmp_path, capsys):
    distil(model, teacher, tmp_path / "run", dry_run=True)
    assert "GB  teacher" in capsys.readouterr().out


def test_a_teacher_whose_eos_would_not_stop_the_student_is_refused(model, tmp_path):
    teacher = random_model(tmp_path / "teacher")
    write_json(teacher / "tokenizer_config.json", {"eos_token": "b"})
    with pytest.raises(UserError, match="the teacher ends its answers with 'b'"):
        train(model, tmp_path / "run", algo="distill", teacher=teacher, reward=())


def test_a_teacher_on_another_device_is_named(model):
    policy, teacher = nanorl.tiny_model(), nanorl.load(model).model.to("meta")
    source = nanorl.make_source(policy, ["a"], hp=nanorl.Hyperparameters(max_new_tokens=2), algo="distill")
    trainer = nanorl.Trainer(source.algorithm, source.hp, policy.learner(lr=0.1), teacher=teacher)
    with pytest.raises(nanorl.UserError, match='the teacher on meta.*device="cpu"'):
        trainer.step(source.collect(policy.model))
