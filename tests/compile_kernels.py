"""Compiles both kernels to cubins, with no GPU. It needs its own process, in which Triton is not interpreting."""

import itertools

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nanorl.kernels import log_softmax

if __name__ == "__main__":
    kernels = (log_softmax.forward_kernel, log_softmax.backward_kernel)
    constants = {"VOCAB": 151_936, "BLOCK": log_softmax.MAX_BLOCK}
    for kernel, dtype, capability in itertools.product(kernels, ("*fp32", "*bf16"), (75, 80, 86, 90)):
        types = {"logits": dtype, "d_logits": dtype, "chosen": "*i64", "row_stride": "i32", "temperature": "fp32"}
        types |= dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert "mul.wide.s32" in compiled.asm["ptx"] or "mul.lo.s64" in compiled.asm["ptx"]  # a 64-bit row offset
        print(kernel.__name__, dtype, capability, compiled.asm["cubin"][:4])
