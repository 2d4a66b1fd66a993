"""Each family does all that a Llama does. tests/parity/test_families.py compares its numbers with transformers'."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from nanorl import Config, Episode, Rollouts, Sampling, UserError, generate, play, token_logprobs
from nanorl.engine import attention, costs, decoder, fused_layers, packed_weights, paged_cache
from nanorl.families.built_in import FAMILIES
from nanorl.families.family import Family
from nanorl.pretrained import Pretrained, layout
from nanorl.run import memory
from tests.families import CONFIGS, NARROW, Turns, random_family
from tests.support import (
    CPU,
    QUICK,
    ROOT,
    assert_same_run_up_to_rounding,
    fitting,
    logits,
    resume,
    train,
    train_all,
    weights,
    write_rows,
)
from tests.test_attention import LAYOUTS, batch_of_lengths, way  # noqa: F401
from tests.test_engine import assert_same, count_passes, drawing_ahead, scheduled, with_pages_for_one_row

SHORT = {"steps": 2, "prompts_per_step": 2, "max_new_tokens": 9, "eval_problems": 1, "adam_eps": 1e-5}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {kind: random_family(root / kind, kind, **NARROW) for kind in CONFIGS}


@pytest.mark.parametrize("kind", CONFIGS)
def test_games_are_the_same_with_a_full_cache_and_with_slow_environments(kind, folders):
    net, release = Pretrained(folders[kind]).load(), paged_cache.PagedCache.release

    def games(slow=False, **settings):
        turns = [[17, 18, 1], [3, 4, 30], [2]]
        groups = [[Turns(prompt, lengths, slow) for lengths in turns] for prompt in ([5], list(range(9)))]
        return play(net, groups, [0, 1], Sampling(max_new_tokens=45, **settings))

    with scheduled(False):
        expected = games()
    with drawing_ahead():
        assert_same(games(slow=True, max_rows=4), expected)
    with with_pages_for_one_row(), mock.patch.object(paged_cache.PagedCache, "release", autospec=True) as released:
        released.side_effect = release
        assert_same(games(), expected)
    assert released.call_count > len(expected)  # some row had to give its pages back


@pytest.mark.integration  # four runs for each family
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_reward_model_becomes_a_critic_and_a_run_resumes_exactly(kind, folders, tmp_path):
    pairs = write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": f"{n}=", "chosen": "ae", "rejected": "b"} for n in range(9)]
    )
    judge = train(folders[kind], tmp_path / "judge", algo="reward", data=pairs, reward=(), steps=1, eval_problems=1)
    settings = SHORT | {"algo": "ppo", "critic": judge, "reward": [judge, QUICK["reward"]], "lr_decay": "constant"}
    whole = train(folders[kind], tmp_path / "whole", **settings)
    parts = train(folders[kind], tmp_path / "parts", **settings | {"steps": 1})
    torch.testing.assert_close(weights(resume(parts, steps=2)), weights(whole), atol=0, rtol=0)
    start = load_file(folders[kind] / "model.safetensors")
    assert [
        name for name, value in weights(whole).items() if torch.equal(value, start[name]) and "expert" not in name
    ] == []


@pytest.mark.integration
def test_two_ranks_train_as_one_does(folders, tmp_path):
    game = {"env": f"{ROOT / 'tests' / 'games.py'}:Parity", "reward": (), "max_new_tokens": 40}
    cases = {"grpo": {"kl_coef": 0.1, "activation_checkpointing": True}, "lora": game | {"lora_rank": 2, "algo": "ppo"}}
    common = SHORT | {"prompts_per_step": 3, "micro_batch_tokens": 45}
    for ranks in (1, 2):
        jobs = [
            fitting(QUICK, common | settings | {"model": folder, "out": tmp_path / f"{kind}-{case}-{ranks}"})
            for kind, folder in folders.items()
            for case, settings in cases.items()
        ]
        train_all(jobs, ranks)
    for run in tmp_path.glob("*-1"):
        assert_same_run_up_to_rounding(run, run.with_name(run.name[:-1] + "2"))


@pytest.mark.parametrize("kind", ["mistral", "qwen3_5_text"])
@pytest.mark.parametrize("layout", ["groups", "no groups", "one token each", "long and short"])
def test_the_engines_windows_and_scans_give_the_plain_gradients(kind, layout, folders, way, monkeypatch):  # noqa: F811
    net, batch = Pretrained(folders[kind]).load(torch.float64), batch_of_lengths(LAYOUTS[layout])[1:]

    def results(short_row):
        monkeypatch.setattr(attention, "SHORT_ROW", short_row)
        logp, _ = token_logprobs(net, batch)
        return logp, torch.autograd.grad(logp.square().sum(), list(net.parameters()))

    torch.testing.assert_close(results(0), results(10_000))


@pytest.mark.parametrize("kind", CONFIGS)
def test_bf16_is_close_in_the_sampler_and_the_trainer(kind, folders, monkeypatch):
    monkeypatch.setattr(attention, "SHORT_ROW", 0)
    source = Pretrained(folders[kind])
    net = source.load(torch.bfloat16)
    with scheduled():
        batch = Rollouts.of(generate(net, [list(range(50))], [0], max_new_tokens=9, stop_ids=(), samples=3), CPU)
    exact = token_logprobs(source.load(), batch)[0]
    for rounded in (batch.sampler_logp, token_logprobs(net, batch)[0]):
        assert (rounded - exact)[batch.acted].abs().mean() < 0.03


def test_gemmas_norms_keep_a_weight_that_is_too_small_to_add_to_one_in_bf16(folders):
    norm = Pretrained(folders["gemma3_text"]).load(torch.bfloat16).norm.requires_grad_(False)
    x = torch.randn(500, 24, generator=torch.Generator().manual_seed(0))
    sizes = []
    for weight in (0, 0.003):
        norm.weight.fill_(weight)
        sizes.append(norm(x).float().abs().mean())
    assert sizes[1] / sizes[0] == pytest.approx(1.003, abs=3e-4)


def test_a_groups_prompt_is_scanned_once(folders):
    net = Pretrained(folders["qwen3_5_text"]).load()
    passes = count_passes(net)
    generate(net, [list(range(200))], [0], max_new_tokens=2, stop_ids=(), samples=6, max_rows=6)
    assert passes == [199, 1, 6]


def test_gpt2_fills_its_last_position_and_refuses_a_longer_text(folders):
    net, prompts = Pretrained(folders["gpt2"]).load(), [[1] * 140, [2] * 3]
    for engine in (scheduled(False), drawing_ahead()):
        with engine:
            # The second row has more tokens left after its turn, so the first draws ahead, past the last position.
            games = [[Turns(prompt, [turn, 99])] for prompt, turn in zip(prompts, (3, 1), strict=True)]
            assert len(play(net, games, [0, 1], Sampling(max_new_tokens=11))[0].completion) == 11
            with pytest.raises(UserError, match="only 150 positions, and a text needs 151"):
                generate(net, prompts, [0, 1], max_new_tokens=12, stop_ids=())
    with pytest.raises(UserError, match="only 150 positions"):
        logits(net, [1] * 151)


def test_a_new_family_starts_on_the_plain_code(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "new", type("New", (Family,), {}))
    for kind, is_fast in (("llama", True), ("new", False)):
        net = Pretrained(random_family(tmp_path / kind, kind)).load()
        with drawing_ahead():
            taken = (
                isinstance(net.norm, fused_layers.FusedNorm),
                packed_weights.packs(net.arch, 0),
                decoder.run_ahead(net) > 1,
            )
        assert taken == (is_fast,) * 3


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_costs_that_are_read_off_the_model_are_near_the_measured_ones(kind, tmp_path):
    sizes = {
        "intermediate_size": 600,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "moe_intermediate_size": 99,
    }
    net, kept = Pretrained(random_family(tmp_path / "model", kind, **sizes)).load(torch.bfloat16), {}
    batch = Rollouts.of([Episode([group], group, [2] * 128) for group in range(2)], CPU)

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), FlopCounterMode(display=False) as counter:
        token_logprobs(net, batch)
    for parameter in net.parameters():
        kept.pop(parameter.data_ptr(), None)
    measured = sum(x.untyped_storage().nbytes() for x in kept.values())
    flops = counter.get_total_flops() - 2 * 256 * net.arch.width * net.arch.vocab
    assert 256 * sum(costs.activations(net.arch, 2)) == pytest.approx(measured, rel=0.25)
    assert costs.block_flops(net.arch, torch.arange(128).repeat(2)) == pytest.approx(flops, rel=0.15)


def test_the_states_of_qwen3_5_count_in_the_memory_estimate():
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8}
    config = sizes | {"vocab_size": 248_320, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    arch = layout.architecture(config | {"model_type": "qwen3_5_text"})  # the 0.8B model
    assert costs.state_bytes(arch) == 18 * 4 * (16 * 128 * 128 + 3 * 6144) and costs.token_numbers(arch) == 6 * 2 * 512

    def sampling(rows):
        settings = Config(prompts_per_step=32, group_size=8, max_new_tokens=8)
        phases = memory.estimate(settings, arch, device="cuda", itemsize=2, ranks=1, prompt=8, sampler_rows=rows).phases
        return phases["while sampling: KV cache and logits"]

    assert sampling(200) - sampling(100) > 100 * 2 * costs.state_bytes(arch)
