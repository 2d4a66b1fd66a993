"""Choosing a device and a dtype, and what is known about the machine."""

import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nanorl.engine import parallel
from nanorl.engine.placement import build
from nanorl.engine.self_check import SMALL_WIDTH
from nanorl.logprobs import token_logprobs, token_values
from nanorl.model import Architecture
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Episode, Rollouts
from nanorl.support.console import TrainingStopped, UserError, brief, note

_BF16_TOLERANCE = 0.15  # nats a token: SmolLM2-135M moves by about 0.03, pythia-160m by about 1
_PROBE = (
    "The ferry left the harbour at seven in the morning with 42 passengers on board. At the first island 15 of "
    "them got off, so there were 27 left. The weather was calm, and the captain expected to be home before dark."
)
# Dense bf16 FLOP/s, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "L4": 121e12,
}


def choose_device(name: str, arch: Architecture) -> torch.device:
    local_rank, local_ranks = (int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if name == "auto":
        apple = torch.backends.mps.is_available() and arch.width >= SMALL_WIDTH and local_ranks == 1
        name = "cuda" if torch.cuda.is_available() else "mps" if apple else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,2})?", name):
        raise UserError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {brief(name)}.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise UserError("--device mps: torch finds no Apple GPU here. Use --device cpu.")
    if name == "cpu" and arch.width >= SMALL_WIDTH:
        reuse_freed_memory()
    if not name.startswith("cuda"):
        return torch.device(name)
    first = int(name.partition(":")[2] or 0)
    if first + local_ranks > torch.cuda.device_count():
        raise UserError(
            f"--device {name} on {local_ranks} rank(s) needs {first + local_ranks} GPU(s), and torch finds "
            f"{torch.cuda.device_count()}. Use --device cpu, or fewer ranks."
        )
    torch.cuda.set_device(first + local_rank)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change with every token
    return torch.device("cuda", first + local_rank)


def reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and the next one pays a fault for every page. Stop that."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        trim_threshold, mmap_max, libc = -1, -4, ctypes.CDLL(None)  # from malloc.h
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)  # a T4 only emulates it
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_dtype(name: str, model: Pretrained, device: torch.device) -> torch.dtype:
    """auto is bf16 where every rank's hardware is fast at it and the model is measured to tolerate it."""
    if name != "auto":
        return getattr(torch, name)
    if model.arch.width < SMALL_WIDTH or not all(parallel.gather(lambda: fast_at_bf16(device))):
        return torch.float32
    float32_bytes = 4 * sum(shape.numel() for shape in model.shapes.values()) / parallel.size()
    if any(parallel.gather(lambda: float32_bytes > 0.8 * (capacity(device) or math.inf))):
        return torch.bfloat16  # there is no room to compare, nor to run in float32
    error = max(parallel.gather(bf16_error(model, device).item))
    if error <= _BF16_TOLERANCE:
        return torch.bfloat16
    note(f"bf16 moves this model's log-probs by {error:.2f} nats a token, so it runs in float32.")
    return torch.float32


@torch.no_grad()
def bf16_error(model: Pretrained, device: torch.device) -> torch.Tensor:
    first, *rest = model.tokenizer.encode(_PROBE)
    batch = Rollouts.of([Episode([first], completion=rest, logp=[0.0] * len(rest))], device)

    def read(dtype: torch.dtype) -> torch.Tensor:  # a reward model's margins are in nats too
        net = build(model.arch, model.weight, device, dtype, sharded=parallel.size() > 1)
        return token_values(net, batch) if model.arch.scalar_head else token_logprobs(net, batch)[0]

    exact, rounded = read(torch.float32), read(torch.bfloat16)
    return (exact - rounded)[batch.acted].abs().mean().nan_to_num(torch.inf)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for card, peak in _PEAK_FLOPS.items() if re.search(rf"\b{card}\b", name)), None)


def peak_memory(device: torch.device) -> int | None:
    """Bytes: the GPU allocator's peak, or on a CPU that of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        peak = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return 1024 * int(peak[1]) if peak else None
    try:
        import resource
    except ImportError:  # Windows
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes


@contextmanager
def out_of_memory_says(advice: str) -> Iterator[None]:
    """Only CUDA has an exception of its own for this. The other allocators say it in words."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        words = re.search("out of memory|not enough memory|can't allocate memory|ALLOC_FAILED", str(error))
        if words or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise TrainingStopped(f"out of memory. {advice}") from error
        raise


def capacity(device: torch.device) -> int | None:
    """The bytes that one rank can count on."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):  # Windows
        return None
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")  # a container may have less than its machine
    if limit.is_file() and limit.read_bytes().strip().isdigit():
        total = min(total, int(limit.read_bytes()))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
