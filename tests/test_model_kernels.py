"""The Triton kernels for decoding, drawing and the fused layers, in Triton's interpreter, against plain PyTorch."""

import importlib
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from nanorl import model as plain
from nanorl.engine import chunked_logits, decode_attention, decoder, fused_layers
from nanorl.engine.decode_attention import PAGE, Slots, keys_and_values
from nanorl.pretrained import Pretrained
from nanorl.sampler import generate
from tests.support import CPU, QUICK, assert_same_run_up_to_rounding, flags, run, train
from tests.test_kernels import needs_triton, noise

pytestmark = needs_triton
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """Afterwards the self-checks forget their answers, or other tests would run in the slow interpreter too."""
    checks = (chunked_logits.fused_or, decode_attention.kernel_works, decoder.draw_kernel_works)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    yield
    for check in checks:
        check.cache_clear()


@pytest.mark.parametrize("way", ["pytorch", "triton", "triton, not split"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype"),
    [(9, 3, 64, torch.float32), (2, 2, 20, torch.float32), (16, 2, 128, torch.float16), (4, 1, 64, torch.bfloat16)],
)
def test_each_row_attends_to_its_own_slots_and_stores_its_new_key(way, heads, kv_heads, head_dim, dtype, monkeypatch):
    first_slot = PAGE + 3 if heads == 2 else 7  # as behind a sliding window, whose first page is skipped
    if dtype == torch.bfloat16 and way != "pytorch":
        pytest.skip("the interpreter's tl.dot cannot multiply bf16; make gpu-check covers it")
    memory = (noise(1, 2, 9, kv_heads, PAGE * head_dim) / 3).to(dtype)
    memory[:, :, [0, 8]] = torch.nan  # no row has these pages
    table = torch.tensor([[5, 2, 7, 0], [5, 3, 0, 0], [1, 0, 0, 0], [6, 4, 8, 0]])  # two rows share page 5
    slots = Slots(
        table, torch.tensor([first_slot, 7, 0, PAGE - 1]), torch.tensor([2 * PAGE + 5, PAGE, 0, 2 * PAGE - 1])
    )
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


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("width", [3, 1500])
def test_the_gate_matches_autograd(width, dtype):
    kernels = importlib.import_module("nanorl.kernels.gate")
    x, d_y = noise(3, 2 * width).to(dtype), noise(width, 3).T.sin().to(dtype)
    exact = x.double().requires_grad_()
    y = F.silu(exact[:, :width]) * exact[:, width:]
    expected = [each.to(dtype) for each in (y.detach(), *torch.autograd.grad(y, exact, d_y.double()))]
    torch.testing.assert_close([kernels.gate_forward(x), kernels.gate_backward(d_y, x)], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab", [1, 257, 4096, 9001])
def test_the_kernel_draws_the_samplers_token_for_the_same_number(vocab, dtype):
    logits, uniform = noise(12, vocab).to(dtype), torch.linspace(0.01, 0.99, 24)[::2]
    drawn, expected = (draw(logits, uniform, 0.7) for draw in (decoder.draw_in_triton, decoder.draw_in_pytorch))
    torch.testing.assert_close(drawn, expected, atol=3e-5, rtol=0)


def test_an_impossible_token_is_never_drawn_even_if_rounding_lands_outside():
    logits = torch.full((4, 13_000), -torch.inf)
    logits[:, [5000, 5007, 9000]] = 3.0  # the first and the last block hold none of them
    tokens, logp, entropy = decoder.draw_in_triton(logits, torch.tensor([0, 0.5, 1, 1.001]), 1.0)
    assert tokens.tolist() == [5000, 5007, 9000, 9000]
    torch.testing.assert_close((-logp, entropy), (torch.full((4,), 3.0).log(),) * 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
def test_a_diverged_model_draws_a_real_token_and_its_log_prob_says_so():
    logits = noise(2, 5000)
    logits[0, 4500] = logits[1] = torch.nan
    tokens, logp, _ = decoder.draw_in_triton(logits, torch.tensor([0.5, 0.5]), 1.0)
    assert tokens.min() >= 0 and tokens.max() < 5000 and logp.isnan().all()


@pytest.mark.parametrize("choice", [{"temperature": 0.7}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.1}], ids=str)
def test_the_decoder_uses_the_drawing_kernel_only_where_it_gives_the_same_tokens(model, choice, monkeypatch):
    net, settings = Pretrained(model).load(), {"max_new_tokens": 3, "stop_ids": (), "samples": 2} | choice
    expected = generate(net, [[1, 2]], [0], **settings)
    monkeypatch.setattr(decoder, "draw_kernel_works", lambda *_: True)
    with mock.patch.object(decoder, "draw_in_triton", wraps=decoder.draw_in_triton) as kernel:
        ours = generate(net, [[1, 2]], [0], max_rows=1, **settings)
    assert [e.completion for e in ours] == [e.completion for e in expected]
    assert kernel.called == (choice == {"temperature": 0.7})


def test_a_wrong_gate_and_a_wrong_draw_are_dropped(monkeypatch):
    def taken():
        has_gate = fused_layers.operations.__wrapped__(CPU, torch.float32) is not fused_layers.TWINS
        return has_gate, decoder.draw_kernel_works.__wrapped__(CPU, torch.float32)

    assert taken() == (True, True)
    monkeypatch.setattr("nanorl.kernels.gate.gate_backward", lambda d_y, x: fused_layers.gate_backward(-d_y, x))
    monkeypatch.setattr("nanorl.kernels.draw.draw", lambda x, uniform, t: decoder.draw_in_pytorch(x, 1 - uniform, t))
    assert taken() == (False, False)


def test_without_a_compiler_the_warning_says_what_sampling_loses(model, monkeypatch, capsys):
    monkeypatch.setattr("nanorl.kernels.paged_attention.attend", mock.Mock(side_effect=RuntimeError("no compiler")))
    assert not decode_attention.kernel_works.__wrapped__(Pretrained(model).arch, CPU, torch.float16)
    said = capsys.readouterr().err
    assert all(words in said for words in ("no CUDA graphs", "float32 KV cache", "gcc"))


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


@pytest.mark.integration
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
