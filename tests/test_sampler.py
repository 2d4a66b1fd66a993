from dataclasses import replace

import pytest
import torch

from nanorl.engine.decoder import Decoder
from nanorl.logprobs import project, token_logprobs
from nanorl.model import rope_angles
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Rollouts
from nanorl.sampler import draw, generate
from tests.support import CPU, logits, random_model

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3, 2, 1], [3, 3, 3]]
STOPS = range(0, 257, 8)


@pytest.fixture
def net(model):
    return Pretrained(model).load()


def sample(net, prompts=PROMPTS, seeds=(0, 1, 2), **settings):
    return generate(net, prompts, seeds, **{"max_new_tokens": 12, "stop_ids": STOPS, "samples": 4} | settings)


def texts(episodes):
    return [episode.completion for episode in episodes]


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_cached_log_probs_equal_uncached_ones_and_the_trainers(net, temperature):
    episodes = sample(net, temperature=temperature, max_rows=5)
    for e in episodes:
        uncached = (logits(net, e.prompt + e.completion)[len(e.prompt) - 1 : -1] / temperature).log_softmax(-1)
        torch.testing.assert_close(torch.tensor(e.logp), uncached[range(len(e.completion)), e.completion])
    batch = Rollouts.of(episodes, CPU)
    torch.testing.assert_close(token_logprobs(net, batch, temperature)[0], batch.sampler_logp)


@pytest.mark.parametrize("max_rows", [1, 3, 4, 7])
def test_the_cap_on_rows_in_flight_holds_and_changes_no_text(net, max_rows, monkeypatch):
    expected, sizes, steps = texts(sample(net)), [], Decoder.steps
    monkeypatch.setattr(Decoder, "steps", lambda self, *a: sizes.append(len(a[0])) or steps(self, *a))
    assert texts(sample(net, max_rows=max_rows)) == expected
    assert max(sizes) == max_rows


def test_prompts_of_one_and_nine_tokens_together_equal_each_alone(net):
    alone = [episode for seed, prompt in enumerate(PROMPTS) for episode in sample(net, [prompt], [seed])]
    assert texts(sample(net)) == texts(alone)


def test_a_prompt_is_run_once_for_its_group_and_a_finished_row_costs_nothing(net):
    seen = []
    net.embedding.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    episodes = sample(net)
    assert len({len(text) for text in texts(episodes)}) > 3
    assert sum(seen) == sum(map(len, PROMPTS)) + sum(len(text) - 1 for text in texts(episodes))


def test_first_tokens_vary_after_a_shared_prefill_and_between_seeds(net):
    first, second = ([e.completion[0] for e in sample(net, [[5]], [seed], samples=16)] for seed in ("a/0", "a/1"))
    assert len(set(first)) > 8 and first != second


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1.0}, [8, 1, 4, 0, 2]),
        ({"temperature": 0.5}, [64, 1, 16, 0, 4]),
        ({"temperature": 1.0, "top_k": 2}, [8, 0, 4, 0, 0]),
        ({"temperature": 1.0, "top_p": 0.85}, [8, 0, 4, 0, 2]),
        ({"temperature": 0.0}, [1, 0, 0, 0, 0]),
    ],
)
def test_sampled_frequencies_match_the_softmax(settings, weights):
    evenly = torch.arange(1, 10_001) / 10_000  # up to and including 1
    tokens, _ = draw(torch.tensor([8.0, 1, 4, 0, 2]).log().expand(10_000, 5), evenly, **settings)
    expected = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(tokens.bincount(minlength=5) / 10_000, expected, atol=2e-4, rtol=0)
    assert expected[tokens].min() > 0


def test_sampler_and_trainer_divide_by_the_temperature_alike():
    pair = torch.tensor([[1.0, 0.0]])
    assert draw(pair, torch.tensor([0.1]), 0.5)[1].item() == pytest.approx(-0.1269, abs=1e-4)
    assert project(pair, torch.eye(2), torch.tensor([0]), 0.5)[0].item() == pytest.approx(-0.1269, abs=1e-4)


def test_the_stop_token_is_an_action_even_if_it_is_the_pad_id_or_comes_at_the_limit(net):
    (free,) = texts(sample(net, [[5]], [0], samples=1, stop_ids=[], max_new_tokens=4))
    (short,) = sample(net, [[5]], [0], samples=1, stop_ids=[999, free[1]], max_new_tokens=2)
    (cut,) = sample(net, [[5]], [0], samples=1, stop_ids=[999], max_new_tokens=4)
    assert (short.completion, short.finished, cut.finished) == (free[:2], True, False)

    batch = Rollouts.of([replace(short, completion=[5, 0]), cut], CPU)  # padding is 0 too
    assert batch.acted[:, 1:].tolist() == [[True, True, False, False], [True] * 4]


def test_an_id_beyond_the_tokenizer_is_sampled_and_decodes_to_nothing(tmp_path):
    source = Pretrained(random_model(tmp_path / "wide", vocab_size=2000))
    (episode,) = sample(source.load(), [[5]], [0], samples=1, stop_ids=[])
    assert max(episode.completion) > 256
    known = [token for token in episode.completion if token <= 256]
    assert source.tokenizer.decode(episode.completion) == source.tokenizer.decode(known)


def test_positions_256_and_257_rotate_differently_in_a_bf16_model(model):
    net, seen = Pretrained(model).load(torch.bfloat16), []
    net.blocks[0].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[1]))
    logits(net, [1] * 258)
    torch.testing.assert_close(seen[0], rope_angles(torch.arange(258), net.arch, torch.float32).cos())
    assert not torch.equal(seen[0][256], seen[0][257])
