"""The Triton kernels for decoding, norms and RoPE, in Triton's interpreter, against plain PyTorch."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F

from nanorl import model as plain
from nanorl.engine import decode_attention, fused_layers
from nanorl.engine.decode_attention import PAGE, Slots, keys_and_values
from nanorl.pretrained import Pretrained
from tests.support import CPU, QUICK, assert_same_run_up_to_rounding, flags, run, train
from tests.test_kernels import needs_triton, noise

pytestmark = needs_triton
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.mark.parametrize("way", ["pytorch", "triton", "triton, not split"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype"),
    [(9, 3, 64, torch.float32), (2, 2, 20, torch.float32), (16, 2, 128, torch.float16), (4, 1, 64, torch.bfloat16)],
)
def test_each_row_attends_to_its_own_slots_and_stores_its_new_key(way, heads, kv_heads, head_dim, dtype, monkeypatch):
    if dtype == torch.bfloat16 and way != "pytorch":
        pytest.skip("the interpreter's tl.dot cannot multiply bf16; make gpu-check covers it")
    memory = (noise(1, 2, 9, kv_heads, PAGE * head_dim) / 3).to(dtype)
    memory[:, :, [0, 8]] = torch.nan  # no row has these pages
    table = torch.tensor([[5, 2, 7, 0], [5, 3, 0, 0], [1, 0, 0, 0], [6, 4, 8, 0]])  # two rows share page 5
    slots = Slots(table, torch.tensor([7, 7, 0, PAGE - 1]), torch.tensor([2 * PAGE + 5, PAGE, 0, 2 * PAGE - 1]))
    q, k, v = noise(4, heads + 2 * kv_heads, head_dim).div(2).to(dtype).split([heads, kv_heads, kv_heads], dim=1)

    after, expected = memory.double(), []
    keys, values = keys_and_values(after[0])
    for row, (pages, first, newest) in enumerate(zip(*slots, strict=True)):
        keys[pages[newest // PAGE], :, :, newest % PAGE] = k[row].double()
        values[pages[newest // PAGE], :, newest % PAGE] = v[row].double()
        seen = [torch.cat(list(x[pages]), dim=1)[:, first : newest + 1] for x in (keys.mT, values)]
        expected.append(F.scaled_dot_product_attention(q[row, :, None].double(), *seen, enable_gqa=True)[:, 0])

    if way == "pytorch":
        memory = memory.float()
        attend = decode_attention.in_pytorch(memory, slots, heads)
    else:
        if way == "triton, not split":
            monkeypatch.setattr("nanorl.kernels.paged_attention.MAX_SPLITS", 1)
        attend = decode_attention.in_triton(decode_attention.addresses_of(memory), slots)
    torch.testing.assert_close(attend(0, q, k, v), torch.stack(expected).to(dtype), atol=TOLERANCE[dtype], rtol=0)
    torch.testing.assert_close(memory.double(), after, atol=0, rtol=0, equal_nan=True)


def test_a_page_that_starts_beyond_2_to_the_31():
    """The memory before it is never touched."""
    last, q = 2**31 // (PAGE * 16) + 1, noise(1, 1, 16).half()
    keys, values = (torch.empty(last + 1, PAGE, 16, dtype=torch.float16) for _ in range(2))
    keys[last], values[last] = 0, 0
    slots = Slots(torch.tensor([[last]]), torch.tensor([0]), torch.tensor([0]))
    out = decode_attention.in_triton(torch.tensor([[keys.data_ptr(), values.data_ptr()]]), slots)(0, q, q, 2 * q)
    assert torch.equal(out, 2 * q) and torch.equal(values[last, 0], 2 * q[0, 0])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(19, 40), (3, 2, 64)])
def test_the_norm_matches_autograd(shape, dtype):
    kernels = importlib.import_module("nanorl.kernels.norm_and_rope")
    x, weight, d_y = noise(*shape), noise(shape[-1]).cos().to(dtype), noise(*shape).sin().to(dtype)
    y, inverse_rms = kernels.norm_forward(x, weight, 0.5)
    exact = [each.double().requires_grad_() for each in (x, weight)]
    expected = F.rms_norm(exact[0], weight.shape, exact[1], 0.5)
    torch.testing.assert_close(y, expected.to(dtype), atol=TOLERANCE[dtype], rtol=0)
    gradients = [each.float() for each in torch.autograd.grad(expected, exact, d_y.double())]
    torch.testing.assert_close(list(kernels.norm_backward(d_y, x, weight, inverse_rms)), gradients)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_the_rotation_is_model_pys_in_both_directions(dtype):
    kernels = importlib.import_module("nanorl.kernels.norm_and_rope")
    x, angles = noise(5, 7, 24).to(dtype)[:, :5], noise(5, 1, 12)
    for direction in (1.0, -1.0):
        expected = plain.rotate(x, angles.cos(), (direction * angles).sin())
        turned = kernels.rotate(x, angles.cos(), angles.sin(), direction)
        torch.testing.assert_close(turned, expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernels_pass_their_own_checks_and_wrong_ones_are_dropped(model, dtype, monkeypatch, capsys):
    arch = Pretrained(model).arch

    def taken():  # past the caches, which other tests share
        has_norms = fused_layers.operations.__wrapped__(CPU, dtype) is not fused_layers.TWINS
        return has_norms, decode_attention.kernel_works.__wrapped__(arch, CPU, dtype)

    assert taken() == (True, True)
    monkeypatch.setattr("nanorl.kernels.norm_and_rope.rotate", lambda x, cos, sin, _: plain.rotate(x, cos, sin))
    attend = importlib.import_module("nanorl.kernels.paged_attention").attend

    def without_the_gap(q, k, v, addresses, page_table, first, newest, page_size):
        return attend(q, k, v, addresses, page_table, 0 * first, newest, page_size)

    monkeypatch.setattr("nanorl.kernels.paged_attention.attend", without_the_gap)
    assert taken() == (False, False)
    assert capsys.readouterr().err.count("not usable here (AssertionError") == 2


def test_training_through_the_interpreted_kernels_is_the_same_run(model, tmp_path):
    sizes = {"steps": 1, "prompts_per_step": 1, "max_new_tokens": 3, "eval_problems": 1, "sampler_rows": 2}
    settings = QUICK | sizes | {"model": model, "entropy_coef": 0.1, "adam_eps": 1e-5}
    script = (
        "import sys; from nanorl.engine import fused_layers; from nanorl.run.cli import main\n"
        "fused_layers.SMALL_WIDTH = 1; main()\n"
        "assert {'nanorl.kernels.paged_attention', 'nanorl.kernels.norm_and_rope'} <= set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "train", *flags(**settings, out=tmp_path / "triton")]
    assert "not usable" not in run(*command, env={"TRITON_INTERPRET": "1"}).stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET")
        assert_same_run_up_to_rounding(tmp_path / "triton", train(out=tmp_path / "plain", **settings))
