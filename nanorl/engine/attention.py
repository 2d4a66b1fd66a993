"""`Packing.attend` without its waste. That pads every row to the longest, and repeats a shared prompt's queries.

Here the flat list of tokens is cut into *spans*. A span is a run of queries from one row, such as a prompt or a
completion. Each query sees the keys of its row, up to itself. FlashAttention takes spans of any lengths in one call.
Where it is missing, spans of similar lengths share a *bucket*, and are padded only to the longest in it.

With a sliding `window`, a query sees only that many keys, its own among them.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.engine import recurrent
from nanorl.engine.edits import is_edited
from nanorl.engine.self_check import SHORT_ROW, SMALL_WIDTH, falling_back, waves, with_gradients
from nanorl.model import Attend
from nanorl.packing import Packing

_PADDING = 1 / 8  # what a bucket may add to the query-key pairs that its spans need
_PAIRS_OF_A_CALL = 4096  # and this many more, because another bucket would cost as much
_CAUSAL_BLOCK = 512  # causal attention skips hidden keys in blocks of this size, which a mask cannot do
_LONGEST_PLAIN = 512  # tokens. The scores of a longer row would take more memory than its other activations.


class Span(NamedTuple):
    """The queries at positions `start` to `stop - 1` of a row."""

    start: int
    stop: int

    @property
    def pairs(self) -> int:
        """Of a query and a key that it sees."""
        return (self.stop - self.start) * (self.stop + self.start + 1) // 2


def without_padding(packing: Packing, prompt_length: Tensor, width: int) -> Attend:
    """It equals `packing.attend`, which is as fast for a small model's short rows on a CPU."""
    is_small = packing.tokens.is_cpu and width < SMALL_WIDTH and packing.index.shape[1] <= SHORT_ROW
    if is_small or is_edited("attention"):
        return packing.attend
    # A prompt that the next row shares is a span of its own, so that the group's completions can share a bucket.
    first_token = packing.index[:, 0]
    is_shared = F.pad(first_token[1:] == first_token[:-1], (0, 1))  # [rows]
    after_prompt = packing.positions >= (prompt_length * is_shared)[packing.rows]  # [tokens]
    _, lengths = (2 * packing.rows + after_prompt).unique_consecutive(return_counts=True)
    firsts = lengths.cumsum(0) - lengths
    starts = packing.positions[firsts]
    spans = list(map(Span, starts.tolist(), (starts + lengths).tolist()))
    key_index = packing.index[packing.rows[firsts]]
    planned = functools.cache(functools.partial(plan, spans, key_index))

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        chosen = planned(q.dtype, q.shape[-1], window)  # FSDP may compute in another dtype than the weights have
        return chosen.attend(q, k.index_select(0, chosen.keys), v.index_select(0, chosen.keys))

    return recurrent.sharing_prompts(attend, spans)


def plan(
    spans: list[Span], key_index: Tensor, dtype: torch.dtype, head_dim: int, window: int | None = None
) -> "Unpadded | Buckets":
    """`key_index` [spans, time] says where the caller keeps the key of each position.

    The result's `keys` lists the places that it needs. Its `attend` takes the spans' queries, one span after the
    other, and the keys and values from those places.
    """
    if flash_works(key_index.device, dtype, head_dim, bool(window)):
        return Unpadded(spans, key_index, window)
    return Buckets(spans, key_index, window)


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


@dataclass
class _Bucket:
    members: list[int]  # indices of spans
    padded: Span  # it covers them all
    needed_pairs: int


def _fill_buckets(spans: list[Span]) -> list[_Bucket]:
    """Longest first, each span joins the first bucket that then has little padding."""
    buckets: list[_Bucket] = []
    for index, span in sorted(enumerate(spans), key=lambda numbered: -numbered[1].stop):
        for bucket in buckets:
            padded = Span(min(span.start, bucket.padded.start), bucket.padded.stop)
            needed_pairs = bucket.needed_pairs + span.pairs
            if (len(bucket.members) + 1) * padded.pairs <= (1 + _PADDING) * needed_pairs + _PAIRS_OF_A_CALL:
                bucket.members.append(index)
                bucket.padded, bucket.needed_pairs = padded, needed_pairs
                break
        else:
            buckets.append(_Bucket([index], span, span.pairs))
    for bucket in buckets:
        start, stop = bucket.padded
        if stop > max(_CAUSAL_BLOCK, 2 * start):  # a few more queries cost less than a mask would
            bucket.padded = Span(0, stop)
    return buckets


