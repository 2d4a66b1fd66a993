"""Matrix products and attention in 16 bits, which a CPU does slowly or not at all. As a card does, add in float32."""

import functools
import itertools

import torch
from torch import Tensor

aten = torch.ops.aten
PRODUCTS = {
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
}


def on_the_card(op, card):
    """The function that does this operation's work."""
    if op.overloadpacket in PRODUCTS:
        return functools.partial(_in_float32, op.overloadpacket)
    if op.overloadpacket in FLASH:
        if card.capability < (8, 0):
            raise card.error("FlashAttention only supports Ampere GPUs or newer")
        return FLASH[op.overloadpacket]
    return op


def _in_float32(op, *args, out=None, **kwargs):
    dtype, other = args[0].dtype, args[1].dtype
    if isinstance(args[-1], torch.dtype):  # `out_dtype`
        *args, dtype = args
    elif dtype.itemsize != 2 or dtype != other:  # PyTorch itself refuses a mixture
        return op(*args, **kwargs) if out is None else op(*args, **kwargs, out=out)
    result = op(*map(_widened, args), **{name: _widened(x) for name, x in kwargs.items()})
    if isinstance(result, tuple):
        return tuple(x.to(dtype) if x.ndim == args[0].ndim else x for x in result)  # attention's log Z stays float32
    return result.to(dtype) if out is None else out.copy_(result)


def _widened(x):
    return x.float() if isinstance(x, Tensor) else x


def flash_forward(q, k, v, *spans, **options):
    assert q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2, "FlashAttention takes only 16 bits"
    parts = [(p @ values).transpose(0, 1) for *_, values, p in _each_span(q, k, v, *spans[:6], **options)]
    log_z, unused = torch.zeros(q.shape[1], len(q)), [torch.empty(0) for _ in range(3)]
    return torch.cat(parts).to(q.dtype), log_z, *unused


def flash_backward(d_out, q, k, v, out, log_z, *spans, **options):
    d_q, d_k, d_v = (x.new_empty(x.shape) for x in (q, k, v))
    for rows, columns, queries, keys, values, p in _each_span(q, k, v, *spans[:6], **options):
        d_part = d_out[rows].float().transpose(0, 1)
        d_p = d_part @ values.mT
        d_scores = p * (d_p - (d_p * p).sum(-1, keepdim=True)) * (options.get("scale") or q.shape[-1] ** -0.5)
        d_q[rows] = (d_scores @ keys).transpose(0, 1)
        for target, per_query_head in ((d_k, d_scores.mT @ queries), (d_v, p.mT @ d_part)):
            target[columns] = per_query_head.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return d_q, d_k, d_v


def _each_span(
    q, k, v, query_edges, key_edges, longest_query, longest_key, dropout, is_causal, **options
):  # q, k, v: [tokens, heads, head_dim]
    """A span's rows of q and of k, its queries, keys and values [heads, tokens, head_dim], and its probabilities."""
    # What the real kernel takes for granted.
    assert query_edges.dtype == key_edges.dtype == torch.int32 and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert query_edges[-1] == len(q) and key_edges[-1] == len(k) and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    assert query_edges.diff().max() <= longest_query and key_edges.diff().max() <= longest_key
    assert is_causal and not dropout, "only causal attention without dropout is simulated"
    scale, window = options.get("scale") or q.shape[-1] ** -0.5, options.get("window_size_left")
    spans = (itertools.starmap(slice, itertools.pairwise(edges.tolist())) for edges in (query_edges, key_edges))
    for rows, columns in zip(*spans, strict=True):
        queries, keys, values = (x.float().transpose(0, 1) for x in (q[rows], k[columns], v[columns]))
        keys, values = (x.repeat_interleave(len(queries) // len(x), dim=0) for x in (keys, values))
        time = torch.arange(keys.shape[1])
        distance = time[-queries.shape[1] :, None] - time  # the last query lines up with the last key
        hidden = (distance < 0) | (distance > (len(time) if window in (None, -1) else window))
        p = (queries @ keys.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        yield rows, columns, queries, keys, values, p


FLASH = {aten._flash_attention_forward: flash_forward, aten._flash_attention_backward: flash_backward}
