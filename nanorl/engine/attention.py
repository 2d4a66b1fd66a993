"""`Packing.attend` without its waste. That pads every row to the longest, and repeats a shared prefix's queries.

Here the flat list of tokens is cut into *spans*. A span is the run of queries that one row owns. Each query sees the
keys of its row, up to itself. FlashAttention takes spans of any lengths in one call. Where it is missing, neighbouring
spans form a *bundle*. It has one copy of all the keys that they see, and a mask that says which query sees which.

With a sliding `window`, a query sees only that many keys, its own among them.
"""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.engine import recurrent
from nanorl.engine.edits import is_edited
from nanorl.engine.self_check import SHORT_ROW, SMALL_WIDTH, falling_back, waves, with_gradients
from nanorl.model import Attend, precise
from nanorl.packing import Packing

# A bundle may compute as many hidden query-key pairs as another bundle would cost: a call, and its copy of each key.
_PAIRS_OF_A_CALL, _PAIRS_OF_A_GPU_CALL, _PAIRS_OF_A_KEY = 2**12, 2**18, 16
_LONG_SPAN = 768  # queries. Causal attention then gains by skipping blocks of hidden keys, which a mask cannot do.
_MOST_PLAIN_KEYS = 768  # with more, the scores would take more memory than the other activations


class Span(NamedTuple):
    """The queries at positions `start` to `stop - 1` of a row."""

    start: int
    stop: int

    def first_key(self, window: int | None) -> int:
        return max(0, self.start + 1 - window) if window else 0


def without_padding(packing: Packing, width: int) -> Attend:
    """It equals `packing.attend`, which is as fast for a small model's short rows on a CPU."""
    is_small = packing.tokens.is_cpu and width < SMALL_WIDTH and packing.index.shape[1] <= SHORT_ROW
    if is_small or is_edited("attention"):
        return packing.attend
    texts, lengths = packing.owners.unique_consecutive(return_counts=True)
    starts = packing.positions[lengths.cumsum(0) - lengths]
    spans = list(map(Span, starts.tolist(), (starts + lengths).tolist()))
    planned = functools.cache(functools.partial(plan, spans, packing.text_index[texts]))

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        chosen = planned(q.dtype, q.shape[-1], window)  # FSDP may compute in another dtype than the weights have
        # A key may serve hundreds of rows. Their gradients must add up in float32.
        k, v = (precise(x).index_select(0, chosen.keys).to(x.dtype) for x in (k, v))
        return chosen.attend(q, k, v)

    return recurrent.sharing_prefixes(attend, packing)


def plan(
    spans: list[Span], key_index: Tensor, dtype: torch.dtype, head_dim: int, window: int | None = None
) -> "Unpadded | Bundles":
    """`key_index` [spans, time] says where the caller keeps the key of each position.

    The result's `keys` lists the places that it needs. Its `attend` takes the spans' queries, one span after the
    other, and the keys and values from those places.
    """
    if flash_works(key_index.device, dtype, head_dim, bool(window)):
        return Unpadded(spans, key_index, window)
    return Bundles(spans, key_index, dtype, window)


class Unpadded:
    def __init__(self, spans: list[Span], key_index: Tensor, window: int | None = None) -> None:
        self.window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        queries, keys = [span.stop - span.start for span in spans], [span.stop for span in spans]
        time = torch.arange(key_index.shape[1], device=key_index.device)
        self.keys = key_index[time < key_index.new_tensor(keys)[:, None]]
        self.edges = [key_index.new_tensor([0, *itertools.accumulate(counts)]).int() for counts in (queries, keys)]
        self.longest = [max(queries), max(keys)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Its causal mask lines up the last query of a span with the last key.
        options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, **self.window}
        return torch.ops.aten._flash_attention_forward(q, k, v, *self.edges, *self.longest, **options)[0]


class Bundles:
    def __init__(self, spans: list[Span], key_index: Tensor, dtype: torch.dtype, window: int | None = None) -> None:
        device, key_index = key_index.device, key_index.cpu()
        if window:  # in pieces, the work grows with a span's length, and not with its square
            starts = [(row, start) for row, span in enumerate(spans) for start in range(*span, _LONG_SPAN)]
            key_index = key_index[[row for row, _ in starts]]
            spans = [Span(start, min(start + _LONG_SPAN, spans[row].stop)) for row, start in starts]
        call = _PAIRS_OF_A_CALL if device.type == "cpu" else _PAIRS_OF_A_GPU_CALL
        bundles = _bundled(spans, key_index, window, call)
        keys, masks = zip(*(_keys_and_mask(spans[b], key_index[b], dtype, window) for b in bundles), strict=True)
        self.keys = torch.cat(keys).to(device)
        self.masks = [None if mask is None else mask.to(device) for mask in masks]
        self.key_counts = [len(each) for each in keys]
        self.query_counts = [sum(span.stop - span.start for span in spans[bundle]) for bundle in bundles]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = q.split(self.query_counts), k.split(self.key_counts), v.split(self.key_counts)
        return torch.cat(list(map(_attend_in_bundle, *parts, self.masks)))


