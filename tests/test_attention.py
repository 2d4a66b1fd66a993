"""The engine's attention gives the plain one's results, and a long row makes no work for the short ones."""

import itertools
from random import Random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from nanorl.engine import attention, scheduler
from nanorl.engine.attention import Bundles, Span, Unpadded
from nanorl.engine.placement import build
from nanorl.logprobs import sequence_scores, token_logprobs
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Episode, Rollouts
from nanorl.run.models import with_scalar_head
from nanorl.sampler import generate
from tests.support import CPU

LAYOUTS = {  # each group's prompt length, and its completions' lengths
    "groups": [(1, [1, 1, 5]), (9, [3, 12, 1, 7]), (30, [2, 2])],
    "no groups": [(4, [3]), (40, [1]), (2, [25])],
    "one token each": [(3, [1, 1]), (1, [1, 1])],
    "long and short": [(20, [600, 580, 3]), (700, [4, 5]), (3, [2, 9])],
}


def batch_of_lengths(layout):
    random, episodes = Random(0), []
    for group, (prompt_length, lengths) in enumerate(layout):
        prompt = random.choices(range(257), k=prompt_length)
        episodes += [Episode(prompt, group, random.choices(range(257), k=length)) for length in lengths]
    return Rollouts.of(episodes, CPU)


def flash_as_documented(q, k, v, query_edges, key_edges, longest_query, longest_key, *, is_causal, **options):
    """What FlashAttention computes for texts of several lengths. Its causal mask ends in the lower right corner."""
    assert is_causal and (longest_query, longest_key) == (query_edges.diff().max(), key_edges.diff().max())
    results = []
    for text in zip(
        q.split(query_edges.diff().tolist()), *(x.split(key_edges.diff().tolist()) for x in (k, v)), strict=True
    ):
        queries, keys = len(text[0]), len(text[1])
        visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        visible = visible.triu(keys - queries - options.get("window_size_left", keys))
        out = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in text), visible, enable_gqa=True)
        results.append(out.transpose(0, 1))
    return (torch.cat(results),)


@pytest.fixture(params=["bundles", "flash"])
def way(request, monkeypatch):
    if request.param == "flash":
        monkeypatch.setattr(attention, "flash_works", lambda *_: True)
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_as_documented)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_log_probs_scores_and_gradients_are_those_of_plain_attention(model, way, layout, monkeypatch):
    source, batch = Pretrained(model), batch_of_lengths(LAYOUTS[layout])[1:]  # it starts within a group
    net, judge = source.load(torch.float64), build(*with_scalar_head(source.arch, source.weight, 1), CPU, torch.float64)

    def results():
        logp, entropy = token_logprobs(net, batch)
        gradients = torch.autograd.grad((logp + entropy).square().sum(), list(net.parameters()))
        return logp, gradients, sequence_scores(judge, batch)

    monkeypatch.setattr(attention, "SHORT_ROW", 10_000)
    expected = results()
    monkeypatch.setattr(attention, "SHORT_ROW", 0)
    monkeypatch.setattr("nanorl.packing.F", SimpleNamespace(pad=F.pad))  # so that the plain attention cannot run
    torch.testing.assert_close(results(), expected)


def test_the_sampler_reads_prompts_of_any_lengths_together(model, way):
    net = Pretrained(model).load()
    episodes = generate(net, [[7] * 200, [1], [2, 3] * 17], range(3), max_new_tokens=3, stop_ids=(), samples=2)
    batch = Rollouts.of(episodes, CPU)
    torch.testing.assert_close(batch.sampler_logp, token_logprobs(net, batch)[0])


