"""The fused log-softmax: the PyTorch twin, and the Triton kernels in Triton's interpreter and compiler."""

import importlib
import importlib.util
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nanorl import logprobs
from nanorl.engine import chunked_logits
from tests.support import CPU, QUICK, assert_same_run_up_to_rounding, flags, run, train

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is for Linux only")
MODULE = "nanorl.kernels.log_softmax"


@pytest.fixture(params=["pytorch", pytest.param("triton", marks=needs_triton)])
def kernels(request, monkeypatch):
    if request.param == "pytorch":
        return chunked_logits
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return importlib.import_module(MODULE)


def check(kernels, logits, chosen, temperature=0.7):
    """Against autograd in float64, with gradients through both outputs. Returns the entropy."""
    before = logits.clone()
    d_logp, d_entropy = torch.linspace(-1, 2, len(logits)), torch.linspace(3, -1, len(logits))
    logp, entropy, log_z = kernels.softmax_forward(logits, chosen, temperature)
    d_logits = kernels.softmax_backward(logits, chosen, temperature, entropy, log_z, d_logp, d_entropy)

    exact = logits.double().clamp(min=-1e5).requires_grad_()
    p = torch.distributions.Categorical(logits=exact / temperature)
    (p.log_prob(chosen) * d_logp + p.entropy() * d_entropy).sum().backward()
    torch.testing.assert_close((logp, entropy), (p.log_prob(chosen).float(), p.entropy().float()), atol=3e-5, rtol=1e-5)
    rounding = 1e-4 if logits.dtype == torch.float32 else 1e-2
    torch.testing.assert_close(d_logits, exact.grad.to(logits.dtype), atol=2e-5, rtol=rounding)
    assert torch.equal(logits, before)
    return entropy


def noise(*shape):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab", [1, 3, 257, 4096, 9001])
def test_any_vocabulary_matches_autograd(kernels, vocab, dtype):
    check(kernels, noise(3, vocab).to(dtype), torch.tensor([0, vocab // 2, vocab - 1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_impossible_tokens_leave_everything_finite(kernels, dtype):
    entropy = check(kernels, torch.tensor([[3, -torch.inf, 3]], dtype=dtype), torch.tensor([2]), 1.0)
    assert entropy.item() == pytest.approx(0.693147, abs=1e-6)
    logits = noise(2, 9001).to(dtype)
    logits[0, :4096] = logits[1, 4096:8192] = -torch.inf  # whole blocks
    check(kernels, logits, torch.tensor([5000, 3]))


def test_a_token_chosen_in_another_chunk_only_pushes_this_chunk_down(kernels):
    logits, chosen, d_logp, d_entropy = noise(3, 30), torch.tensor([9, 15, 20]), noise(3), torch.ones(3)
    saved = (0.7, *kernels.softmax_forward(logits, chosen, 0.7)[1:], d_logp, d_entropy)
    whole = kernels.softmax_backward(logits, chosen, *saved)
    torch.testing.assert_close(kernels.softmax_backward(logits[:, 10:20], chosen - 10, *saved), whole[:, 10:20])


def test_a_slice_that_is_not_contiguous(kernels):
    check(kernels, noise(6, 50)[::2, 5:40], torch.tensor([0, 9, 3, 9, 34, 9])[::2])
    check(kernels, noise(50, 3).T, torch.tensor([0, 3, 49]))


@needs_triton
@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_a_row_that_starts_beyond_2_to_the_31(kernels):
    """As the last of 14,200 rows of 151,936 does. The memory between these three rows is never touched."""
    rows = torch.empty(2**31 + 100, dtype=torch.bfloat16).as_strided((3, 100), (2**30, 1))
    check(kernels, rows.copy_(noise(3, 100)), torch.tensor([1, 2, 3]))


def test_chunks_change_nothing(monkeypatch):
    monkeypatch.setattr(chunked_logits, "CHUNK_LOGITS", 7 * 4)
    monkeypatch.setattr(chunked_logits, "MIN_CHUNK_WIDTH", 1)
    hidden, weight = (x.double().requires_grad_() for x in (noise(7, 4) / 3, noise(11, 4) / 3))
    chosen = torch.tensor([0, 3, 4, 7, 8, 10, 10])  # at the edges of the three chunks
    p = torch.distributions.Categorical(logits=hidden @ weight.T / 0.7)
    torch.testing.assert_close(logprobs.project(hidden, weight, chosen, 0.7), (p.log_prob(chosen), p.entropy()))
    assert torch.autograd.gradcheck(lambda h, w: logprobs.project(h, w, chosen, 0.7), (hidden, weight))


def test_no_tensor_outgrows_a_chunk_forward_or_backward():
    """8 x 2,048 tokens of Qwen's vocabulary, as shapes alone."""
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(x.numel() for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x))
            return result

    kept = []
    hidden, weight = (torch.empty(n, 16, device="meta", requires_grad=True) for n in (8 * 2048, 151_936))
    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        logp, entropy = logprobs.project(hidden, weight, torch.zeros(8 * 2048, dtype=torch.long, device="meta"), 1.0)
        (logp + entropy).sum().backward()
    assert weight.grad is not None
    assert max(sizes) < 2 * len(hidden) * chunked_logits.MIN_CHUNK_WIDTH  # under a hundredth of the logits
    assert sum(kept) < 1.1 * (hidden.numel() + weight.numel())


@needs_triton
@pytest.mark.integration
def test_the_kernels_compile_for_sm75_to_sm90(tmp_path):
    said = run(sys.executable, "-m", "tests.compile_kernels", env={"TRITON_CACHE_DIR": str(tmp_path)}).stdout
    assert said.count("ELF") == 12 * 2 * 5  # kernels x dtypes x targets


@needs_triton
@pytest.mark.integration
def test_training_through_the_interpreted_kernels_is_the_same_run(model, tmp_path):
    settings = QUICK | {"model": model, "steps": 2, "prompts_per_step": 2, "max_new_tokens": 4, "entropy_coef": 0.1}
    script = (
        "import sys; from nanorl.engine import chunked_logits; from nanorl.run.cli import main\n"
        f"chunked_logits.CHUNK_LOGITS = 0; main(); assert '{MODULE}' in sys.modules"
    )
    command = [sys.executable, "-c", script, "train", *flags(**settings, out=tmp_path / "triton")]
    assert "not usable" not in run(*command, env={"TRITON_INTERPRET": "1"}).stderr
    assert_same_run_up_to_rounding(tmp_path / "triton", train(out=tmp_path / "plain", **settings))


@needs_triton
def test_a_kernel_that_disagrees_with_pytorch_is_dropped_with_one_warning(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    wrong = lambda logits, chosen, temperature: chunked_logits.softmax_forward(logits, chosen, 1.0)  # noqa: E731
    monkeypatch.setattr(importlib.import_module(MODULE), "softmax_forward", wrong)
    twins = (lambda *inputs: chunked_logits.softmax_forward(*inputs), chunked_logits.softmax_backward)
    assert chunked_logits.fused_or(*twins, CPU) == chunked_logits.fused_or(*twins, CPU) == twins
    assert capsys.readouterr().err.count("not usable here (AssertionError") == 1
