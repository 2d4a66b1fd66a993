"""Computing each distinct prefix once changes no log-prob, no gradient and no sample."""

import itertools
from random import Random

import pytest
import torch

from nanorl.engine import attention, prefixes
from nanorl.engine.batching import map_rows
from nanorl.logprobs import token_logprobs
from nanorl.packing import Packing
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Episode, Rollouts
from nanorl.sampler import generate
from tests.families import NARROW, random_family
from tests.support import CPU
from tests.test_engine import Chatty, assert_same, count_passes, sample, scheduled, with_pages_for_one_row

KINDS = ["llama", "gemma3_text", "qwen3_5_text", "lfm2"]  # attention, with a window, and with two kinds of recurrence


@pytest.fixture(scope="module", params=KINDS)
def source(request, tmp_path_factory):
    return Pretrained(random_family(tmp_path_factory.mktemp("prefixes") / "model", request.param, **NARROW))


def parting_everywhere(length):
    """One text, twice. For each position, a text that leaves it there, one that leaves that one, and one that ends."""
    random = Random(0)
    trunk = random.choices(range(100), k=length)
    texts = [trunk, trunk]
    for position in range(length):
        branch = [*trunk[:position], 100, *random.choices(range(100), k=3)]
        texts += [branch, [*branch[:-2], 101, 102], trunk[: position + 1]]
    random.shuffle(texts)
    return texts


def distinct_prefixes(texts):
    return len({tuple(text[:stop]) for text in texts for stop in range(1, len(text) + 1)})


def test_the_flat_list_has_one_token_for_each_distinct_prefix():
    texts = parting_everywhere(12)
    batch = Rollouts.of([Episode(text) for text in texts], CPU)
    packing = Packing(batch, batch.length)
    assert len(packing.tokens) == distinct_prefixes(texts)
    for text, index in zip(texts, packing.index, strict=True):
        assert packing.tokens[index[: len(text)]].tolist() == text
        assert packing.positions[index[: len(text)]].tolist() == list(range(len(text)))


@pytest.mark.parametrize("short_row", [0, 1000], ids=["engine", "plain"])
def test_rows_that_part_at_every_position_have_the_log_probs_and_gradient_of_separate_rows(
    source, short_row, monkeypatch
):
    net, texts = source.load(torch.float64), [text for text in parting_everywhere(11) if len(text) > 1]
    batch = Rollouts.of([Episode(text[: 1 + row % 2], row, text[1 + row % 2 :]) for row, text in enumerate(texts)], CPU)
    weight = torch.arange(batch.tokens.numel()).view_as(batch.tokens).sin()  # equal rows get unequal weights

    def with_gradient(logp):
        return logp, torch.autograd.grad((weight * logp).sum(), list(net.parameters()))

    expected = with_gradient(torch.cat([token_logprobs(net, batch[row : row + 1])[0] for row in range(len(batch))]))
    monkeypatch.setattr(attention, "SHORT_ROW", short_row)
    passes = count_passes(net)
    torch.testing.assert_close(with_gradient(token_logprobs(net, batch)[0]), expected)
    assert passes == [distinct_prefixes([text[:-1] for text in texts])]


@pytest.mark.parametrize("engine", [lambda: scheduled(False), scheduled, with_pages_for_one_row])
def test_prompts_that_part_at_every_position_get_the_samples_that_they_get_alone(source, engine, monkeypatch):
    """They cross the end of a page, and with few rows in flight, most come to a prefix that was read earlier."""
    monkeypatch.setattr(prefixes, "TOKENS_OF_A_PASS", 1)
    net, prompts = source.load(torch.float64), [[7] * 28 + text for text in parting_everywhere(7)]
    settings = {"max_new_tokens": 3, "stop_ids": (), "samples": 2, "top_k": 2}
    alone = [generate(net, [prompt], [seed], **settings) for seed, prompt in enumerate(prompts)]
    with engine():
        together = generate(net, prompts, range(len(prompts)), **settings, max_rows=9)
    for episode in together:
        episode.group = 0
    assert_same(together, list(itertools.chain(*alone)))


@pytest.mark.parametrize("slow", [False, True])
def test_twins_part_when_they_draw_or_are_told_different_things(source, slow):
    numbers = itertools.count()

    class Partial(Chatty):
        """Rows of one group get different answers to the same action, and some end where others go on."""

        def __init__(self, prompt):
            super().__init__(prompt, slow)
            self.number = next(numbers) % 9

        def ends_turn(self, action):
            return len(action) == 2

        def step(self, action):
            return super().step([action[-1] % 100 + 20 if self.number % 3 else 216 - self.number])

    net = source.load(torch.float64)
    with scheduled():
        ours = sample(net, env=Partial, top_k=2, temperature=0.1)
    with scheduled(False):
        assert_same(ours, sample(net, env=Partial, top_k=2, temperature=0.1))
    assert len({tuple(e.completion[:2]) for e in ours}) < len({tuple(e.completion) for e in ours})


def test_a_system_prompt_is_read_once_for_all_the_batch_and_twins_decode_once(model):
    net, system = Pretrained(model).load(), list(range(1, 201))
    passes = count_passes(net)
    prompts = [[*system, 201 + number, 5, 6] for number in range(12)]
    generate(net, prompts, range(12), max_new_tokens=3, stop_ids=(), samples=8, temperature=0, max_rows=64)
    assert passes == [200, 8 * 2, 8, 8, 8, 4 * 2, 4, 4, 4]  # eight groups fit at once


def test_a_micro_batch_counts_a_shared_prefix_once():
    episodes = [Episode([1] * 400, 0, [row] * 20) for row in range(2, 22)]
    sizes = map_rows(lambda rows: torch.full([len(rows)], len(rows)), Rollouts.of(episodes, CPU), 600)
    assert sizes.tolist() == [10] * 20
