"""Choosing a device and a dtype, and what is known about the machine."""

import ctypes
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

from nanorl.engine import parallel
from nanorl.engine.placement import build
from nanorl.engine.self_check import SMALL_WIDTH
from nanorl.logprobs import token_logprobs, token_values
from nanorl.model import Architecture
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Episode, Rollouts
from nanorl.support.console import TrainingStopped, UserError, brief, note, warn

Dtype = Literal["auto", "float32", "bfloat16", "float16"]

_TOLERANCE = 0.15  # nats a token: in bf16, SmolLM2-135M moves by about 0.03, pythia-160m by about 1
_PROBE = (
    "The ferry left the harbour at seven in the morning with 42 passengers on board. At the first island 15 of "
    "them got off, so there were 27 left. The weather was calm, and the captain expected to be home before dark."
)
# Dense FLOP/s in 16 bits, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "L4": 121e12,
    "T4": 65e12,
}


def choose_device(name: str, arch: Architecture) -> torch.device:
    local_rank, local_ranks = (int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if name == "auto":  # never Apple's GPU: it keeps memory for every shape that it meets, and ours keep changing
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and arch.width >= SMALL_WIDTH and _why_no_gpu():
            warn(f"{_why_no_gpu()} This runs on the CPU.")
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,2})?", name):
        raise UserError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {brief(name)}.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise UserError("--device mps: torch finds no Apple GPU here. Use --device cpu.")
    if name == "cpu" and arch.width >= SMALL_WIDTH:
        reuse_freed_memory()
        _keep_fewer_kernels()
    if not name.startswith("cuda"):
        return torch.device(name)
    first = int(name.partition(":")[2] or 0)
    if first + local_ranks > torch.cuda.device_count():
        raise UserError(
            f"--device {name} on {local_ranks} rank(s) needs {first + local_ranks} GPU(s), and torch finds "
            f"{torch.cuda.device_count()}. {_why_no_gpu() or 'Use --device cpu, or fewer ranks.'}"
        )
    torch.cuda.set_device(first + local_rank)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change with every token
    return torch.device("cuda", first + local_rank)


def _why_no_gpu() -> str | None:
    """If this machine has an NVIDIA card, and torch cannot use it."""
    if torch.cuda.is_available() or "CUDA_VISIBLE_DEVICES" in os.environ:  # that may hide the card on purpose
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    card, _, driver = answer.stdout.partition("\n")[0].rpartition(", ")
    if not card:
        return None
    cause = "is a build for the CPU only"
    if torch.version.cuda:
        cause = f"is built for CUDA {torch.version.cuda}, which may need a newer driver than {driver.strip()}"
    return (
        f"this machine has a GPU ({card}), but torch {torch.__version__} {cause}. "
        "https://pytorch.org/get-started/locally has the command that installs another build."
    )


def _keep_fewer_kernels() -> None:
    """oneDNN compiles a kernel for each size of product, and keeps 1,024. Our sizes keep changing, so few are reused.

    It and torch each have a cache, and read its capacity at the first product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def _allocator_is_ours() -> bool:
    return platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ


def reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and the next one pays a fault for every page. Stop that."""
    if _allocator_is_ours():
        trim_threshold, mmap_max, libc = -1, -4, ctypes.CDLL(None)  # from malloc.h
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def return_freed_memory() -> None:
    """Call it between two kinds of work. The gaps that one leaves in the heap do not fit the other's tensors."""
    if _allocator_is_ours():
        ctypes.CDLL(None).malloc_trim(0)


def fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)  # a T4 only emulates it
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_dtype(name: str, model: Pretrained, device: torch.device, may_be_float16: bool = True) -> torch.dtype:
    """auto is a 16-bit dtype where every rank's hardware is fast at it, and the model is measured to tolerate it."""
    if name != "auto":
        return getattr(torch, name)
    if model.arch.width < SMALL_WIDTH:
        return torch.float32
    if all(parallel.gather(lambda: fast_at_bf16(device))):
        dtype, label = torch.bfloat16, "bf16"
    elif device.type == "cuda" and may_be_float16:
        dtype, label = torch.float16, "float16"
    else:
        return torch.float32
    float32_bytes = 4 * sum(shape.numel() for shape in model.shapes.values()) / parallel.size()
    if any(parallel.gather(lambda: float32_bytes > 0.8 * (capacity(device) or math.inf))):
        # There is no room to compare, nor to run in float32. But we can see whether float16 overflows.
        fits = all(parallel.gather(lambda: float32_bytes / 2 < 0.8 * (capacity(device) or math.inf)))  # or is offloaded
        if (
            dtype == torch.float16
            and fits
            and not all(parallel.gather(_probe(model, device, dtype).isfinite().all().item))
        ):
            raise UserError(
                "this model overflows in float16, and does not fit in float32. "
                "Give --dtype bfloat16, which this GPU runs slowly, or use a smaller model."
            )
        return dtype
    error = max(parallel.gather(rounding_error(model, device, dtype).item))
    if error <= _TOLERANCE:
        return dtype
    note(f"{label} moves this model's log-probs by {error:.2f} nats a token, so it runs in float32.")
    return torch.float32


@contextmanager
def tf32_if_tolerated(
    model: Pretrained, device: torch.device, dtype: torch.dtype, *others: Pretrained
) -> Iterator[None]:
    """Cards with bf16 also have TF32: far faster float32 products, whose inputs are rounded to 11 bits."""
    use = dtype == torch.float32 and model.arch.width >= SMALL_WIDTH and device.type == "cuda"
    if use and all(parallel.gather(lambda: fast_at_bf16(device))):
        exact = [(each, _probe(each, device, dtype)) for each in (model, *others)]
        with _tf32():
            error = torch.stack([_distance(logp, _probe(each, device, dtype)) for each, logp in exact]).max()
            if max(parallel.gather(error.item)) <= _TOLERANCE:
                note("float32 products run in TF32. NVIDIA_TF32_OVERRIDE=0 in the environment switches that off.")
                yield
                return
    yield


@contextmanager
def _tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before != "tf32":  # torch has an older and a newer switch, and raises if they disagree. The older sets both.
        matmul.allow_tf32 = True
    try:
        yield
    finally:
        if before != "tf32":
            matmul.allow_tf32 = False
            matmul.fp32_precision = before


def rounding_error(model: Pretrained, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """How far `dtype` moves the model's log-probs from those in float32, in nats a token."""
    return _distance(_probe(model, device, torch.float32), _probe(model, device, dtype))


@torch.no_grad()
def _probe(model: Pretrained, device: torch.device, dtype: torch.dtype) -> torch.Tensor:  # [tokens]
    """The log-probs of a fixed text. A reward model gives its scores, whose margins are in nats too."""
    first, *rest = model.tokenizer.encode(_PROBE)
    batch = Rollouts.of([Episode([first], completion=rest, logp=[0.0] * len(rest))], device)
    net = build(model.arch, model.weight, device, dtype, sharded=parallel.size() > 1)
    outputs = token_values(net, batch) if model.arch.scalar_head else token_logprobs(net, batch)[0]
    return outputs[batch.acted]


def _distance(exact: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    return (exact - rounded).abs().mean().nan_to_num(torch.inf)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype.itemsize != 2:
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
            raise TrainingStopped("\n".join([f"out of memory. {advice}", *getattr(error, "__notes__", [])])) from error
        raise


def capacity(device: torch.device) -> int | None:
    """The bytes that one rank can count on."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_capacity()


def free_memory(device: torch.device) -> int | None:
    """On a GPU, without what other programs hold. The host's changes by the second, so there it is the capacity."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return capacity(device)


def host_capacity() -> int | None:
    """One rank's share of the machine's own memory."""
    if not hasattr(os, "sysconf"):  # Windows
        return None
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")  # a container may have less than its machine
    if limit.is_file() and limit.read_bytes().strip().isdigit():
        total = min(total, int(limit.read_bytes()))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
