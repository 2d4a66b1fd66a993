"""From padded rows to the flat list of tokens that the model reads, and back.

The rows of a group start with the same prompt, so only the first of them sends it through the model:

    rows   P Q a b        flat   P Q a b c        index   0 1 2 3
           P Q c .                                        0 1 4 .

Here P Q is the prompt, a b and c are two completions, and . is padding.
Matrix products then see each real token once. Attention alone needs the rows, and gathers them by `index`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.rollouts import Rollouts


def unpack(x: Tensor, index: Tensor) -> Tensor:  # [tokens, heads, head_dim] -> [rows, heads, time, head_dim]
    # Unlike x[index], index_select adds up its gradient in a fixed order, so a CPU run repeats exactly.
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


class Packing:
    def __init__(self, batch: Rollouts, length: Tensor) -> None:
        """Pack the first `length` [rows] tokens of each row."""
        time = torch.arange(int(length.max()), device=length.device)
        is_leader = batch.starts_group  # [rows]
        group_of_row = is_leader.cumsum(0) - 1
        leader = is_leader.nonzero()[group_of_row, 0]  # [rows]: the first row of this row's group
        borrowed = (time < batch.prompt_length[:, None]) & ~is_leader[:, None]  # [rows, time]
        own = (time < length[:, None]) & ~borrowed
        index = own.flatten().cumsum(0).view_as(own) - 1
        # Padding points at some real token. That is harmless: it comes last, and attention only looks back.
        self.index = torch.where(borrowed, index[leader], index)  # [rows, time]
        self.rows, self.positions = own.nonzero(as_tuple=True)  # [tokens] each
        self.tokens = batch.tokens[self.rows, self.positions]

    def attend(self, layer: int, *inputs: Tensor, window: int | None = None, recurrence: Any = None) -> Tensor:
        """softmax(q k^T / sqrt(head_dim)) v, where each token sees its own row up to itself."""
        if recurrence:  # it takes the place of attention in some layers: see families/recurrence.py
            out = recurrence.from_the_start(*(unpack(x, self.index) for x in inputs))
        else:
            q, k, v = inputs
            # Shared heads are repeated: without that, a GPU has a memory-saving kernel only for half precision.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            q, k, v = (unpack(x, self.index) for x in (q, k, v))
            recent = q.new_ones(q.shape[2], q.shape[2]).tril().triu(1 - window).bool() if window else None
            out = F.scaled_dot_product_attention(q, k, v, recent, is_causal=not window)
        return out.transpose(1, 2).flatten(0, 1).index_select(0, self.rows * out.shape[2] + self.positions)
