"""What a student edits is what runs, also on a model that is wide enough for the fast paths."""

import json
import shutil
import sys

import pytest
import torch

import nanorl
from nanorl import model as plain
from nanorl.engine import edits
from tests.support import CPU, ROOT, logits, random_model, run

# The file, its text, and that text after the edit. The first shows only in a later layer, and only for a wide model.
EDITS = {
    "Attention": (
        "model",
        "        return self.out(attend(",
        "        return (1 + self.layer * (x.shape[1] > 99)) * self.out(attend(",
    ),
    "MLP": ("model", "F.silu(gate) * up", "F.relu(gate) * up * self.up.weight.std()"),
    "Norm": ("model", "return x.to(self.weight.dtype)", "return x.to(self.weight.dtype).tanh()"),
    "Transformer": ("model", "self.embedding).weight)", "self.embedding).weight / 2)"),
    "Packing": ("packing", "is_causal=not window", "is_causal=not window, scale=1.0"),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("models") / "wide", weight_std=0.1, hidden_size=256)


def plain_logp(folder, batch):
    """From model.py's own classes, and no fast path."""
    loaded = nanorl.load(folder, dtype="float32").model
    net = nanorl.Transformer(loaded.arch)
    net.load_state_dict(loaded.state_dict())
    ids = batch.tokens[0, : batch.length[0]]
    return logits(net, ids.tolist()).log_softmax(-1)[:-1].gather(1, ids[1:, None])[:, 0][batch.acted[0, 1:]]


def sampled_and_trained(net):
    batch = nanorl.Rollouts.of(nanorl.generate(net, [[1, 2, 3]], [0], max_new_tokens=4, stop_ids=[]), CPU)
    return batch, batch.sampler_logp[batch.acted], nanorl.token_logprobs(net, batch)[0][batch.acted]


@pytest.mark.parametrize("part", edits.MATCHED)
def test_the_fast_paths_match_the_code_as_it_is(part):
    """If you have changed the core on purpose, change its fast path alike, and put the new checksum in edits.py."""
    assert f"0x{edits.checksum(part):08X}" == f"0x{edits.MATCHED[part][2]:08X}"


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("layer", [plain.Norm, plain.Attention, plain.MLP])
def test_a_method_that_is_replaced_before_or_after_loading_runs(layer, when, wide, monkeypatch):
    net, forward = nanorl.load(wide, dtype="float32").model, layer.forward
    monkeypatch.setattr(layer, "forward", lambda *arguments: forward(*arguments).tanh())
    batch, sampled, trained = sampled_and_trained(net if when == "after" else nanorl.load(wide, dtype="float32").model)
    torch.testing.assert_close((sampled, trained), (plain_logp(wide, batch),) * 2, atol=1e-4, rtol=0)


def test_a_hook_on_a_matrix_runs_in_the_sampler_too(wide):
    net = nanorl.load(wide, dtype="float32").model
    net.blocks[0].mlp.down.register_forward_hook(lambda layer, x, y: 5 * y)
    _, sampled, trained = sampled_and_trained(net)
    torch.testing.assert_close(sampled, trained, atol=1e-4, rtol=0)


def test_a_buffer_that_an_edit_adds_has_its_value(model, monkeypatch):
    init = plain.MLP.__init__

    def with_buffer(self, arch):
        init(self, arch)
        self.register_buffer("scale", torch.arange(3.0) + 0.5, persistent=False)

    monkeypatch.setattr(plain.MLP, "__init__", with_buffer)
    assert nanorl.load(model).model.blocks[1].mlp.scale.tolist() == [0.5, 1.5, 2.5]


@pytest.mark.integration
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_file_runs(edit, wide, tmp_path):
    for folder in ("nanorl", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("fixtures"))
    name, old, new = EDITS[edit]
    file = tmp_path / "nanorl" / f"{name}.py"
    file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    script = (
        "import sys, nanorl; from tests.test_edits import plain_logp, sampled_and_trained\n"
        "batch, *logps = sampled_and_trained(nanorl.load(sys.argv[1], dtype='float32').model)\n"
        "print([logp.tolist() for logp in (*logps, plain_logp(sys.argv[1], batch))])"
    )
    sampled, trained, expected = json.loads(run(sys.executable, "-c", script, wide, cwd=tmp_path).stdout)
    assert expected != pytest.approx(
        sampled_and_trained(nanorl.load(wide, dtype="float32").model)[2].tolist(), abs=1e-3
    )
    assert trained == pytest.approx(expected, abs=1e-4)
    assert name == "packing" or sampled == pytest.approx(expected, abs=1e-4)  # the sampler has its own `attend`
