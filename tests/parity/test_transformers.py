"""Our model and tokenizer against `transformers`, in float32."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nanorl.pretrained import Pretrained, folder
from nanorl.sampler import generate
from nanorl.support.console import UserError
from nanorl.support.files import read_json, write_json
from tests.support import PYTHIA, SMOLLM, logits, random_model, train

SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
RANDOM = {
    "llama3": ("llama", HEADS | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "llama-tied": ("llama", HEADS | {"tie_word_embeddings": True, "head_dim": 16}),
    "llama-biased": ("llama", HEADS | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", HEADS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", HEADS | {"head_dim": 12}),
    "neox": ("gpt_neox", {"num_attention_heads": 2}),
    "neox-serial": ("gpt_neox", {"num_attention_heads": 2, "use_parallel_residual": False}),
}
IDS = list(range(3, 100, 2))


def load_theirs(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options).eval().requires_grad_(False)


def save_random(name, path, **options):
    kind, settings = RANDOM[name]
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **settings))
    for parameter in theirs.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter)  # norms and biases too
    theirs.save_pretrained(path, **options)
    return theirs.eval()


def assert_same_model(ours, theirs, ids, atol=1e-4, new=12):
    torch.testing.assert_close(logits(ours, ids), theirs(torch.tensor([ids])).logits[0], atol=atol, rtol=0)
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=new, do_sample=False, eos_token_id=[-1])
    (episode,) = generate(ours, [ids], [0], max_new_tokens=new, stop_ids=[], temperature=0)
    assert episode.completion == expected[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_checkpoint_gives_the_same_logits_and_greedy_text(name, tmp_path):
    theirs = save_random(name, tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").is_file()
    assert_same_model(Pretrained(tmp_path).load(), theirs, IDS)


@pytest.mark.parametrize("shard_bytes", [10**9, 20_000])
@pytest.mark.parametrize("name", RANDOM)
def test_an_export_loads_in_transformers_unchanged(name, shard_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SHARD_BYTES", shard_bytes)
    theirs, source = save_random(name, tmp_path / "in"), Pretrained(tmp_path / "in")
    source.save(tmp_path / "out", source.load().get_parameter)
    assert (tmp_path / "out" / "model.safetensors").is_file() == (shard_bytes == 10**9)
    torch.testing.assert_close(load_theirs(tmp_path / "out").state_dict(), theirs.state_dict(), atol=0, rtol=0)


def save_with_a_tied_config(name, path, stored, sharded):
    """`stored` says what the files hold for the embedding and the head."""
    save_random(name, path)
    write_json(path / "config.json", read_json(path / "config.json") | {"tie_word_embeddings": True})
    tensors = load_file(path / "model.safetensors")
    (path / "model.safetensors").unlink()
    embedding = "gpt_neox.embed_in.weight" if name == "neox" else "model.embed_tokens.weight"
    head = "embed_out.weight" if name == "neox" else "lm_head.weight"
    if stored == "equal":
        tensors[head] = tensors[embedding].clone()
    elif stored == "different, as lm_head":
        tensors["lm_head.weight"] = tensors.pop(head)
    elif stored != "different":
        del tensors[head if stored == "only the embedding" else embedding]
    if not sharded:
        save_file(tensors, path / "model.safetensors")
        return
    weight_map = {key: f"model-{2 if key in (head, 'lm_head.weight') else 1}.safetensors" for key in tensors}
    for file in set(weight_map.values()):
        save_file({key: tensors[key] for key in tensors if weight_map[key] == file}, path / file)
    write_json(path / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "stored", ["different", "different, as lm_head", "equal", "only the embedding", "only the head"]
)
@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3", "neox"])
def test_a_tied_config_is_untied_only_by_a_head_that_differs(name, stored, sharded, tmp_path):
    save_with_a_tied_config(name, tmp_path / "in", stored, sharded)
    source, theirs = Pretrained(tmp_path / "in"), load_theirs(tmp_path / "in")
    assert source.arch.tied == (theirs.get_output_embeddings().weight is theirs.get_input_embeddings().weight)
    assert source.arch.tied == (not stored.startswith("different"))
    assert_same_model(source.load(), theirs, IDS, new=1)
    source.save(tmp_path / "out", source.weight)
    assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] == source.arch.tied
    assert_same_model(source.load(), load_theirs(tmp_path / "out"), IDS, new=1)


def test_a_trained_model_keeps_its_own_head_its_added_tokens_and_its_named_templates(tmp_path):
    start = random_model(tmp_path / "start", tie_word_embeddings=False)
    write_json(start / "config.json", read_json(start / "config.json") | {"tie_word_embeddings": True})
    write_json(start / "added_tokens.json", {"<|end|>": 256})
    (start / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (start / "additional_chat_templates").mkdir()
    (start / "additional_chat_templates" / "tool_use.jinja").write_text("tools: {{ messages[0].content }}")
    trained = Pretrained(train(start, tmp_path / "run", steps=1))
    assert not torch.equal(trained.weight("head.weight"), Pretrained(start).weight("head.weight"))
    assert_same_model(trained.load(), load_theirs(trained.folder), IDS)
    assert read_json(trained.folder / "added_tokens.json") == {"<|end|>": 256}
    templates = transformers.AutoTokenizer.from_pretrained(trained.folder).chat_template
    assert templates["tool_use"] == "tools: {{ messages[0].content }}"


@pytest.mark.parametrize("name", ["llama3", "qwen2", "neox"])
def test_the_old_layout_of_rope_settings_means_the_same(name, tmp_path):
    save_random(name, tmp_path)
    config = read_json(tmp_path / "config.json")
    del config["rope_parameters"]
    old = {
        "llama3": {"rope_theta": 300.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        "qwen2": {"rope_theta": 300.0, "rope_scaling": None, "sliding_window": 4, "use_sliding_window": False},
        "neox": {"rotary_emb_base": 300, "rotary_pct": 0.5},
    }
    write_json(tmp_path / "config.json", config | old[name])
    assert Pretrained(tmp_path).arch.rope_theta == 300
    assert_same_model(Pretrained(tmp_path).load(), load_theirs(tmp_path), IDS)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "phi3"}, "phi3"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        ({"hidden_act": "relu"}, "relu"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"intermediate_size": 48}, "do not fit"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lack model.layers.2"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(change, named, tmp_path):
    save_random("qwen2", tmp_path)
    write_json(tmp_path / "config.json", read_json(tmp_path / "config.json") | change)
    with pytest.raises(UserError, match=named):
        Pretrained(tmp_path).load()


# Pythia's logits sit near 800, where float32 itself has steps of 6e-5.
@pytest.mark.parametrize(("name", "atol"), [(SMOLLM, 2e-4), (PYTHIA, 2e-2)])
def test_a_real_checkpoint_gives_the_same_ids_logits_and_greedy_text(name, atol):
    source, text = Pretrained(name), "Zoë has 12 apples,\n and eats 5. How many are left?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder)
    ids = source.tokenizer.encode_prompt(text)
    if name == SMOLLM:
        chat = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        for messages in (chat[1:2], chat):
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert source.tokenizer.encode_prompt(messages) == expected
        assert ids == source.tokenizer.encode_prompt(chat[1:2])
    else:
        assert ids == tokenizer(text)["input_ids"]
    assert_same_model(source.load(), load_theirs(source.folder, dtype=torch.float32), ids, atol)


def test_the_tiny_models_tokenizer_loads_in_transformers(model):
    text = "47+38= naïve 日本語 🙂\x00"
    ours = Pretrained(model).tokenizer
    assert ours.encode_prompt(text) == transformers.AutoTokenizer.from_pretrained(model)(text)["input_ids"]
    assert ours.decode(ours.encode(text)) == text and len(ours.encode(text)) == len(text.encode())
    assert json.loads((model / "config.json").read_bytes())["dtype"] == "float32"
