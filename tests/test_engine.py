"""The engine gives what the core's plain code gives. Its CUDA graphs are tested in tests/simulated_gpu/."""

import functools
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from nanorl import Env, Sampling, Step, play, sampler
from nanorl.engine import (
    attention,
    chunked_logits,
    decoder,
    fused_layers,
    graphs,
    packed_weights,
    paged_cache,
    scheduler,
)
from nanorl.logprobs import token_logprobs
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Rollouts
from nanorl.sampler import generate
from tests.support import CPU, assert_same_run_up_to_rounding, random_model, train

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3, 2, 1], [3, 3, 3]]
needs_packing = pytest.mark.skipif(not packed_weights.packing_works(torch.float32), reason="oneDNN packs on x86 only")


class Chatty(Env):
    """Every fifth id ends a turn. The answer depends on that id: an observation of 0 to 3 tokens, or the end."""

    def __init__(self, prompt, slow=False):
        self.prompt, self.slow = prompt, slow

    def reset(self):
        return self.prompt

    def ends_turn(self, action):
        return action[-1] % 5 == 0

    def step(self, action):
        token = action[-1]
        return Step(observation=[1, 2, 3][: token % 4], reward=token, terminated=token > 215, truncated=token < 20)


def sample(net, env=None, **settings):
    if env:
        groups = [[env(prompt) for _ in range(9)] for prompt in PROMPTS]
        return play(net, groups, range(3), Sampling(max_new_tokens=40, **settings))
    settings = {"max_new_tokens": 40, "stop_ids": range(0, 257, 16), "samples": 9} | settings
    return generate(net, PROMPTS, range(3), **settings)


def assert_same(ours, expected):
    for name in ("completion", "told", "finished", "reward", "group"):
        assert [getattr(e, name) for e in ours] == [getattr(e, name) for e in expected]
    torch.testing.assert_close([e.logp for e in ours], [e.logp for e in expected], atol=1e-4, rtol=0)


def count_passes(net):
    """A list that gets the number of tokens in each pass."""
    passes = []
    net.register_forward_pre_hook(lambda module, arguments: passes.append(len(arguments[0])))
    return passes


def scheduled(on=True):
    return mock.patch.object(scheduler, "is_needed", lambda *_: on)


@contextmanager
def drawing_ahead():
    """Many tokens are drawn before any is read, as on a GPU."""
    with scheduled(), mock.patch.object(graphs, "can_record", lambda device: True):
        yield


@contextmanager
def with_pages_for_one_row():
    allocated = paged_cache.allocated
    with (
        drawing_ahead(),
        mock.patch.object(paged_cache, "allocated", lambda model, least, most, rows: allocated(model, least, 0, rows)),
        mock.patch.object(scheduler, "_SPARE_PAGES", 0),
    ):
        yield


@pytest.mark.parametrize("engine", [scheduled, drawing_ahead, with_pages_for_one_row])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_rows": 20},
        {"max_rows": 1},
        {"top_k": 9, "top_p": 0.8},
        {"temperature": 0},
        {"env": Chatty},
        {"env": Chatty, "max_rows": 2},
        {"env": functools.partial(Chatty, slow=True), "max_rows": 20},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_scheduler_gives_the_plain_loops_episodes(model, engine, settings):
    net = Pretrained(model).load()
    with engine():
        ours = sample(net, **settings)
    with scheduled(False):
        plain = sample(net, **settings)
    assert_same(ours, plain)
    if "env" in settings:  # some ended, some were truncated, and some ran into the limit
        assert len({(e.finished, len(e.completion) == 40) for e in plain}) >= 3 and any(e.told for e in plain)


def test_other_rows_run_on_while_one_waits_and_nothing_is_prefilled_twice(model):
    net, other_is_done = Pretrained(model).load(), threading.Event()

    class Waiter(Chatty):
        def ends_turn(self, action):
            return not other_is_done.is_set()

        def step(self, action):
            assert other_is_done.wait(30)
            return Step(observation=[9, 9])

    class Writer(Chatty):
        def ends_turn(self, action):
            if len(action) == 20:
                other_is_done.set()
            return False

    passes = count_passes(net)
    first, _ = play(net, [[Waiter([1], slow=True)], [Writer([2])]], [0, 1], Sampling(max_new_tokens=20))
    assert first.told == {1, 2} and len(first.completion) == 20 and sum(passes) == 2 * 20
    batch = Rollouts.of([first], CPU)
    torch.testing.assert_close(token_logprobs(net, batch)[0], batch.sampler_logp, atol=1e-5, rtol=0)


def test_a_long_observation_takes_one_pass(model):
    class Verbose(Chatty):
        def ends_turn(self, action):
            return True

        def step(self, action):
            return Step(observation=[7] * 500)

    net = Pretrained(model).load()
    passes = count_passes(net)
    (episode,) = play(net, [[Verbose([1, 2])]], [0], Sampling(max_new_tokens=502))
    assert passes == [1, 1, 500, 1] and len(episode.told) == 500


