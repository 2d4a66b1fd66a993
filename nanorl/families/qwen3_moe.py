"""Qwen3 with a mixture of experts (MoE, Shazeer et al. 2017). A layer has many small MLPs, and a token uses a few.

p = softmax(router x)
y = sum of p[e] expert_e(x), over the experts e with the largest p

So a model may have 30 billion weights, and compute with 3 billion for each token. Rounding can change which expert
comes last, so in 16 bits the sampler and the trainer disagree more than in a dense model. The `gap/` metrics show it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorl.families.family import Config
from nanorl.families.llama import Qwen3
from nanorl.model import Block, precise


class Matrices(nn.Module):
    """One matrix for each expert, in one parameter. So it has a gradient on every rank, whichever experts were used."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, outputs, inputs) * inputs**-0.5)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        """The rows of x [choices, inputs] are in the order of their experts. Those of expert e end at `ends[e]`."""
        counts = ends.diff(prepend=ends.new_zeros(1))
        shares = x.split(counts.tolist())  # with `tensor_split`, each share's gradient would be as large as x
        return torch.cat([F.linear(share, matrix) for share, matrix in zip(shares, self.weight, strict=True)])


class Experts(nn.Module):
    def __init__(self, arch: "Qwen3MoE") -> None:
        super().__init__()
        self.used, self.renormalise = arch.experts_per_token, arch.renormalise
        self.router = nn.Parameter(torch.randn(arch.experts, arch.width) * arch.width**-0.5)
        self.up = Matrices(arch.experts, arch.width, 2 * arch.expert_width)
        self.down = Matrices(arch.experts, arch.expert_width, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        p = F.linear(precise(x), precise(self.router)).softmax(-1)  # in bf16, many experts would tie
        p, chosen = p.topk(self.used)  # [tokens, used] each
        if self.renormalise:
            p = p / p.sum(-1, keepdim=True)
        expert, order = chosen.flatten().sort(stable=True)  # each expert then runs once, on all of its tokens
        ends = torch.searchsorted(expert, torch.arange(len(self.router), device=x.device), right=True)
        gate, up = self.up(x.index_select(0, order // self.used), ends).chunk(2, dim=-1)
        y = self.down(F.silu(gate) * up, ends)
        y = y.index_select(0, order.argsort()).unflatten(0, chosen.shape)  # [tokens, used, width]
        return (p[..., None].to(y.dtype) * y).sum(1)


@dataclass(frozen=True, kw_only=True)
class Qwen3MoE(Qwen3):
    their_class = "Qwen3MoeForCausalLM"
    defaults = {"num_key_value_heads": 4, "max_position_embeddings": 32_768}
    names = {**Qwen3.names, "mlp.router": "mlp.gate.weight"}

    experts: int
    experts_per_token: int
    expert_width: int
    renormalise: bool  # the chosen experts' p add up to 1
    sparse: tuple[bool, ...]  # for each layer, whether it has experts or a plain MLP

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        experts = config["num_experts"] if "num_experts" in config else config.get("num_local_experts", 128)
        every, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
        layers = range(config["num_hidden_layers"])
        return super().read(config | {"max_window_layers": 0}) | {
            "experts": experts,
            "experts_per_token": config.get("num_experts_per_tok", 8),
            "expert_width": config.get("moe_intermediate_size", 768),
            "renormalise": config.get("norm_topk_prob", False),
            "sparse": tuple(experts > 0 and (layer + 1) % every == 0 and layer not in dense for layer in layers),
        }

    def block(self, plain: Any, layer: int) -> Block:
        block: Any = super().block(plain, layer)
        if self.sparse[layer]:
            block.mlp = Experts(self)
        return block

    # They store each expert's matrices on their own. Some trainers save them stacked, as they are in memory.

    def _is_of_experts(self, name: str) -> bool:
        return (".mlp.up." in name or ".mlp.down." in name) and self.sparse[int(name.split(".")[1])]

    def their_names(self, name: str) -> list[str]:
        names = super().their_names(name)
        if not self._is_of_experts(name):
            return names
        return [each.replace(".mlp.", f".mlp.experts.{expert}.") for expert in range(self.experts) for each in names]

    def parts_of_stacks(self) -> Iterator[tuple[str, str, Any]]:
        gate, up = slice(self.expert_width), slice(self.expert_width, None)
        for layer, expert in itertools.product(range(self.layers), range(self.experts)):
            experts = f"{self.their_blocks}.{layer}.mlp.experts"
            yield f"{experts}.{expert}.gate_proj.weight", f"{experts}.gate_up_proj", (expert, gate)
            yield f"{experts}.{expert}.up_proj.weight", f"{experts}.gate_up_proj", (expert, up)
            yield f"{experts}.{expert}.down_proj.weight", f"{experts}.down_proj", expert

    def join(self, name: str, theirs: list[Tensor]) -> Tensor:
        joined = super().join(name, theirs)
        return joined.unflatten(0, (self.experts, -1)) if self._is_of_experts(name) else joined

    def split(self, name: str, ours: Tensor) -> list[Tensor]:
        if not self._is_of_experts(name):
            return super().split(name, ours)
        return list(ours.flatten(0, 1).chunk(len(self.their_names(name))))
