"""Model folders as other tools leave them, and what an export holds."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import nanorl
from nanorl import UserError
from nanorl.pretrained import Pretrained, layout, open_model
from nanorl.pretrained.adapter import Adapter
from nanorl.run.cli import main
from nanorl.support import files
from nanorl.support.files import read_json, write_json
from tests.support import SMALL, flags, logits, random_model, train

IDS = list(range(1, 9))
Q = "model.layers.0.self_attn.q_proj.weight"
ARCH = layout.architecture(SMALL | {"model_type": "llama", "num_attention_heads": 8, "vocab_size": 257})


def write_adapter(folder, base):
    folder.mkdir(exist_ok=True)
    Adapter(2, 1.0, {Q: (torch.ones(2, 16), torch.ones(16, 2))}).write(folder, ARCH, base and str(base), None)
    return folder


def outputs(name):
    return logits(nanorl.load(name).model, IDS)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_one_number_that_is_not_finite_is_refused(kind, value, model, tmp_path, capsys):
    folder = shutil.copytree(model, tmp_path / "it") if kind == "model" else write_adapter(tmp_path / "it", model)
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[min(tensors)][1, 1] = value
    save_file(tensors, file)
    assert main(["sample", *flags(model=folder, task="addition", out=tmp_path / "out")]) == 2
    assert f"in {folder} holds a number that is not finite" in capsys.readouterr().err


@pytest.mark.parametrize("named_base", [None, "/on/their/cluster"])
def test_verls_adapter_inside_its_base_model_is_applied(named_base, model, tmp_path):
    merged = shutil.copytree(model, tmp_path / "verl_merged")
    write_adapter(merged / "lora_adapter", named_base)
    expected = outputs(write_adapter(tmp_path / "plain", model))
    assert not torch.allclose(expected, outputs(model))
    out = train(merged, tmp_path / "run", lora_rank=1, steps=0)
    for name in (merged, merged / "lora_adapter", out, out / "adapter"):
        torch.testing.assert_close(outputs(name), expected)


def test_a_model_with_an_adapter_that_may_be_merged_in_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="whether the adapter is merged in"):
        open_model(str(write_adapter(shutil.copytree(model, tmp_path / "both"), model)))


def test_an_adapter_on_a_4_bit_base_is_told_how_to_name_the_original(model, tmp_path):
    base = shutil.copytree(model, tmp_path / "tiny-bnb-4bit")
    write_json(base / "config.json", read_json(base / "config.json") | {"quantization_config": {"bits": 4}})
    with pytest.raises(UserError, match="set base_model_name_or_path in that file.*16-bit original"):
        open_model(str(write_adapter(tmp_path / "qlora_adapter", base)))


def test_every_export_keeps_the_vocabulary_files(model, tmp_path):
    base, names = shutil.copytree(model, tmp_path / "base"), ["tokenizer.model", "vocab.json", "merges.txt"]
    for name in names:
        (base / name).write_text(name)
    adapter = write_adapter(tmp_path / "adapter", base)
    shutil.copy(base / "tokenizer.json", adapter)
    out = train(adapter, tmp_path / "run", lora_rank=1, steps=0)
    for export in (out / "model", out / "adapter", nanorl.load(base).save(tmp_path / "saved")):
        assert [(export / name).read_text() for name in names] == names


@pytest.mark.parametrize("base", ["a folder", "the tiny model", "trained further"])
def test_a_policy_saves_its_adapter_too(base, model, tmp_path):
    policy = nanorl.tiny_model() if base == "the tiny model" else nanorl.load(model)
    if base == "trained further":
        policy.model.norm.weight.data += 1
    before = logits(policy.model, IDS)
    for parameter in policy.learner(lr=0.1, lora=nanorl.LoRA(rank=2)).trained().values():
        parameter.data += 0.01
    trained, saved = logits(policy.model, IDS), policy.save(tmp_path / "saved")
    del policy
    assert not torch.allclose(trained, before) and (saved / "start").is_dir() == (base != "a folder")
    for name in (saved, saved / "adapter"):
        torch.testing.assert_close(outputs(name), trained, atol=1e-4, rtol=0)


def test_a_file_of_settings_that_is_too_large_or_too_deep_is_refused(tmp_path, monkeypatch):
    model = random_model(tmp_path / "model")
    (model / "config.json").write_text("[" * 100_000)
    (tmp_path / "recipe.toml").write_text("steps = 1 # a remark")
    with pytest.raises(UserError, match="cannot read .*config.json"):
        Pretrained(model)
    monkeypatch.setattr(files, "_MOST_SETTINGS_BYTES", 10)
    for read in (lambda: Pretrained(model), lambda: nanorl.Config(recipe=tmp_path / "recipe.toml")):
        with pytest.raises(UserError, match="the limit for a file of settings"):
            read()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": "wide"}, "makes no model"),
        ({"num_attention_heads": 0, "head_dim": None}, "makes no model"),
        ({"vocab_size": -1}, "makes no model"),
        ({"num_hidden_layers": 10**9}, "over the limit of 1,024"),
    ],
    ids=str,
)
def test_a_config_that_makes_no_model_is_refused_with_its_cause(model, tmp_path, change, cause):
    write_json(tmp_path / "config.json", read_json(model / "config.json") | change)
    with pytest.raises(UserError, match=cause):
        Pretrained(tmp_path)
