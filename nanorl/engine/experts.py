"""The experts' matrix products as one *grouped* product, where families/qwen3_moe.py has a loop over the experts.

The loop must read how many tokens each expert has, so it waits for the GPU, and a CUDA graph cannot record it.
The grouped product reads those counts on the GPU.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorl.engine.self_check import falling_back, waves, with_gradients
from nanorl.families.qwen3_moe import Matrices


class GroupedMatrices(Matrices):
    def is_grouped(self) -> bool:
        is_aligned = all(size % 8 == 0 for size in self.weight.shape[1:])  # to 16 bytes
        return is_aligned and grouping_works(self.weight.device, self.weight.dtype)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return _grouped(x, self.weight, ends) if self.is_grouped() else super().forward(x, ends)


def never_wait(model: nn.Module) -> bool:
    layers = [layer for layer in model.modules() if isinstance(layer, Matrices)]
    return all(isinstance(layer, GroupedMatrices) and layer.is_grouped() for layer in layers)


def _grouped(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, weight.mT, offs=ends.int())


@functools.cache
def grouping_works(device: torch.device, dtype: torch.dtype) -> bool:
    """PyTorch has the kernel for bf16 on the H100 and the B200. Elsewhere it runs a loop too."""
    if device.type != "cuda" or dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return False
    with falling_back("grouped matrix products"), with_gradients():
        x, weight = (waves(*shape, device=device, dtype=dtype).requires_grad_() for shape in ((5, 16), (3, 8, 16)))
        looped = torch.cat([x[:2] @ weight[0].T, x[2:] @ weight[2].T])  # one expert has no token
        grouped = _grouped(x, weight, torch.tensor([2, 2, 5], device=device))
        results = [[y, *torch.autograd.grad(y, (x, weight), looped.detach().cos())] for y in (grouped, looped)]
        torch.testing.assert_close(*results, atol=0.05, rtol=0.05)
        return True
    return False