@pytest.mark.parametrize("phase", ["prefill", "update"])
def test_one_long_row_among_short_ones_costs_what_the_two_kinds_cost_apart(model, phase, monkeypatch):
    net, sdpa, pairs = Pretrained(model).load(), F.scaled_dot_product_attention, []

    def counted(q, k, *others, **options):
        pairs.append(len(q) * q.shape[2] * k.shape[2])
        return sdpa(q, k, *others, **options)

    def cost(lengths):
        pairs.clear()
        if phase == "prefill":
            generate(
                net, [[row] * length for row, length in enumerate(lengths)], range(64), max_new_tokens=1, stop_ids=()
            )
        else:
            token_logprobs(net, batch_of_lengths([(length, [4]) for length in lengths]))
        return sum(pairs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counted)
    monkeypatch.setattr(attention, "SHORT_ROW", 0)  # so that the short rows take the same way alone
    monkeypatch.setattr(scheduler, "SHORT_ROW", 0)
    short = [20] * 63
    assert 0 < cost([*short[:30], 2000, *short[30:]]) <= 1.01 * (cost([2000]) + cost(short))


def test_rows_with_a_long_prefix_share_its_keys_and_compute_few_hidden_pairs():
    spans = [Span(0, 410)] + [Span(400, 410)] * 99
    key_index = torch.arange(100 * 410).view(100, 410)
    key_index[:, :400] = key_index[0, :400]
    bundles = Bundles(spans, key_index, torch.float32)
    assert len(bundles.keys) < 100 * 410 / 8
    assert sum(mask.numel() for mask in bundles.masks) < 1.3 * sum((stop - start) * stop for start, stop in spans)


@pytest.mark.parametrize("one_dnn", [True, False])
def test_large_scores_keep_their_precision_in_bf16(one_dnn, monkeypatch):
    """The scores reach about 60. Rounded to bf16 as they are, they would put an error of 2% into the result."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", one_dnn)
    spans, generator = [Span(0, 20), Span(20, 60), Span(20, 59)], torch.Generator()
    q, k, v = (3 * torch.randn(99, heads, 64, generator=generator).bfloat16() + 2 for heads in (6, 2, 2))

    def results(dtype):
        plan = Bundles(spans, torch.arange(60).expand(3, 60), dtype)
        query, key, value = inputs = [x.to(dtype, copy=True).requires_grad_() for x in (q, k, v)]
        out = plan.attend(query, key[plan.keys], value[plan.keys])
        return out, *torch.autograd.grad(out, inputs, q.cos().to(dtype))

    for rounded, exact in zip(results(torch.bfloat16), results(torch.float64), strict=True):
        assert (rounded - exact).norm() < 0.01 * exact.norm()


def test_torch_takes_our_call_of_flash_attention_and_has_its_gradient():
    """On `meta`, which checks the arguments and computes only shapes."""
    plan = Unpadded([Span(0, 5), Span(5, 9)], torch.arange(9).expand(2, 9))
    plan.edges = [edges.to("meta") for edges in plan.edges]
    q, k = (torch.empty(n, heads, 64, dtype=torch.bfloat16, device="meta") for n, heads in ((9, 4), (14, 2)))
    out = plan.attend(q.requires_grad_(), k, k)
    assert out.shape == q.shape and "FlashAttention" in out.grad_fn.name()


@pytest.mark.parametrize("where", ["inference", "checkpoint"])
def test_flash_attention_checks_itself_wherever_it_is_first_used_and_notices_a_wrong_mask(where, monkeypatch):
    def checked(x):
        attention.check_unpadded(CPU, torch.bfloat16, 64)
        return x.sin()

    def first_use():
        if where == "checkpoint":
            checkpoint(checked, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
        else:
            torch.inference_mode()(checked)(torch.ones(1))

    def upper_left(q, k, v, query_edges, key_edges, *others, **options):
        kept = [range(key, key + count) for key, count in zip(key_edges, query_edges.diff(), strict=False)]
        first = list(itertools.chain(*kept))
        return flash_as_documented(q, k[first], v[first], query_edges, query_edges, 5, 5, **options)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_as_documented)
    first_use()
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", upper_left)
    with pytest.raises(AssertionError, match="not close"):
        first_use()
