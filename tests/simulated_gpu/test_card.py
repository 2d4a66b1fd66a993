"""The simulated card's own rules and counts, on operations small enough to count by hand."""

import pytest
import torch

from nanorl.engine import fused_layers
from tests.simulated_gpu import simulated_card
from tests.simulated_gpu.card import unwatched

pytestmark = pytest.mark.simulated_gpu
MASK = [True, False, True]


@pytest.fixture
def card():
    with simulated_card("T4", memory=2**20) as card:
        yield card


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x, mask: (x * torch.tensor(2.0)).masked_fill(mask, 0).sum(), 0),
        (lambda x, mask: x[mask.long()], 0),
        (lambda x, mask: x.__setitem__(mask, 1.0), 0),
        (lambda x, mask: torch.ones(3).to("cuda", non_blocking=True), 0),
        (lambda x, mask: torch.ones(3).cuda(), 1),
        (lambda x, mask: x.copy_(torch.ones(3)), 1),
        (lambda x, mask: x.new_tensor([1, 2]), 1),
        (lambda x, mask: x.sum().item(), 1),
        (lambda x, mask: bool(mask.any()), 1),
        (lambda x, mask: x.tolist(), 1),
        (lambda x, mask: x.cpu(), 1),
        (lambda x, mask: x[mask], 1),
        (lambda x, mask: x[[0, 2]], 1),
        (lambda x, mask: mask.nonzero(), 1),
        (lambda x, mask: x.unique_consecutive(), 1),
        (lambda x, mask: x.repeat_interleave(mask.long()), 1),
    ],
)
def test_what_waits(work, waits, mode, card):
    with mode():
        x, mask = torch.ones(3, device="cuda"), torch.tensor(MASK, device="cuda")
        card.counts.clear()
        work(x, mask)
    assert card.counts["waits"] == waits


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.numpy(),
        lambda x: fused_layers.operations(x.device, x.dtype).norm_forward(x, torch.ones(3), 1e-5),
    ],
)
def test_the_host_and_the_card_do_not_mix(work, card):
    with pytest.raises((RuntimeError, TypeError), match="on the simulated T4"):
        work(torch.ones(3, device="cuda"))


def test_a_gradient_is_where_its_tensor_is(card):
    on_host, on_card = torch.ones(3, requires_grad=True), torch.ones(3, device="cuda", requires_grad=True)
    (on_host.cuda() * on_card)[1:].cpu().sum().backward()
    assert on_host.grad.is_cpu and on_card.grad.is_cuda and on_host.grad.tolist() == [0, 1, 1]


def test_launches_and_bytes_are_counted_but_not_for_views_or_for_the_host(card):
    x = torch.ones(1024, device="cuda")
    y = (x[:512].view(2, -1) + 1).mul_(2)
    torch.ones(9999).exp()
    assert (card.counts["launches"], card.used) == (3, 4096 + 2048)
    del x, y
    assert (card.used, card.peak) == (0, 4096 + 2048)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**18 + 1, device="cuda")


def test_a_graph_computes_only_in_a_replay_and_holds_its_memory(card):
    x, graph, factor = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph(), torch.tensor(2.0)
    with torch.cuda.graph(graph):
        y = (x.add_(1) * factor).sum()
    assert y.isnan() and x.sum() == 1024
    x.fill_(3), factor.fill_(100)
    graph.replay()
    assert y == 8 * 1024 and card.counts["launches in graphs"] == 3
    del x, y
    assert card.used == 4096 + 512
    del graph
    assert card.used == 0


def test_an_address_holds_only_until_its_memory_is_freed(card):
    x = torch.arange(4.0, device="cuda")
    address = x[2:].data_ptr()
    with unwatched():
        assert card.at_address(address, x.dtype).tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        card.at_address(address + 8, torch.float32)
    del x
    with pytest.raises(RuntimeError, match="illegal memory access"):
        card.at_address(address, torch.float32)


def test_afterwards_there_is_no_card():
    with simulated_card("H100"):
        x = torch.ones(1, device="cuda")
        assert torch.cuda.get_device_name() == "simulated H100"
    assert x.is_cpu and not torch.cuda.is_available()
