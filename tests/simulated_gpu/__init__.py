"""A simulated CUDA card, made of CPU memory. On it, nanorl takes the branches that it takes on a GPU.

    @pytest.mark.simulated_gpu
    def test_sampling(model):
        with simulated_card("H100") as card:
            nanorl.load(model).generate(["2+2="])
        assert card.counts["replays"] > 0

It makes CUDA's rules into errors, replays graphs on the same memory, and counts launches, waits and bytes.

It is no GPU. It says nothing about a card's speed or rounding, streams, the allocator's gaps, NCCL or FSDP.
Only `make gpu-check` on a real card shows those.

    card.py      what is on the card, and the counts
    rules.py     CUDA's rules for each of PyTorch's operations
    graphs.py    CUDA graphs
    kernels.py   Triton's kernels
    products.py  matrix products and attention in 16 bits
    runtime.py   the answers of `torch.cuda`, and switching all this on
"""

from contextlib import contextmanager

from tests.simulated_gpu.card import Card


@contextmanager
def simulated_card(name="H100", *, memory=None, interpret=False):
    """In this block, and in the threads that it starts, torch finds one card. It also works as a decorator.

    `name` is "H100" or "T4", and `memory` replaces that card's bytes. With `interpret`, the real kernels run, in
    Triton's interpreter. That is slow, and it cannot multiply bf16.
    """
    from tests.simulated_gpu import runtime  # it is slow to import, and needs Triton

    card = Card(name, memory)
    with runtime.installed(card, interpret):
        yield card
