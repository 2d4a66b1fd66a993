"""Compiles every kernel to cubins, with no GPU. It needs its own process, in which Triton is not interpreting."""

import itertools

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nanorl.engine.decode_attention import PAGE
from nanorl.kernels import log_softmax, norm_and_rope, paged_attention

SOFTMAX = {"VOCAB": 151_936, "BLOCK": log_softmax.MAX_BLOCK}
HEAD = {"PAGE": PAGE, "HEAD_DIM": 128, "FEATURES": 128}
NORM = {"WIDTH": 3584, "BLOCK": 4096}
KERNELS = [  # each with its constants, and the arguments that have the model's dtype
    (log_softmax.forward_kernel, SOFTMAX, "logits"),
    (log_softmax.backward_kernel, SOFTMAX, "logits d_logits"),
    (paged_attention.store_kernel, HEAD, "k v"),
    (paged_attention.attend_kernel, HEAD | {"GROUP": 7, "QUERIES": 16}, "q"),
    (norm_and_rope.norm_forward_kernel, NORM, "weight y"),
    (norm_and_rope.norm_backward_kernel, NORM | {"ROWS": norm_and_rope.ROWS_OF_A_SUM}, "d_y weight"),
    (norm_and_rope.rotate_kernel, {"HEADS": 18, "PAIRS": 64, "HEAD_BLOCK": 32, "PAIR_BLOCK": 64}, "x y"),
]
TYPES = {  # any other argument points at float32
    "*i64": "chosen addresses page_table first newest",
    "i32": "row_stride q_stride k_stride v_stride x_stride table_stride rows",
    "fp32": "temperature scale eps direction",
}
SHARED_MEMORY = 64 * 1024  # a T4 has the least


def compiled(kernel, constants, in_dtype, dtype, capability):
    types = {name: kind for kind, names in TYPES.items() for name in names.split()}
    types |= dict.fromkeys(in_dtype.split(), dtype) | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32))


if __name__ == "__main__":
    for (kernel, *given), capability in itertools.product(KERNELS, (75, 80, 86, 90)):
        for dtype in ("*fp32", "*fp16" if capability == 75 else "*bf16"):  # what --dtype auto may choose there
            result = compiled(kernel, *given, dtype, capability)
            ptx = result.asm["ptx"]
            assert f".target sm_{capability}" in ptx and result.metadata.shared <= SHARED_MEMORY
            assert any(word in ptx for word in ("mul.wide", "mad.wide", "mul.lo.s64", "mad.lo.s64"))  # 64-bit offsets
            if kernel is paged_attention.attend_kernel:
                assert "ld.global.v4" in ptx  # the cache is read 16 bytes at a time
            print(kernel.__name__, dtype, capability, result.asm["cubin"][:4])
