"""LoRA (Hu et al. 2021): freeze each matrix W of the blocks, and learn a change to it of low rank.

    W' = W + (alpha / rank) B A        W: [outputs, inputs]    B: [outputs, rank]    A: [rank, inputs]

Only A and B have gradients and optimizer state, and they are about a hundredth of the model. B starts at zero, so
training starts from exactly the base model. Switch the adapters off, and you have that model again as the reference.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorl.model import Transformer, precise
from nanorl.support.console import UserError


@dataclass(frozen=True)
class LoRA:
    rank: int
    alpha: float = 32.0
    seed: int = 0  # decides where A starts

    def __post_init__(self) -> None:
        if not (isinstance(self.rank, int) and self.rank > 0 and self.alpha > 0):
            raise UserError(f"LoRA needs a whole rank and an alpha above 0, not {self.rank!r} and {self.alpha!r}.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class LoRALinear(nn.Module):
    """model.py stacks q, k and v into one matrix, and gate and up into another. Each such part has its own A and B."""

    def __init__(self, linear: nn.Linear, parts: list[int], lora: LoRA, generator: torch.Generator) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.parts = parts  # how many outputs each has
        self.scale = lora.scale
        self.enabled = True
        master_dtype = torch.promote_types(linear.weight.dtype, torch.float32)
        a = torch.empty(len(parts) * lora.rank, linear.in_features, dtype=master_dtype, device="cpu")
        bound = linear.in_features**-0.5  # as for a new nn.Linear
        self.lora_a = nn.Parameter(a.uniform_(-bound, bound, generator=generator))
        self.lora_b = nn.Parameter(a.new_zeros(linear.out_features, lora.rank))

    def forward(self, x: Tensor) -> Tensor:  # [tokens, inputs]
        frozen = F.linear(x, self.weight, self.bias)
        if not self.enabled:
            return frozen
        narrow = F.linear(x, self.lora_a.to(x.dtype))  # [tokens, parts * rank]
        b = self._each_part_to_its_outputs(self.lora_b.to(x.dtype))
        return frozen.addmm_(narrow, b.T, alpha=self.scale)  # frozen + scale * narrow @ b.T, in place

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """W', as a new tensor. Adding into a bf16 W and taking it out again would round, and W would drift."""
        return torch.addmm(precise(weight), self._each_part_to_its_outputs(b), a, alpha=self.scale)

    def _each_part_to_its_outputs(self, b: Tensor) -> Tensor:  # [outputs, parts * rank]
        return torch.block_diag(*b.split(self.parts))


def add_adapters(model: Transformer, lora: LoRA) -> None:
    """Freeze the model, and give every linear layer of its blocks an adapter. The adapters are made on the CPU."""
    generator = torch.Generator().manual_seed(lora.seed)
    model.requires_grad_(False)
    if model.head and model.arch.scalar_head:  # it is new, so all of it must be learned
        model.head.weight = nn.Parameter(precise(model.head.weight))
    for parent in list(model.blocks.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                parts = getattr(parent, "stacked", {}).get(name, [layer.out_features])
                setattr(parent, name, LoRALinear(layer, parts, lora, generator))


@contextmanager
def adapters_off(model: Transformer) -> Iterator[None]:
    """In here, the model is the base model."""
    layers = [layer for layer in model.modules() if isinstance(layer, LoRALinear)]
    try:
        for layer in layers:
            layer.enabled = False
        yield
    finally:
        for layer in layers:
            layer.enabled = True
