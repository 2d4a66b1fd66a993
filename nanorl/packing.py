"""From padded rows to the flat list of tokens that the model reads, and back.

A token's hidden state depends only on the tokens up to it. So where rows start alike, that prefix is computed once.
Each row borrows its longest common prefix with an earlier row, and owns the rest:

    rows   P Q a b        flat   P Q a b c R d        index   0 1 2 3
           P Q c .                                            0 1 4 .
           P R d .                                            0 5 6 .

A dot is padding. Matrix products see only the flat list. Attention alone needs the rows, and gathers them by `index`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorl.rollouts import Rollouts


def unpack(x: Tensor, index: Tensor) -> Tensor:  # [tokens, heads, head_dim] -> [rows, heads, time, head_dim]
    # Unlike x[index], index_select adds up its gradient in a fixed order, so a CPU run repeats exactly.
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


class Packing:
    def __init__(self, batch: Rollouts, length: Tensor) -> None:
        """Pack the first `length` [rows] tokens of each row."""
        time = torch.arange(int(length.max()), device=length.device)
        padded = batch.tokens[:, time].where(time < length[:, None], -1)
        # The distinct rows, sorted. No earlier text then shares more with a text than the one just above it.
        texts, text_of_row = padded.unique(dim=0, return_inverse=True)
        differs = texts != F.pad(texts, (0, 0, 1, -1), value=-1)  # [texts, time]: from the text above
        own = (differs.cumsum(-1) > 0) & (texts >= 0)
        place = own.flatten().cumsum(0).view_as(own) - 1
        # A borrowed token has the place of the nearest own one above it. So has padding, which no real token sees.
        self.text_index = (place * own).cummax(0).values  # [texts, time]
        self.index = self.text_index[text_of_row]  # [rows, time]
        self.owners, self.positions = own.nonzero(as_tuple=True)  # [tokens] each
        self.tokens = texts[self.owners, self.positions]

    def attend(self, layer: int, *inputs: Tensor, window: int = 0, recurrence: nn.Module | None = None) -> Tensor:
        """softmax(q k^T / sqrt(head_dim)) v, where each token sees its row up to itself, or the last `window` ones."""
        if recurrence:  # it takes the place of attention in some layers: see families/recurrence.py
            out = recurrence(*(unpack(x, self.text_index) for x in inputs))
        else:
            q, k, v = inputs
            # Shared heads are repeated: without that, a GPU has a memory-saving kernel only for half precision.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            q, k, v = (unpack(x, self.text_index) for x in (q, k, v))
            recent = q.new_ones(q.shape[2], q.shape[2]).tril().triu(1 - window).bool() if window else None
            out = F.scaled_dot_product_attention(q, k, v, recent, is_causal=not window)
        return out.transpose(1, 2).flatten(0, 1).index_select(0, self.owners * out.shape[2] + self.positions)
