"""The sampler's branches for a GPU, on a simulated card: CUDA graphs, and the limits on waits and on copies."""

import functools
import weakref
from unittest import mock

import pytest
import torch

from nanorl import Sampling, play
from nanorl.engine import attention, graphs, paged_cache, self_check
from nanorl.pretrained import Pretrained
from tests.simulated_gpu import counts
from tests.simulated_gpu.graphs import Graph
from tests.test_engine import Chatty, assert_same, sample

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def on_both(model, card):
    """The same model on the card, and on the CPU, where it takes the plain loop."""
    return Pretrained(model).load(device=torch.device("cuda")), Pretrained(model).load()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_rows": 20},
        {"top_k": 9, "top_p": 0.8},
        {"temperature": 0},
        {"env": Chatty},
        {"env": functools.partial(Chatty, slow=True), "max_rows": 20},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_every_way_of_drawing_is_recorded_and_gives_the_cpus_episodes(settings, on_both, card):
    assert_same(*(sample(net, **settings) for net in on_both))
    assert card.counts["replays"] > 0 and not self_check.failed


def test_a_graph_is_recorded_once_for_a_model_even_across_updates_and_goes_with_it(model, card):
    net = Pretrained(model).load(device=torch.device("cuda"))
    sample(net)
    assert card.counts["captures"] == 2  # for 32 rows and for 16
    net.norm.weight.detach().mul_(1.1)
    sample(net)
    assert card.counts["captures"] == 2
    sample(net, temperature=0.5, samples=1)
    assert card.counts["captures"] == 3
    sample(net.half(), samples=1)  # the weights have moved
    assert card.counts["captures"] == 4
    recordings = weakref.ref(graphs.recordings_of(net))
    del net
    assert recordings() is None and card.used == 0


def test_no_other_thread_can_replay_while_a_graph_is_recorded_or_replayed(on_both, monkeypatch):
    locked, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: locked.append(graphs._lock.locked()) or replay(graph))
    sample(on_both[0], samples=1, max_new_tokens=3)
    assert locked == [True] * 4  # the first checks the recording


def test_a_graph_that_cannot_be_recorded_is_dropped_with_one_warning(on_both, capsys):
    on_both[0].norm.register_forward_hook(lambda layer, inputs, y: y * bool(y.any()))
    assert_same(*map(sample, on_both))
    assert capsys.readouterr().err.count("CUDA graphs are not usable here (RuntimeError: CUDA error") == 1


def test_a_pass_that_reads_observations_copies_a_bounded_number_of_keys(on_both, monkeypatch):
    def episodes(net):
        groups = [[Chatty([prompt] * 200) for _ in range(9)] for prompt in (1, 2)]
        return play(net, groups, [0, 1], Sampling(max_new_tokens=20))

    expected = episodes(on_both[1])
    monkeypatch.setattr(paged_cache, "PREFILL_TOKENS", 100)
    with mock.patch.object(attention, "plan", wraps=attention.plan) as plan:
        assert_same(episodes(on_both[0]), expected)
    assert 400 < max(sum(span.stop for span in call.args[0]) for call in plan.call_args_list) <= 800


def test_the_counts_of_launches_and_waits_do_not_grow(card, tmp_path):
    """The limits are a little above what `python -m tests.simulated_gpu.counts` finds, for two layers."""
    decode, forward, backward = counts.table(card, tmp_path, layers=2).values()
    assert 0 < decode[0] <= 40 and decode[1] <= 15 and decode[2] <= 0.5  # results are read once for many tokens
    assert 0 < forward[1] <= 130 and forward[2] <= 13
    assert forward[1] < backward[1] <= 285 and backward[2] <= 14
