"""Each family against `transformers` and PEFT, in float32."""

import functools

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from nanorl import Episode, Learner, LoRA, Rollouts, UserError, generate, sequence_scores, token_logprobs
from nanorl.families.qwen3_moe import Qwen3MoE
from nanorl.pretrained import Pretrained, layout, open_model
from nanorl.pretrained.adapter import Adapter
from nanorl.run.models import with_scalar_head
from nanorl.support.files import read_json
from nanorl.tools.calculator import calculator
from nanorl.tools.formats import as_tool_calls, choose_format
from tests.families import CONFIGS, NARROW, episodes_of_many_lengths, random_family
from tests.parity.test_peft import their_adapter, their_logits
from tests.parity.test_transformers import IDS, assert_same_model, load_theirs
from tests.support import CPU, logits
from tests.test_engine import scheduled

GRANITE = "ibm-granite/granite-4.0-350m"
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return random_family(tmp_path_factory.mktemp(request.param) / "model", request.param)


def load_whole(path, auto=transformers.AutoModelForCausalLM):
    model, report = auto.from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def their_logp(model, batch):  # -> [actions]
    logp = model(batch.tokens, use_cache=False).logits.log_softmax(-1)
    return logp[:, :-1].gather(2, batch.tokens[:, 1:, None])[..., 0][batch.acted[:, 1:]]


def test_both_samplers_the_trainer_and_every_gradient_match(folder, tmp_path):
    source, theirs = Pretrained(folder), load_whole(folder)
    net = source.load()
    for on in (False, True):
        with scheduled(on):
            batch = Rollouts.of(episodes_of_many_lengths(net), CPU)
        expected = their_logp(theirs, batch)
        assert_close(batch.sampler_logp[batch.acted], expected)
    logp = token_logprobs(net, batch)[0][batch.acted]
    assert_close(logp, expected)

    weight = torch.randn(len(logp), generator=torch.Generator().manual_seed(0))
    (logp @ weight + expected @ weight).backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path)  # so that they get the names and shapes of a checkpoint
    their_gradients = load_file(tmp_path / "model.safetensors")
    for name, parameter in net.named_parameters():
        for key, gradient in layout.to_theirs(name, parameter.grad, source.arch).items():
            wanted = their_gradients.pop(key)
            assert (gradient - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5, key
    assert not their_gradients


def test_experts_that_were_saved_stacked_are_the_same_model(tmp_path):
    folder = random_family(tmp_path / "published", "qwen3_moe")
    load_whole(folder).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "stacked" / "model.safetensors"))
    assert Pretrained(tmp_path / "stacked").fingerprint() == Pretrained(folder).fingerprint()


def test_what_transformers_saves_opens_and_exports_unchanged(folder, tmp_path):
    theirs = load_theirs(folder)
    theirs.save_pretrained(tmp_path / "in", max_shard_size="300KB")
    source = Pretrained(tmp_path / "in")
    assert source.arch == Pretrained(folder).arch  # they write the config in today's words, and with every default
    assert_same_model(source.load(), theirs, IDS, new=3)
    source.save(tmp_path / "out", source.weight)
    torch.testing.assert_close(load_whole(tmp_path / "out").state_dict(), theirs.state_dict(), atol=0, rtol=0)


def yarn(**settings):
    return {"rope_scaling": {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 40} | settings}


