"""How much memory one rank needs, part by part, and which flag shrinks each part."""

from dataclasses import dataclass

import torch

from nanorl.engine.chunked_logits import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from nanorl.engine.packed_weights import packs
from nanorl.model import Architecture, Transformer
from nanorl.run import hardware
from nanorl.run.algorithms import load_algorithm
from nanorl.run.config import Config

GB = 10**9
_RUNTIME = {"cpu": 0.45 * GB, "mps": 0.45 * GB, "cuda": 1.0 * GB}  # Python and torch, or the CUDA context


def parameter_count(arch: Architecture) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in Transformer(arch).parameters())


def _layer_activations(arch: Architecture, itemsize: int) -> int:
    """Bytes that one block keeps for the backward pass, for one token."""
    norms = 2 * arch.width * (4 + 4 + itemsize)
    attention = 5 * arch.heads * arch.head_dim * itemsize
    return norms + attention + (2 if arch.neox else 4) * arch.mlp_width * itemsize


def _sampler_row(arch: Architecture, prompt: int, new: int, itemsize: int) -> int:
    """Bytes for one row in flight: its slot of the cache, and a few copies of its logits."""
    return 2 * arch.layers * arch.kv_heads * arch.head_dim * (prompt + new) * itemsize + 5 * 4 * arch.vocab


def rows_that_fit(arch: Architecture, prompt: int, new: int, itemsize: int, device: torch.device) -> int:
    """The sampler may take a fifth of the memory, even if every row has a prompt of its own to prefill."""
    row = _sampler_row(arch, prompt, new, itemsize) + prompt * _layer_activations(arch, itemsize)
    useful = max(64, GB // row) if device.type == "cpu" else 1024  # beyond 64 rows a CPU's products are hardly faster
    return max(1, min(1024, useful, (hardware.capacity(device) or 8 * GB) // 5 // row))


@dataclass(frozen=True)
class Estimate:
    held: dict[str, float]  # bytes that stay for the whole run
    phases: dict[str, float]  # bytes on top of that; the phases take turns
    remedies: list[str]  # the one that helps most is first

    @property
    def total(self) -> float:
        return sum(self.held.values()) + max(self.phases.values())

    def describe(self, capacity: int | None) -> str:
        parts = [f"  {size / GB:7.2f} GB  {name}" for name, size in (self.held | self.phases).items() if size]
        of = f" of {capacity / GB:.1f} GB" if capacity else ""
        lines = [f"memory for each rank: about {self.total / GB:.2f} GB{of}", *parts]
        if capacity and self.total > capacity:
            lines.append(f"That will not fit. {self.advice}")
        return "\n".join(lines)

    @property
    def advice(self) -> str:
        return f"What saves most, first: {'; '.join(self.remedies)}."


def estimate(
    config: Config,
    arch: Architecture,
    *,
    device: str,
    itemsize: int,
    ranks: int,
    prompt: int,
    sampler_rows: int,
    reward_models: int = 0,
    eval_problems: int | None = None,
) -> Estimate:
    """For the worst case: every prompt as long as `prompt`, and every completion at the length limit."""
    count, gpu = parameter_count(arch), device == "cuda"
    algorithm = load_algorithm(config.algo)
    learners = 2 if algorithm.critic else 1
    sharded = ranks > 1 or config.offload_optimizer
    optimizer_here = not (gpu and config.offload_optimizer)
    reference_here = bool(config.kl_coef or algorithm.reference) and not (gpu and config.offload_reference)
    copies = 1 if sharded else learners * (itemsize < 4)
    held = {
        "Python and torch": _RUNTIME[device],
        "float32 weights and AdamW's two moments": optimizer_here * learners * 12 * count / ranks,
        "weights in the compute dtype": copies * itemsize * count,
        "reference model": reference_here * itemsize * count / ranks,
        "reward models": reward_models,
    }

    length = prompt + config.max_new_tokens
    group = algorithm.with_defaults(config).group_size
    prompts = -(-config.prompts_per_step // ranks)
    rows = -(-config.prompts_per_step * group // (ranks * config.mini_batches))
    rows = max(1, min(rows, config.micro_batch_tokens // length))
    tokens = rows * config.max_new_tokens + -(-rows // group) * prompt
    attention = 4 * arch.heads * arch.head_dim * itemsize  # it alone sees a shared prompt once for each row
    layer = tokens * _layer_activations(arch, itemsize) + (rows * length - tokens) * attention
    activations = layer + arch.layers * (4 * arch.width * tokens if config.activation_checkpointing else layer)
    output = arch.vocab * arch.width
    per_logit, chunk = (3 * itemsize, GPU_CHUNK_LOGITS) if gpu else (16, CHUNK_LOGITS)  # the kernels need no copies
    logits = per_logit * min(chunk, tokens * arch.vocab) + (4 + itemsize) * output
    gathered = sharded * (itemsize + 4) * (output * (1 if arch.tied else 2) + 2 * count / arch.layers)

    held_out = -(-(eval_problems or config.eval_problems) // ranks)
    flying = min(sampler_rows, max(prompts * group, held_out * config.eval_samples))
    prefill = min(flying, max(prompts, held_out)) * prompt * _layer_activations(arch, itemsize)
    sampling = flying * _sampler_row(arch, prompt, config.max_new_tokens, itemsize) + prefill
    packed = (device == "cpu" and packs(arch.width, itemsize * count)) * itemsize * count
    phases = {
        "while sampling: KV cache and logits": (sampling + packed) * (algorithm.source != "pairs"),
        "while updating: gradients and activations": optimizer_here * 4 * count / ranks
        + activations
        + logits
        + gathered,
    }

    state = learners * 16 * count / ranks
    savings = {
        f"lower --sampler-rows from {flying}": (flying > 1) * (sampling - min(phases.values())),
        f"lower --micro-batch-tokens from {config.micro_batch_tokens}": (rows > 1) * activations / 2,
        "--activation-checkpointing": (not config.activation_checkpointing) * activations * 0.9,
        "--offload-optimizer": (gpu and optimizer_here) * state,
        "--offload-reference": gpu * held["reference model"],
        "more GPUs (torchrun --nproc-per-node)": (gpu and optimizer_here) * state / 2,
        "a smaller --model": 1.0,
    }
    return Estimate(held, phases, sorted((name for name in savings if savings[name] > 0), key=lambda n: -savings[n]))
