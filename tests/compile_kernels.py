"""Compiles every kernel to cubins, with no GPU. It needs its own process, in which Triton is not interpreting."""

import importlib
import itertools
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nanorl.engine.decode_attention import PAGE
from nanorl.kernels import draw, gate, log_softmax, norm_and_rope, paged_attention

SOFTMAX = {"VOCAB": 151_936, "BLOCK": log_softmax.MAX_BLOCK}
DRAW = {"VOCAB": 151_936, "BLOCK": draw.BLOCK}
HEAD = {"HEAD_DIM": 128, "FEATURES": 128}
GATE = {"WIDTH": 4864, "BLOCK": gate.BLOCK}
NORM = {"WIDTH": 3584, "BLOCK": 4096}
KERNELS = [  # each with its constants, and the arguments that have the model's dtype
    (log_softmax.forward_kernel, SOFTMAX, "logits"),
    (log_softmax.backward_kernel, SOFTMAX, "logits d_logits"),
    (draw.blocks_kernel, DRAW, "logits"),
    (draw.draw_kernel, DRAW | {"PADDED_BLOCKS": 64}, "logits"),
    (paged_attention.attend_kernel, HEAD | {"PAGE": PAGE, "GROUP": 2, "QUERIES": 2}, "q new_k new_v"),
    (paged_attention.attend_kernel, HEAD | {"PAGE": PAGE, "GROUP": 7, "QUERIES": 8}, "q new_k new_v"),
    (paged_attention.merge_kernel, HEAD | {"SPLITS": paged_attention.MAX_SPLITS}, "out"),
    (gate.forward_kernel, GATE, "x y"),
    (gate.backward_kernel, GATE, "d_y x d_x"),
    (norm_and_rope.norm_forward_kernel, NORM, "weight y"),
    (norm_and_rope.norm_backward_kernel, NORM | {"ROWS": norm_and_rope.ROWS_OF_A_SUM}, "d_y weight"),
    (norm_and_rope.rotate_kernel, {"HEADS": 18, "PAIRS": 64, "HEAD_BLOCK": 32, "PAIR_BLOCK": 64}, "x y"),
]
TYPES = {  # any other argument points at float32
    "*i64": "chosen addresses page_table first newest",
    "i32": "row_stride q_stride k_stride v_stride x_stride table_stride rows",
    "fp32": "temperature scale eps direction",
}
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # for one program


def compiled(kernel, constants, in_dtype, dtype, capability):
    types = {name: kind for kind, names in TYPES.items() for name in names.split()}
    types |= dict.fromkeys(in_dtype.split(), dtype) | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    options = paged_attention.OPTIONS if kernel is paged_attention.attend_kernel else None
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def spilled_bytes(result):
    """What did not fit in a thread's registers."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(result.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(usage.partition("STACK:")[2].split()[0])


def every_kernel():
    """Those that Python launches. Other functions of Triton are compiled as parts of these."""
    for path in Path(draw.__file__).parent.glob("*.py"):
        for name, value in vars(importlib.import_module(f"nanorl.kernels.{path.stem}")).items():
            if isinstance(value, triton.JITFunction) and f"{name}[" in path.read_text(encoding="utf-8"):
                yield value


if __name__ == "__main__":
    missing = set(every_kernel()) - {kernel for kernel, *_ in KERNELS}
    assert not missing, f"add these to KERNELS: {missing}"
    for (kernel, *given), capability in itertools.product(KERNELS, (75, 80, 86, 89, 90)):
        for dtype in ("*fp32", "*fp16" if capability == 75 else "*bf16"):  # what --dtype auto may choose there
            result = compiled(kernel, *given, dtype, capability)
            ptx = result.asm["ptx"]
            assert f".target sm_{capability}" in ptx and result.metadata.shared <= SHARED_MEMORY[capability]
            assert any(word in ptx for word in ("mul.wide", "mad.wide", "mul.lo.s64", "mad.lo.s64"))  # 64-bit offsets
            if kernel is paged_attention.attend_kernel:
                assert "ld.global.v4" in ptx or "cp.async.cg" in ptx  # the cache is read 16 bytes at a time
                assert spilled_bytes(result) == 0
            print(kernel.__name__, dtype, capability, result.asm["cubin"][:4])