def test_a_small_run_on_a_cpu_uses_the_plain_forms_and_the_engine_gives_the_same_run(model, tmp_path, monkeypatch):
    settings = {"entropy_coef": 0.1, "kl_coef": 0.1, "adam_eps": 1e-5}
    with mock.patch.object(scheduler, "play", None), mock.patch.object(chunked_logits, "project", None):
        plain = train(model, tmp_path / "plain", **settings)
    monkeypatch.setattr(chunked_logits, "CHUNK_LOGITS", 0)
    monkeypatch.setattr(chunked_logits, "MIN_CHUNK_WIDTH", 64)
    monkeypatch.setattr(attention, "SMALL_WIDTH", 1)
    monkeypatch.setattr(fused_layers, "SMALL_WIDTH", 1)
    monkeypatch.setattr(sampler, "sample_turn", None)
    with drawing_ahead():
        assert_same_run_up_to_rounding(plain, train(model, tmp_path / "engine", **settings, micro_batch_tokens=30))


def test_a_groups_prompt_is_read_once_and_stored_once(model):
    net, prompt, used = Pretrained(model).load(), list(range(1, 201)), []
    passes, steps = count_passes(net), decoder.Decoder.steps

    def watched(self, tokens, positions, page_table, *others):
        used.append(len(page_table[page_table > 0].unique()))
        return steps(self, tokens, positions, page_table, *others)

    with mock.patch.object(decoder.Decoder, "steps", watched):
        ours = generate(net, [prompt], [0], max_new_tokens=40, stop_ids=(), samples=6)
    assert passes == [199] + [len({tuple(e.completion[:time]) for e in ours}) for time in range(40)]
    assert (used[0], used[-1]) == (6 + 1, 6 + 2 * 6)  # the prompt's full pages, and each text's own
    with scheduled(False):
        assert_same(ours, generate(net, [prompt], [0], max_new_tokens=40, stop_ids=(), samples=6))


@pytest.mark.parametrize("slow", [False, True])
def test_a_row_that_loses_its_pages_is_read_again_and_writes_the_same(model, slow):
    class Endless(Chatty):
        def step(self, action):
            return Step(observation=[1, 2, 3])

    def episodes():
        groups = [[Endless([prompt] * 40, slow) for _ in range(3)] for prompt in (1, 2)]
        return play(net, groups, [0, 1], Sampling(max_new_tokens=150))

    net = Pretrained(model).load()
    with scheduled(False):
        plain = episodes()
    passes = count_passes(net)
    with with_pages_for_one_row():
        assert_same(episodes(), plain)
    assert max(passes) > 40  # more than a prompt, an observation or a decode step


def test_stray_memory_in_the_cache_changes_nothing(model, monkeypatch):
    net, make = Pretrained(model).load(), paged_cache.PagedCache.__init__
    expected = sample(net)

    def full_of_nan(cache, *arguments):
        make(cache, *arguments)
        cache.memory.fill_(torch.nan)

    monkeypatch.setattr(paged_cache.PagedCache, "__init__", full_of_nan)
    with drawing_ahead():
        assert_same(sample(net), expected)


@pytest.mark.parametrize(
    ("turns", "rounds"),
    [([2, 2, 2, 2], [16, 2, 2, 2]), ([1, 1, 30], [16, 1, 1, 2, 4, 8, 16])],
    ids=["short turns", "a long turn after short ones"],
)
def test_few_tokens_are_drawn_ahead_while_turns_are_short(model, turns, rounds):
    class Timed(Chatty):
        turn = 0

        def ends_turn(self, action):
            return len(action) == turns[self.turn]

        def step(self, action):
            self.turn += 1
            return Step(observation=[1], terminated=self.turn == len(turns))

    net = Pretrained(model).load()
    episodes = functools.partial(play, net, seeds=[0], sampling=Sampling(max_new_tokens=99))
    expected = episodes([[Timed([5])]])
    with (
        drawing_ahead(),
        mock.patch.object(decoder.Decoder, "steps", autospec=True, side_effect=decoder.Decoder.steps) as steps,
    ):
        assert_same(episodes([[Timed([5])]]), expected)
    assert [call.args[-2].shape[1] for call in steps.call_args_list] == rounds


@needs_packing
@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, {"model_type": "qwen2"}], ids=["tied", "biases"])
def test_packed_weights_give_the_same_tokens_and_follow_an_update(config, tmp_path, monkeypatch):
    net = Pretrained(random_model(tmp_path / "model", **config)).load()
    for _ in range(2):
        expected = sample(net)
        with monkeypatch.context() as patch:
            patch.setattr(packed_weights, "SMALL_WIDTH", 1)
            patch.setattr(scheduler, "SMALL_WIDTH", 1)
            assert packed_weights.for_few_rows(net) is not net
            assert_same(sample(net), expected)
        for parameter in net.parameters():
            parameter.detach().mul_(1.1)