def _bundled(spans: list[Span], key_index: Tensor, window: int | None, pairs_of_a_call: int) -> list[slice]:
    """A span joins the bundle before it, while few of that bundle's query-key pairs are hidden."""
    in_common = [0, *(key_index[1:] == key_index[:-1]).cumprod(-1).sum(-1).tolist()]  # with the span before
    firsts: list[int] = []
    queries = keys = needed = 0
    for number, span in enumerate(spans):
        own_queries, own_keys = span.stop - span.start, span.stop - span.first_key(window)
        shared = min(in_common[number], spans[number - 1].stop, span.stop)
        queries += own_queries
        keys += min(own_keys, span.stop - shared)
        needed += own_queries * own_keys
        is_long = own_queries > _LONG_SPAN or queries - own_queries > _LONG_SPAN
        if not firsts or is_long or queries * keys - needed > pairs_of_a_call + _PAIRS_OF_A_KEY * keys:
            firsts.append(number)
            queries, keys, needed = own_queries, own_keys, own_queries * own_keys
    return [slice(*edges) for edges in itertools.pairwise([*firsts, len(spans)])]


def _keys_and_mask(
    spans: list[Span], key_index: Tensor, dtype: torch.dtype, window: int | None
) -> tuple[Tensor, Tensor | None]:
    """The places of the keys that these spans see, and what to add to the scores [queries, keys]: 0 or -inf."""
    start, stop = spans[0]
    if stop - start > max(_LONG_SPAN, start):  # such a span is alone. Queries from its row's start need no mask.
        return key_index[0, :stop], None
    first_key, start_of, stop_of = key_index.new_tensor([(span.first_key(window), *span) for span in spans]).T[
        ..., None
    ]
    time = torch.arange(key_index.shape[1], device="cpu")
    span_of_key, position = ((time >= first_key) & (time < stop_of)).nonzero(as_tuple=True)
    keys, column = key_index[span_of_key, position].unique(return_inverse=True)
    # A key that is not in a span's row counts as lying in its future.
    key_position = key_index.new_full((len(spans), len(keys)), len(time)).index_put_((span_of_key, column), position)
    span_of_query, query_position = ((time >= start_of) & (time < stop_of)).nonzero(as_tuple=True)
    age = query_position.int()[:, None] - key_position.int()[span_of_query]  # [queries, keys]
    hidden = (age < 0) | (age >= (window or len(time)))
    return keys, torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attend_in_bundle(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """q, k, v and the result are [tokens, heads, head_dim] each."""
    queries = len(q)
    if mask is None:
        q = F.pad(q, (0, 0, 0, 0, len(k) - queries, 0))
    elif q.is_cpu and q.dtype == torch.bfloat16 and len(k) <= _MOST_PLAIN_KEYS:
        return _in_plain_products(q, k, v, mask)
    if not q.is_cpu:  # with shared heads, a GPU has no memory-saving kernel but FlashAttention
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.is_cpu)
    return out[0].transpose(0, 1)[-queries:]


def _in_plain_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """On a CPU in bf16, SDPA's backward pass is slow for short rows. They can afford to keep their scores.

    bf16 would round a score of 30 by up to 0.06. But `baddbmm` adds in float32 before it rounds, and softmax ignores a
    shift. So we first find each query's top score, and then compute the scores minus that. The large ones end near 0.
    """
    (queries, heads, head_dim), kv_heads = q.shape, k.shape[1]
    q = q.transpose(0, 1).reshape(kv_heads, -1, head_dim)  # the query heads that share a key head act as more queries
    k, v = (x.transpose(0, 1).contiguous() for x in (k, v))
    mask = mask.repeat(heads // kv_heads, 1)
    with torch.no_grad():
        rough = torch.baddbmm(mask, q, k.mT, alpha=head_dim**-0.5)  # [kv_heads, queries of its heads, keys]
        shift = torch.sub(mask, rough.amax(-1, keepdim=True), out=rough)
    out = shift.baddbmm_(q, k.mT, alpha=head_dim**-0.5).softmax(-1) @ v
    return out.view(heads, queries, head_dim).transpose(0, 1)


@functools.cache
def flash_works(device: torch.device, dtype: torch.dtype, head_dim: int, windowed: bool = False) -> bool:
    if device.type != "cuda" or dtype.itemsize != 2 or head_dim % 8 or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    with falling_back("FlashAttention's kernels"):
        check_unpadded(device, dtype, head_dim, window=3 if windowed else None)
        return True
    return False


def check_unpadded(device: torch.device, dtype: torch.dtype, head_dim: int, window: int | None = None) -> None:
    """Against the bundles, forward and backward."""
    with with_gradients():
        spans, key_index = [Span(0, 5), Span(5, 9), Span(2, 3)], torch.arange(9, device=device).expand(3, 9)
        q, k, v = (waves(10, heads, head_dim, device=device, dtype=dtype).requires_grad_() for heads in (4, 2, 2))
        results = []
        for way in (Unpadded(spans, key_index, window), Bundles(spans, key_index, dtype, window)):
            out = way.attend(q, k[way.keys], v[way.keys])
            results.append([out, *torch.autograd.grad(out, (q, k, v), q.detach().cos())])
        torch.testing.assert_close(*results, atol=0.1, rtol=0.05)
