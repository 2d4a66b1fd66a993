"""What samples.jsonl keeps of a step."""

import itertools
from random import Random

import pytest

from nanorl.pretrained import Pretrained
from tests.support import REWARDS, SMOLLM, metrics, resume, samples, train, vowel_pairs, write_rows


def training_lines(out, step):
    return [line for line in samples(out) if (line["split"], line["step"]) == ("train", step)]


def mean_of(column):
    return lambda line: sum(line["tokens"][column]) / len(line["tokens"][column])


@pytest.mark.parametrize("algo", ["grpo", "dapo", "distill", "sft"])
def test_the_default_keeps_whole_groups_with_the_first_the_best_and_the_worst(algo, model, tmp_path):
    settings, merit = {"algo": algo, "prompts_per_step": 12, "steps": 4}, lambda line: line["reward"]
    if algo == "distill":
        teacher = train(model, tmp_path / "teacher", lr=0.05)
        settings, merit = settings | {"teacher": teacher, "reward": ()}, mean_of("advantage")
    if algo == "sft":
        rows = [{"prompt": f"{n}=", "completion": str(n**3)} for n in range(60)]
        settings, merit = settings | {"data": write_rows(tmp_path / "a.jsonl", rows)}, mean_of("logp")
    some = train(model, tmp_path / "some", **settings)
    everything = train(model, tmp_path / "all", **settings, save_all_rollouts=True)
    assert metrics(some) == metrics(everything)
    for step in range(1, 5):
        kept, lines = training_lines(some, step), training_lines(everything, step)
        groups = {line["group"] for line in kept}
        assert len({line["group"] for line in lines}) >= 12 and len(groups) <= 3 and lines[0]["group"] in groups
        assert kept == [line for line in lines if line["group"] in groups]
        assert [pick(map(merit, kept)) for pick in (min, max)] == [pick(map(merit, lines)) for pick in (min, max)]


def test_of_pairs_it_keeps_the_best_and_the_worst_ranked(model, tmp_path):
    settings = {"algo": "dpo", "reward": (), "data": vowel_pairs(tmp_path / "a.jsonl"), "prompts_per_step": 12}

    def extreme_margins(out, **more):
        scores = [line["reward"] for line in training_lines(train(model, out, **settings, **more), 3)]
        margins = [chosen - rejected for chosen, rejected in zip(scores[::2], scores[1::2], strict=True)]
        return min(margins), max(margins)

    lowest, highest = extreme_margins(tmp_path / "all", save_all_rollouts=True)
    assert lowest < highest and extreme_margins(tmp_path / "some") == (lowest, highest)


def test_a_dropped_group_is_marked_and_has_only_the_samplers_numbers(model, tmp_path):
    train(model, tmp_path, algo="dapo", reward=f"{REWARDS}:starts_odd", prompts_per_step=8, save_all_rollouts=True)
    dropped = [line for line in training_lines(tmp_path, 1) if line["advantage"] is None]
    assert len(dropped) == 3 * metrics(tmp_path)[1]["groups_dropped"] > 0
    assert all(not line["in_loss"] and set(line["tokens"]) == {"text", "acted", "logp"} for line in dropped)


def test_the_size_stays_within_the_bound_that_the_docs_state(model, tmp_path):
    out = train(model, tmp_path, algo="ppo", kl_coef=0.1, prompts_per_step=16, max_new_tokens=40)
    for text, line in zip((out / "samples.jsonl").read_bytes().splitlines(), samples(out), strict=True):
        assert len(text) < 400 + 100 * len(line["tokens"]["text"])


def test_a_resume_may_begin_to_save_everything(model, tmp_path):
    resume(train(model, tmp_path, prompts_per_step=8, steps=1), steps=2, save_all_rollouts=True)
    assert len(training_lines(tmp_path, 1)) <= 9 and len(training_lines(tmp_path, 2)) == 24


def test_a_character_of_several_tokens_belongs_to_the_last_and_a_broken_one_to_its_own(model):
    tokenizer = Pretrained(model).tokenizer
    a, first, second, third, b = tokenizer.encode("a€b")
    assert tokenizer.pieces([a, first, second, third, b]) == ["a", "", "", "€", "b"]
    assert tokenizer.pieces([third, third, first, second, third, first]) == ["\ufffd", "\ufffd", "", "", "€", "\ufffd"]


def test_the_pieces_of_any_tokens_add_up_to_their_text(model):
    random = Random(0)
    for name, vocabulary in [(model, 257), (SMOLLM, 300), (SMOLLM, 49_300)]:  # the last reaches beyond the vocabulary
        tokenizer = Pretrained(name).tokenizer
        texts = [random.choices(range(vocabulary), k=50) for _ in range(50)] + [tokenizer.encode("中文 🙂 שלום é" * 9)]
        for ids in itertools.chain(texts, [[]]):
            pieces = tokenizer.pieces(ids)
            assert len(pieces) == len(ids) and "".join(pieces) == tokenizer.decode(ids, special=True)
