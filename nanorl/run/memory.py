"""How much memory one rank needs, part by part, and which flag shrinks each part."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from nanorl.engine import costs, parallel, recurrent
from nanorl.engine.batching import LEAST_TOKENS
from nanorl.engine.chunked_logits import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from nanorl.engine.packed_weights import packs
from nanorl.engine.paged_cache import LOGIT_BYTES, PREFILL_TOKENS
from nanorl.engine.placement import keeps_merged_copy
from nanorl.engine.self_check import SMALL_WIDTH
from nanorl.lora import LoRA, add_adapters
from nanorl.model import Architecture, Transformer
from nanorl.pretrained.folder import SHARD_BYTES
from nanorl.run import hardware
from nanorl.run.algorithms import load_algorithm
from nanorl.run.config import Config, asked_for, overlaid

GB = 10**9
_RUNTIME = {"cpu": 0.45 * GB, "mps": 0.45 * GB, "cuda": 1.0 * GB}  # Python and torch, or the CUDA context
_HOST_RUNTIME = 2.0 * GB  # of a process that has loaded CUDA's libraries
_KERNELS = 0.2 * GB  # that oneDNN keeps for a wide model on a CPU
_UNUSED_SHARE = 0.5  # tensors of ever new sizes leave gaps in a CPU process's heap
# Bytes for each [rows, time] cell: the batch, its mini-batches, the last step's, and the copy that the metrics read.
_CELL_BYTES, _CELL_BYTES_PER_EPOCH = 220, 16
_MICRO_BATCH_SIZES = (32768, 16384, 8192, 4096, 2048, 1024, 512)
_UPDATING = "while updating: gradients and activations"


@functools.cache
def parameter_count(arch: Architecture, lora_rank: int = 0) -> int:
    """Of the parameters that train."""
    with torch.device("meta"):
        model = Transformer(arch)
    if lora_rank:
        add_adapters(model, LoRA(lora_rank))
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


def _layer_activations(arch: Architecture, itemsize: int) -> int:
    """Bytes that the largest block keeps for the backward pass, for one token."""
    return max(costs.activations(arch, itemsize))


def _cache_row(arch: Architecture, length: int, itemsize: int, gpu: bool) -> int:
    """Bytes of keys and values for one row. Without the GPU's kernel, they are float32."""
    return costs.token_numbers(arch) * length * (itemsize if gpu else 4)


def _states(arch: Architecture) -> int:
    """Bytes for each row in flight, if the model has recurrences."""
    return recurrent.COPIES * costs.state_bytes(arch)