SLIDING = {"use_sliding_window": True, "sliding_window": 5}
VARIANTS = [
    ("qwen2", yarn()),
    ("qwen3", yarn(beta_fast=4, beta_slow=0.5, truncate=False, attention_factor=1.3)),
    ("llama", yarn(mscale=1.5, mscale_all_dim=0.5, original_max_position_embeddings=2) | {"head_dim": 16}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    ("gpt_neox", yarn() | {"num_attention_heads": 2, "num_key_value_heads": None, "rotary_pct": 0.5}),
    ("qwen2", SLIDING | {"max_window_layers": 1}),
    ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3_moe", SLIDING | {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}),
    ("qwen3_moe", {"num_experts_per_tok": 1, "attention_bias": True, "tie_word_embeddings": True}),
    ("smollm3", SLIDING | {"no_rope_layers": None, "no_rope_layer_interval": 2, "attention_bias": True}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"sliding_window": 2, "layer_types": ["full_attention", "sliding_attention"]}),
    ("gemma3_text", yarn() | {"sliding_window": 3, "attention_bias": True, "tie_word_embeddings": False}),
    ("granitemoehybrid", {"position_embedding_type": "nope"}),
    ("gpt2", {"activation_function": "gelu", "n_inner": None, "tie_word_embeddings": False}),
    ("qwen3_5_text", yarn(partial_rotary_factor=0.5) | {"linear_conv_kernel_dim": 2, "attention_bias": True}),
    ("qwen3_5_text", {"linear_num_value_heads": 3, "rope_parameters": {"mrope_section": [1, 1, 1], "rope_theta": 9.0}}),
    ("qwen3_5_text", {"num_hidden_layers": 1, "use_cache": False}),
    ("lfm2", {"conv_L_cache": 1}),
    ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": False, "conv_L_cache": 5}),
    ("lfm2", {"block_ff_dim": 100, "block_ffn_dim_multiplier": 1.3, "tie_word_embeddings": True}),
]


@pytest.mark.parametrize(("kind", "changes"), VARIANTS, ids=[kind for kind, _ in VARIANTS])
def test_other_settings_mean_the_same(kind, changes, tmp_path):
    path = random_family(tmp_path / "model", kind, **NARROW | changes)
    net = Pretrained(path).load()
    assert_close(logits(net, IDS), their_logits(load_whole(path)))
    with scheduled():
        batch = Rollouts.of(generate(net, [IDS], [0], max_new_tokens=3, stop_ids=()), CPU)
    assert_close(batch.sampler_logp, token_logprobs(net, batch)[0])


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config_that_leaves_settings_out_gets_the_defaults_of_transformers(kind):
    whole = transformers.AutoConfig.for_model(kind).to_dict()
    needed = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    short = {key: whole[key] for key in (*needed, "n_embd", "n_layer", "n_head", "model_type") if key in whole}
    if kind == "granitemoehybrid":
        without_mamba = {"layer_types": ["attention"] * 32, "num_local_experts": 0}
        whole, short = whole | without_mamba, short | without_mamba
    assert layout.architecture(short) == layout.architecture(whole)


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("gemma4", {}, "gemma4"),
        ("qwen3_5_moe", {}, "qwen3_5_moe"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "Mamba"),
        ("granitemoehybrid", {"num_local_experts": 4}, "experts"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "relu"),
        ("llama", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, "sliding window"),
        ("mistral", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"]}, "only 1 layer_types"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("lfm2", {"layer_types": ["conv", "conv", "hyena"]}, "hyena"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(kind, changes, named, tmp_path):
    with pytest.raises(UserError, match=named):
        random_family(tmp_path / "model", kind, **NARROW | changes)


VISION = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
    "qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 24, "num_position_embeddings": 4},
}


