"""The hand-written norm, rotation and gate give model.py's results and gradients, in less memory."""

import pytest
import torch

from nanorl.engine import fused_layers
from nanorl.logprobs import token_logprobs
from nanorl.pretrained import Pretrained
from tests.support import random_model
from tests.test_attention import LAYOUTS, batch_of_lengths


def plain_and_fused(folder, dtype):
    plain, fused = (Pretrained(folder).load(dtype) for _ in range(2))
    fused_layers.fuse(fused)
    return plain, fused


def both_passes(net):
    logp, entropy = token_logprobs(net, batch_of_lengths(LAYOUTS["groups"]))
    return logp, torch.autograd.grad((logp + entropy).mean(), list(net.parameters()))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.03)])
def test_log_probs_and_gradients_are_the_plain_models(kind, dtype, tolerance, tmp_path):
    plain, fused = plain_and_fused(random_model(tmp_path / kind, model_type=kind, head_dim=8), dtype)
    assert list(fused.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(both_passes(fused), both_passes(plain), atol=tolerance, rtol=0)


def test_a_pass_without_gradients_rounds_exactly_as_one_with_them(model):
    """Otherwise the first update's ratio would not be 1."""
    _, fused = plain_and_fused(model, torch.bfloat16)
    with torch.no_grad():
        logp, _ = token_logprobs(fused, batch_of_lengths(LAYOUTS["groups"]))
    assert torch.equal(logp, both_passes(fused)[0])


def test_they_keep_less_for_the_backward_pass(model):
    def kept_bytes(net):
        kept = {}

        def keep(x):
            kept[x.untyped_storage().data_ptr()] = x
            return x

        tokens = torch.arange(200)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            net(tokens, tokens, lambda layer, q, k, v: q)
        return sum(x.untyped_storage().nbytes() for x in kept.values())

    plain, fused = plain_and_fused(model, torch.bfloat16)
    assert kept_bytes(fused) < 0.85 * kept_bytes(plain)


@pytest.mark.parametrize(
    ("kind", "width", "fused"), [("llama", 256, True), ("llama", 16, False), ("gpt_neox", 256, False)]
)
def test_only_a_wide_model_with_rms_norms_and_a_gate_gets_them(kind, width, fused, tmp_path):
    folder = random_model(tmp_path / kind, model_type=kind, hidden_size=width, num_attention_heads=2)
    assert isinstance(Pretrained(folder).load().norm, fused_layers.FusedNorm) == fused