def rows_that_fit(arch: Architecture, prompt: int, new: int, itemsize: int, device: torch.device) -> int:
    """How many rows the sampler may have in flight."""
    capacity, logits = hardware.capacity(device) or 8 * GB, LOGIT_BYTES * arch.vocab
    if device.type == "cuda":  # the cache takes what is free, and holds rows back itself when that runs out
        return max(1, min(1024, capacity // 20 // logits, capacity // 4 // max(1, _states(arch))))
    # A fifth of the memory, even if every row has a prompt of its own to prefill.
    row = logits + _cache_row(arch, prompt + new, itemsize, gpu=False) + prompt * _layer_activations(arch, itemsize)
    row += _states(arch)
    useful = max(128, GB // row) if device.type == "cpu" else 1024  # with more rows than that, a CPU is hardly faster
    return max(1, min(1024, useful, capacity // 5 // row))


@dataclass(frozen=True)
class Estimate:
    held: dict[str, float]  # bytes that stay for the whole run
    phases: dict[str, float]  # bytes on top of that; the phases take turns
    remedies: list[str]  # in the order in which to try them
    host: dict[str, float] = field(default_factory=dict)  # what a rank on a GPU needs of the machine's own memory

    @property
    def total(self) -> float:
        return sum(self.held.values()) + max(self.phases.values())

    @property
    def host_total(self) -> float:
        return sum(self.host.values())

    def fits(self, capacity: int | None, host_capacity: int | None = None) -> bool:
        return self.total <= (capacity or math.inf) and self.host_total <= (host_capacity or math.inf)

    def describe(self, capacity: int | None, host_capacity: int | None = None) -> str:
        lines = _table("memory for each rank", self.total, capacity, self.held | self.phases)
        if self.host:
            lines += _table("host memory (RAM) for each rank", self.host_total, host_capacity, self.host)
        if not self.fits(capacity):
            lines.append(f"That will not fit. {self.advice}")
        elif not self.fits(capacity, host_capacity):
            lines.append("That will not fit in RAM. Use --lora-rank 8 without offloading, or a smaller --model.")
        return "\n".join(lines)

    @property
    def advice(self) -> str:
        return f"Try these, in this order: {'; '.join(self.remedies)}."


def _table(title: str, total: float, capacity: int | None, parts: dict[str, float]) -> list[str]:
    of = f" of {capacity / GB:.1f} GB" if capacity else ""
    rows = [f"  {size / GB:7.2f} GB  {name}" for name, size in parts.items() if size]
    return [f"{title}: about {total / GB:.2f} GB{of}", *rows]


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
    shortest_prompt: int | None = None,
    teacher: int = 0,  # its bytes
    answer: int = 0,  # the longest that the data gives, in tokens
) -> Estimate:
    """For the worst case: every completion at the length limit, after a `prompt` of the longest or shortest length."""
    algorithm, gpu, lora = load_algorithm(config.algo), device == "cuda", config.lora_rank > 0
    count = parameter_count(arch)
    trained = parameter_count(arch, config.lora_rank)
    learners = 2 if algorithm.critic else 1
    sharded = ranks > 1 or config.offload_optimizer
    group = algorithm.with_defaults(config).group_size

    optimizer = learners * 12 * trained / ranks
    gradients = 4 * trained / ranks  # the policy's are freed before the critic has any
    frozen = lora * learners * itemsize * count / ranks
    merges_anew = lora and not keeps_merged_copy(device, itemsize * count)
    rounded_copies = (not merges_anew) if lora else 1 if sharded else learners * (itemsize < 4)
    reference = bool(config.kl_coef or algorithm.reference) * (not lora) * itemsize * count / ranks
    answer = max(answer, config.max_new_tokens)
    cells = config.prompts_per_step * group * (prompt + answer)  # every rank has all the rows, padded to the longest
    optimizer_here, reference_here = not (gpu and config.offload_optimizer), not (gpu and config.offload_reference)
    held = {
        "Python and torch": _RUNTIME[device],
        "float32 weights and AdamW's two moments": optimizer_here * optimizer,
        "frozen weights": optimizer_here * frozen,
        "weights in the compute dtype": rounded_copies * itemsize * count,
        "reference model": reference_here * reference,
        "teacher": reference_here * teacher / ranks,
        "reward models": reward_models,
        "the padded batch": cells * (_CELL_BYTES + _CELL_BYTES_PER_EPOCH * config.epochs),
    }

    prompts = math.ceil(config.prompts_per_step / ranks)
    held_out = math.ceil((eval_problems or config.eval_problems) / ranks)
    flying = min(sampler_rows, max(prompts * group, held_out * config.eval_samples))
    prefilled = min(min(flying, max(prompts, held_out)) * prompt, max(prompt, PREFILL_TOKENS))
    if gpu:  # it also reads observations, and the rows that had to give their pages back
        prefilled = max(prompt, min(flying * (prompt + config.max_new_tokens), PREFILL_TOKENS))
    # A GPU's cache takes what is free. It needs no more than one whole row.
    cache = (1 if gpu else flying) * _cache_row(arch, prompt + config.max_new_tokens, itemsize, gpu)
    sampler_logits = flying * LOGIT_BYTES * arch.vocab * (algorithm.source != "pairs")
    sampling = cache + flying * _states(arch) + prefilled * _layer_activations(arch, itemsize)
    if gpu and not merges_anew:  # the graphs are freed with their copy of the model
        held["logits in the sampler's CUDA graphs"] = sampler_logits
    else:
        sampling += sampler_logits
    merged_and_packed = (merges_anew + (device == "cpu" and packs(arch, itemsize * count))) * itemsize * count

    # Short prompts can take more memory than long ones: more rows fit, and less of each row is shared.
    lengths = (prompt, shortest_prompt or prompt)
    sizes = [_micro_batch(config, arch, ranks, group, each, answer, itemsize, gpu) for each in lengths]
    activations, logits, rows = max(sizes)
    output = arch.vocab * arch.width
    per_gathered = itemsize if lora else itemsize + 4  # a gathered weight, and its gradient if it has one
    gathered = sharded * per_gathered * (output * (1 if arch.tied else 2) + 2 * count / arch.layers)
    updating = optimizer_here * gradients + activations + logits + gathered + (not lora) * (4 + itemsize) * output

    # The first rank gathers what has trained, and makes the files of model/ one at a time.
    exporting = (gpu or ranks > 1) * 4 * trained + min(4 * count, SHARD_BYTES + 4 * output)
    phases = {
        "while sampling: KV cache and logits": (sampling + merged_and_packed) * (algorithm.source != "pairs"),
        _UPDATING: updating,
        "while saving": 0 if gpu else exporting,
    }
    host = {
        "Python, torch and CUDA": _HOST_RUNTIME,
        "offloaded weights, gradients and optimizer state": (not optimizer_here) * (optimizer + gradients + frozen),
        "offloaded reference model and teacher": (not reference_here) * (reference + teacher / ranks),
        "while saving": max(exporting, optimizer_here * optimizer),  # a checkpoint passes through the host, whole
    }
    if device == "cpu":
        held["compiled kernels"] = (arch.width >= SMALL_WIDTH) * _KERNELS
        # FSDP gathers each block into a buffer and copies it out, and both leave gaps between the activations.
        gathering = sharded * 3 * itemsize * count
        held["freed memory that the allocator keeps"] = _UNUSED_SHARE * max(phases.values()) + gathering

    state = optimizer + learners * gradients + frozen
    savings = {
        f"lower --sampler-rows from {flying}": (flying > 1) * max(sampling - updating, gpu * sampler_logits / 2),
        f"lower --micro-batch-tokens from {config.micro_batch_tokens}": (
            config.micro_batch_tokens >= 2 * (prompt + answer) and rows > 1
        )
        * activations
        / 2,
        "--activation-checkpointing": (not config.activation_checkpointing) * activations * 0.9,
        "--offload-optimizer": (gpu and optimizer_here) * state,
        "--offload-reference": gpu * (held["reference model"] + held["teacher"]),
        "more GPUs (torchrun --nproc-per-node)": (gpu and optimizer_here) * state / 2,
        "lower --prompts-per-step, in a new run": held["the padded batch"] / 2 * (held["the padded batch"] > GB),
        "a smaller --model": 1.0,
    }
    remedies = sorted((name for name in savings if savings[name] > 0), key=savings.__getitem__, reverse=True)
    if not lora:  # it saves as much as offloading does, and costs neither speed nor RAM
        remedies.insert(0, "--lora-rank 8, in a new run")
    return Estimate(held, phases, remedies, host if gpu else {})


def _micro_batch(
    config: Config, arch: Architecture, ranks: int, group: int, prompt: int, answer: int, itemsize: int, gpu: bool
) -> tuple[float, float, int]:
    """The bytes of one micro-batch's activations, those of its logits, and its rows."""
    rows = math.ceil(config.prompts_per_step * group / (ranks * config.mini_batches))
    budget = max(config.micro_batch_tokens, prompt + answer)
    # A CPU's micro-batch counts a shared prefix once. A GPU's counts it for each row, which has a copy of its keys.
    rows = min(rows, budget // (prompt + answer if gpu else min(LEAST_TOKENS, prompt + answer)))
    prompts = math.ceil(rows / group)
    tokens = min(budget, rows * answer + prompts * prompt)
    copies = (rows - prompts) * prompt if gpu else 0
    attention = 4 * arch.heads * arch.head_dim * itemsize
    states = 2 * rows * costs.state_bytes(arch) / arch.layers  # a row may start two runs of a recurrence
    layers = [tokens * each + copies * attention + states for each in costs.activations(arch, itemsize)]
    kept = arch.layers * 4 * arch.width * tokens if config.activation_checkpointing else sum(layers)
    per_logit, chunk = (3 * itemsize, GPU_CHUNK_LOGITS) if gpu else (16, CHUNK_LOGITS)  # the kernels need no copies
    return max(layers) + kept, per_logit * min(chunk, tokens * arch.vocab), rows


def with_fitting_micro_batch(
    config: Config, estimate_for: Callable[[Config], Estimate], device: torch.device, free: int | None
) -> Config:
    """Unless the user, a recipe or a saved run has chosen --micro-batch-tokens, take the largest that fits."""
    if config.resume or not free or config.micro_batch_tokens != Config.micro_batch_tokens:
        return config
    if "micro_batch_tokens" in asked_for(config):
        return config
    for tokens in _MICRO_BATCH_SIZES:
        if tokens > config.micro_batch_tokens and device.type != "cuda":  # only a GPU is faster with more
            continue
        candidate = overlaid(config, {"micro_batch_tokens": tokens})  # `replace` would count it as the user's choice
        needed = estimate_for(candidate)
        size = sum(needed.held.values()) + needed.phases[_UPDATING]
        if all(parallel.gather(functools.partial(operator.le, size, 0.8 * free))):  # the ranks must agree
            break
    return candidate  # the smallest, if none fits