def base_model(kind, path):
    """Narrow. For a kind in VISION it has a vision tower, as the published ones do."""
    if kind not in VISION:
        return random_family(path, kind, **NARROW)
    text = load_theirs(random_family(path, f"{kind}_text", **NARROW, tie_word_embeddings=True))
    vision = VISION[kind] | {"hidden_size": 8, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=True
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(path)
    (path / "generation_config.json").unlink()  # Qwen3.5 names its stop token only in its text model's config
    return path


@pytest.fixture(scope="module", params=[*CONFIGS, *VISION])
def base(request, tmp_path_factory):
    return base_model(request.param, tmp_path_factory.mktemp(request.param) / "base")


def adapted(source, arch, weights, out):
    """A model with random adapters, which is exported to `out` as at the end of a run."""
    torch.manual_seed(0)
    learner = Learner(arch, weights, CPU, lr=0.0, lora=LoRA(3, 5))
    trained = {name: value.detach().normal_(std=0.1) for name, value in learner.trained().items()}
    result = source.with_adapter(Adapter.of(arch, learner.lora, trained))
    result.save_adapter(out / "adapter")
    result.save(out / "model", result.weight)
    return learner.model


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_go_to_peft_and_come_from_it(base, tmp_path):
    source = Pretrained(base)
    expected = logits(adapted(source, source.arch, source.weight, tmp_path), IDS)
    assert (expected - logits(source.load(), IDS)).abs().max() > 0.01
    assert_close(their_logits(peft.PeftModel.from_pretrained(load_theirs(base), tmp_path / "adapter")), expected)
    assert_close(their_logits(load_whole(tmp_path / "model")), expected)
    assert Pretrained(tmp_path / "model").tokenizer.stop_ids == source.tokenizer.stop_ids
    assert_close(logits(open_model(str(tmp_path / "adapter")).load(), IDS), expected)

    targets = read_json(tmp_path / "adapter" / "adapter_config.json")["target_modules"]
    if isinstance(source.arch, Qwen3MoE):  # PEFT would take the MLP's names for the experts' too
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    theirs = their_adapter(base, tmp_path / "theirs", target_modules=targets)
    assert_close(logits(open_model(str(tmp_path / "theirs")).load(), IDS), their_logits(theirs))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reward_model_scores_the_same_there(base, tmp_path):
    source, batch = Pretrained(base), Rollouts.of([Episode(IDS)], CPU)
    net = adapted(source.as_classifier(), *with_scalar_head(source.arch, source.weight), tmp_path)
    score = sequence_scores(net, batch)
    for name in ("model", "adapter"):
        assert_close(sequence_scores(open_model(str(tmp_path / name), may_score=True).load(), batch), score)
    config = read_json(tmp_path / "model" / "config.json")
    if config["model_type"] in ("granite", "granitemoehybrid", "lfm2"):  # transformers has no classifier for these
        hidden = transformers.AutoModel.from_pretrained(tmp_path / "model")(batch.tokens, use_cache=False)[0]
        assert_close(hidden[:, -1] @ net.head.weight[0], score)
        return
    classifier = transformers.AutoModelForSequenceClassification
    merged = load_whole(tmp_path / "model", classifier)
    assert [type(merged).__name__] == config["architectures"]
    with_adapter = peft.PeftModel.from_pretrained(classifier.from_pretrained(base, num_labels=1), tmp_path / "adapter")
    for theirs in (merged, with_adapter.eval()):
        assert_close(theirs(input_ids=batch.tokens).logits[0], score)


@pytest.mark.parametrize("name", [GRANITE, "openai-community/gpt2"])
@pytest.mark.integration
def test_a_real_checkpoint_gives_the_same_ids_logits_and_greedy_text(name):
    source, text = Pretrained(name), "Zoë has 12 apples,\n and eats 5. How many are left?"
    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(source.folder), source.tokenizer.encode_prompt(text)
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    assert ids == tokenizer(text)["input_ids"]
    assert_same_model(source.load(), load_theirs(source.folder, dtype=torch.float32), ids, atol=1e-3)


@pytest.mark.integration
def test_granite_calls_the_calculator_through_its_own_template():
    source, question = Pretrained(GRANITE), [{"role": "user", "content": "What is 481 * 875?"}]
    template = choose_format("auto", source.tokenizer, {"calculator": calculator})
    prompt, stop_ids = template.chat.encode_prompt(question), source.tokenizer.stop_ids
    (episode,) = generate(source.load(), [prompt], [0], max_new_tokens=40, stop_ids=stop_ids, temperature=0)
    (call,) = template.calls(episode.completion)
    assert (call.name, str(calculator(**call.arguments))) == ("calculator", "420875")

    ours = prompt + episode.completion + template.reply([call._replace(result="420875")])
    turns = [{"role": "assistant", "tool_calls": as_tool_calls([call])}, {"role": "tool", "content": "420875"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder)
    theirs = tokenizer.apply_chat_template(question + turns, tools=template.chat.tools, add_generation_prompt=True)
    assert ours == theirs["input_ids"]