class Buckets:
    def __init__(self, spans: list[Span], key_index: Tensor, window: int | None = None) -> None:
        self.window = window
        self.buckets = _fill_buckets(spans)
        firsts = [0, *itertools.accumulate(span.stop - span.start for span in spans)]  # in the flat list of queries
        table = [(i, firsts[i], *spans[i], *bucket.padded) for bucket in self.buckets for i in bucket.members]
        order, first, start, stop, padded_start, padded_stop = key_index.new_tensor(table).T[..., None]  # [spans, 1]
        time = torch.arange(key_index.shape[1], device=key_index.device)
        is_key = time < padded_stop  # [spans, time]
        is_query = is_key & (time >= padded_start)
        # Padding repeats the nearest real token. No real query sees it, and its own result is dropped.
        self.keys = key_index[order, time.minimum(stop - 1)][is_key]
        self.queries = (first + time.clamp(start, stop - 1) - start)[is_query]
        real = ((time >= start) & (time < stop))[is_query].nonzero()[:, 0]
        self.flat_order = real[self.queries[real].argsort()]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        query_counts = [len(b.members) * (b.padded.stop - b.padded.start) for b in self.buckets]
        key_counts = [len(b.members) * b.padded.stop for b in self.buckets]
        queries = q.index_select(0, self.queries).split(query_counts)
        in_bucket = functools.partial(_attend_in_bucket, window=self.window)
        results = map(in_bucket, self.buckets, queries, k.split(key_counts), v.split(key_counts))
        return torch.cat(list(results)).index_select(0, self.flat_order)


def _attend_in_bucket(bucket: _Bucket, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """q, k, v and the result are [tokens, heads, head_dim] each."""
    start, stop = bucket.padded
    if q.is_cpu and q.dtype == torch.bfloat16 and stop <= _LONGEST_PLAIN:
        return _in_plain_products(bucket.padded, q, k, v, window)
    if not q.is_cpu:  # with shared heads, a GPU has no memory-saving kernel but FlashAttention
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.unflatten(0, (len(bucket.members), -1)).transpose(1, 2) for x in (q, k, v))
    if window and window < stop:
        out = _in_window(bucket.padded, q, k, v, window)
    else:
        visible = q.new_ones(stop - start, stop, dtype=torch.bool).tril(start) if start else None
        out = F.scaled_dot_product_attention(q, k, v, visible, is_causal=not start, enable_gqa=q.is_cpu)
    return out.transpose(1, 2).flatten(0, 1)


def _in_window(span: Span, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:  # [rows, heads, time, head_dim]
    """Each block of queries gets only the keys that it can see, so the work grows with the length, not its square."""
    results = []
    for start, queries in zip(range(*span, _CAUSAL_BLOCK), q.split(_CAUSAL_BLOCK, dim=2), strict=True):
        first, stop = max(0, start + 1 - window), start + queries.shape[2]
        own_key = start - first  # of the block's first query
        visible = q.new_ones(stop - start, stop - first, dtype=torch.bool).tril(own_key).triu(own_key + 1 - window)
        keys, values = k[:, :, first:stop], v[:, :, first:stop]
        results.append(F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=q.is_cpu))
    return torch.cat(results, dim=2)


def _in_plain_products(span: Span, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """On a CPU in bf16, SDPA's backward pass is slow for short rows. They can afford to keep their scores.

    bf16 would round a score of 30 by up to 0.06. But `baddbmm` adds in float32 before it rounds, and softmax ignores a
    shift. So we first find each query's top score, and then compute the scores minus that. The large ones end near 0.
    """
    queries, (_, kv_heads, head_dim) = span.stop - span.start, k.shape
    sharing = q.shape[1] // kv_heads  # the query heads that share a key head act as more queries to it
    q = q.reshape(-1, queries, kv_heads, sharing * head_dim).transpose(1, 2).reshape(-1, queries * sharing, head_dim)
    k, v = (x.unflatten(0, (-1, span.stop)).transpose(1, 2).flatten(0, 1) for x in (k, v))  # [batch, keys, head_dim]
    hidden = q.new_full((queries, span.stop), -torch.inf)
    mask = hidden.triu(span.start + 1) + hidden.tril(span.start - window) if window else hidden.triu(span.start + 1)
    mask = mask.repeat_interleave(sharing, dim=0)
    with torch.no_grad():
        rough = torch.baddbmm(mask, q, k.mT, alpha=head_dim**-0.5)  # [batch, queries * sharing, keys]
        shift = torch.sub(mask, rough.amax(-1, keepdim=True), out=rough)
    out = shift.baddbmm_(q, k.mT, alpha=head_dim**-0.5).softmax(-1) @ v
    return out.view(-1, kv_heads, queries, sharing * head_dim).transpose(1, 2).reshape(-1, kv_heads * sharing, head_dim)


@functools.cache
def flash_works(device: torch.device, dtype: torch.dtype, head_dim: int, windowed: bool = False) -> bool:
    if device.type != "cuda" or dtype.itemsize != 2 or head_dim % 8 or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    with falling_back("FlashAttention's kernels"):
        check_unpadded(device, dtype, head_dim, window=3 if windowed else None)
        return True
    return False


def check_unpadded(device: torch.device, dtype: torch.dtype, head_dim: int, window: int | None = None) -> None:
    """Against the buckets, forward and backward."""
    with with_gradients():
        spans, key_index = [Span(0, 5), Span(5, 9), Span(2, 3)], torch.arange(9, device=device).expand(3, 9)
        q, k, v = (waves(10, heads, head_dim, device=device, dtype=dtype).requires_grad_() for heads in (4, 2, 2))
        results = []
        for way in (Unpadded(spans, key_index, window), Buckets(spans, key_index, window)):
            out = way.attend(q, k[way.keys], v[way.keys])
            results.append([out, *torch.autograd.grad(out, (q, k, v), q.detach().cos())])
        torch.testing.assert_close(*results, atol=0.1, rtol=0.05)
