"""The optimizer step: clip the gradient, and let AdamW update float32 master weights.

bf16 has 8 bits of precision, so a weight of 0.02 cannot take a step of 1e-6. Steps therefore go to the float32
master weights, and the forward and backward passes use a rounded copy. In float32 the two are the same model.
With LoRA they are too: only the adapters are float32, and they round themselves as they are used.
"""

import math

import torch
from torch import Tensor, nn

from nanorl.engine import parallel
from nanorl.engine.loss_scale import LossScale
from nanorl.engine.optimizers import Optimizers
from nanorl.engine.placement import Weights, build, keeps_merged_copy, recompute_activations, whole_weight
from nanorl.lora import LoRA, add_adapters
from nanorl.model import Architecture, Transformer
from nanorl.support.console import UserError


class Learner:
    """A model with its optimizer. Compute a loss with `.model`, call `.backward(loss)`, and then `.step(loss)`."""

    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        *,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
        sharded: bool = False,  # each rank holds one piece of the weights (FSDP)
        offload: bool = False,  # the master weights and the optimizer stay in CPU memory
        recompute: bool = False,  # activation checkpointing
        model: Transformer | None = None,  # one that has these weights already, to train in place of a copy
        lora: LoRA | None = None,  # freeze the weights, and train adapters
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.max_grad_norm = max_grad_norm
        self.peak_lr = lr
        self.lr = lr  # a schedule sets this before each step
        self.steps = 0
        self.sharded = sharded or offload
        self.lora = lora
        self.loss_scale = LossScale() if dtype == torch.float16 else None
        self._gradient_scale = 1.0  # what the gradient so far has been multiplied by
        self._copy = None if lora else model
        self._copy_is_stale = False

        master_dtype = torch.promote_types(dtype, torch.float32)
        stored_dtype = dtype if lora else master_dtype  # a frozen weight takes no steps, so it needs no master
        if model is not None and dtype == stored_dtype:
            if lora:
                add_adapters(model, lora)
            self.master = model.to(device)
        else:
            self.master = build(
                arch, weights, device, stored_dtype, sharded=sharded, offload=offload, compute_dtype=dtype, lora=lora
            )
        if self.sharded or lora:  # FSDP makes the rounded copy itself, one block at a time
            self.model = self.master
        else:
            self.model = self.unsharded()
            for parameter in self.model.parameters():
                parameter.grad_dtype = master_dtype  # the gradients of micro-batches add up in float32
        if recompute:
            recompute_activations(self.model)

        parameters = list(self.trained().values())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},  # norms and biases
        ]
        adamw = torch.optim.AdamW(groups, lr=lr, betas=betas, eps=eps, fused=True)
        self.optimizers = Optimizers(adamw, self.trained())

    def use_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Let another optimizer step those of the `trained` weights that it was given. AdamW keeps the others."""
        self.optimizers.add(optimizer, self.peak_lr)

    optimizer = property(lambda self: [self.optimizers.adamw, *self.optimizers.own][-1], use_optimizer)

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`. In float16 the loss is scaled up first, or small gradients would round to zero."""
        if self.loss_scale:
            self._gradient_scale = self.loss_scale.value
        (self._gradient_scale * loss).backward()

    def step(self, loss: Tensor) -> float:
        """Clip and apply the gradient, unless it or the loss is not finite. Returns its norm before clipping.

        The caller has already run the backward pass. `loss` is only used to notice that it is not finite.
        """
        for master, used in zip(self.master.parameters(), self.model.parameters(), strict=True):
            master.grad = used.grad
        gradients = [parallel.piece(p.grad) for p in self.master.parameters() if p.grad is not None]
        if not gradients:
            raise UserError(
                "there is no gradient. Compute the loss from learner.model, and call loss.backward() first."
            )
        if self.loss_scale:
            torch._foreach_div_(gradients, self._gradient_scale)
        norm = self._norm(gradients) if loss.isfinite() else math.nan
        if self.loss_scale and loss.isfinite():
            self.loss_scale = self.loss_scale.after_step(overflowed=not math.isfinite(norm))
        if math.isfinite(norm):
            if self.max_grad_norm and norm > self.max_grad_norm:
                torch._foreach_mul_(gradients, self.max_grad_norm / norm)
            self.optimizers.step(self.lr)
            self.changed(self.steps + 1)
        self.master.zero_grad()
        self.model.zero_grad()
        self._gradient_scale = 1.0
        return norm

    # The rest is for several ranks, bf16 and checkpoints. You can skip it on a first reading.

    def _norm(self, gradients: list[Tensor]) -> float:
        """Every rank gets the same total, so either all of them step or none does."""
        squares = torch.stack(torch._foreach_norm(gradients)).square().sum().to(self.device)
        return math.sqrt(parallel.total(squares) if self.sharded else squares)

    def unsharded(self) -> Transformer:
        """The current weights, whole and in the compute dtype, for sampling. All ranks must ask at the same point."""
        if self.lora:  # merged, so it samples as fast as the base model
            weight_bytes = sum(p.numel() for p in self.master.parameters()) * self.dtype.itemsize
            if not keeps_merged_copy(self.device.type, weight_bytes):
                return build(self.master.arch, self._rounded_weight, self.device, self.dtype)
        elif not self.sharded and self.master.norm.weight.dtype == self.dtype:
            return self.master
        if self._copy is None:
            self._copy = build(self.master.arch, self._rounded_weight, self.device, self.dtype)
        elif self._copy_is_stale or self.lora:
            for name, parameter in self._copy.named_parameters():
                parameter.detach().copy_(self._rounded_weight(name))
        self._copy_is_stale = False
        return self._copy

    def _rounded_weight(self, name: str) -> Tensor:
        return whole_weight(self.master, name, self.dtype, self.device)

    def changed(self, steps: int) -> None:
        """Note that the master weights are now those after `steps` optimizer steps."""
        self.steps = steps
        self.optimizers.set_adamw_steps(steps)
        self._copy_is_stale = True
        if self.model is not self.master:  # the next training pass uses the copy
            self.unsharded()

    def trained(self) -> dict[str, nn.Parameter]:
        """The master weights that take steps."""
        return {name: parameter for name, parameter in self.master.named_parameters() if parameter.requires_grad}

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds besides `steps`. After writing to these, call `changed`."""
        return {**self.trained(), **self.optimizers.moments()}
