"""The simulated card catches what a real one would. Each test plants a mistake that a CPU does not notice."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from nanorl.engine import decode_attention, decoder, graphs, paged_cache
from nanorl.pretrained import Pretrained
from nanorl.sampler import generate
from tests import gpu_check
from tests.simulated_gpu.graphs import Graph

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def failure(card, tmp_path):
    """What one of the checks of `make gpu-check` says as it fails."""
    checks = gpu_check.Checks(tmp_path)

    def failure(name, *arguments):
        row, details = gpu_check.outcome(name, lambda: getattr(checks, name)(*arguments))
        assert "FAILED" in row
        return details

    return failure


def before_each_step(monkeypatch, change):
    """`change` gets the decoder and the step's inputs by name, and returns those to replace."""
    step, names = decoder.Decoder._step, ("addresses", "tokens", "positions", "page_table", "uniform")

    def changed(self, *values):
        inputs = dict(zip(names, values, strict=True))
        return step(self, *(inputs | change(self, **inputs)).values())

    monkeypatch.setattr(decoder.Decoder, "_step", changed)


def test_a_tensor_left_on_the_host(failure, monkeypatch):
    table = paged_cache.PagedCache.page_table
    monkeypatch.setattr(paged_cache.PagedCache, "page_table", lambda *given: table(*given).cpu())
    said = failure("parity", "llama", torch.float32)
    assert "on the simulated H100: expected all tensors to be on the same device" in said


def test_a_wait_during_a_capture(failure, monkeypatch):
    def trimmed(_, page_table, positions, **others):
        return {"page_table": page_table[:, : int(positions.max()) // decode_attention.PAGE + 1]}

    before_each_step(monkeypatch, trimmed)
    assert "not permitted when stream is capturing: _local_scalar_dense waits" in failure("graphs")


def test_a_graph_that_holds_the_address_of_an_earlier_cache(failure, monkeypatch):
    before_each_step(monkeypatch, lambda decoder, **_: {"addresses": decoder.addresses})
    assert "an illegal memory access" in failure("graphs")


def test_a_graph_that_outlives_the_weights_that_it_reads(card, model, monkeypatch):
    net = Pretrained(model).load(device=torch.device("cuda"))
    recordings = graphs.recordings_of(net)
    monkeypatch.setattr(graphs, "recordings_of", lambda *_: recordings)
    generate(net, [[1, 2]], [0], max_new_tokens=2, stop_ids=())
    net.norm.weight = torch.nn.Parameter(2 * net.norm.weight.detach())
    with pytest.raises(RuntimeError, match="a graph holds the address of freed memory"):
        generate(net, [[1, 2]], [0], max_new_tokens=2, stop_ids=())


def test_outputs_that_the_next_replay_overwrites(failure, monkeypatch):
    record = graphs.record

    def without_copying_the_outputs(*given):
        replay = record(*given)

        def careless(*inputs):
            with mock.patch.object(torch.Tensor, "clone", lambda x: x):
                return replay(*inputs)

        return careless

    monkeypatch.setattr(graphs, "record", without_copying_the_outputs)
    assert "assert gap < TOLERANCE" in failure("parity", "llama", torch.float32)


def test_two_threads_without_the_lock_get_wrong_texts(card, model, monkeypatch):
    """Before each replay, a thread waits until the other has filled the graph's inputs too."""
    net, both, replay = Pretrained(model).load(device=torch.device("cuda")), threading.Barrier(2), Graph.replay

    def text(seed):
        return generate(net, [[seed + 1] * 5], [seed], max_new_tokens=8, stop_ids=())[0].completion

    def in_step(graph):
        both.wait(60)
        replay(graph)
        both.wait(60)

    expected = [text(0), text(1)]
    monkeypatch.setattr(graphs, "_lock", nullcontext())
    monkeypatch.setattr(Graph, "replay", in_step)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(text, range(2))) != expected


def test_two_threads_that_sample_from_one_model_get_the_right_texts(card, tmp_path):
    assert gpu_check.Checks(tmp_path).threads() == "64 of 64 rows have the same tokens"
    assert card.counts["captures"] == 1
