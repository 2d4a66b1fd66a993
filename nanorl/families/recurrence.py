"""Layers that keep a *state* of fixed size for each text, where attention keeps every token's key and value.

A token's output depends only on its own inputs and on the state, which it then updates. So a long text costs no more
for each token than a short one. The model reads a flat list of tokens, so only the caller's `attend` knows which token
follows which. A recurrence therefore hands itself to `attend`, which finds each text's state and calls it back.
"""

import torch
from torch import Tensor, nn

from nanorl.model import Attend, precise

CHUNK = 64  # the tokens of a text that `scan` takes at once


class Recurrence(nn.Module):
    layer: int  # its place in a cache
    state_shape: tuple[int, ...]  # for one text. A state starts at zero, and is at least float32.
    kept: int  # about how many float32 numbers it keeps of each token, for the backward pass

    def forward(self, attend: Attend, *inputs: Tensor) -> Tensor:  # [tokens, heads, features] each
        return attend(self.layer, *inputs, recurrence=self)

    def scan(self, state: Tensor, length: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs for a chunk of each row, and the new state after the row's first `length` [rows] tokens.

        The inputs and the outputs are [rows, heads, time, features].
        """
        raise NotImplementedError

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:  # [rows, heads, features] each
        """One token of each row, while sampling. It changes the state in place."""
        length = torch.ones(len(state), dtype=torch.long, device=state.device)
        out, state[:] = self.scan(state, length, *(x[:, :, None] for x in inputs))
        return out[:, :, 0]

    def blank(self, rows: int, like: Tensor) -> Tensor:
        return like.new_zeros(rows, *self.state_shape, dtype=torch.promote_types(like.dtype, torch.float32))

    def from_the_start(self, *inputs: Tensor) -> Tensor:  # [rows, heads, time, features] each
        state, outputs = self.blank(len(inputs[0]), inputs[0]), []
        for chunk in zip(*(x.split(CHUNK, dim=2) for x in inputs), strict=True):
            out, state = self.scan(state, torch.full((len(state),), chunk[0].shape[2], device=state.device), *chunk)
            outputs.append(out)
        return torch.cat(outputs, dim=2)


class ShortConvolution(Recurrence):
    """y[t] = sum over j of w[j] x[t - taps + 1 + j], for each feature on its own. The state is the last few inputs."""

    def __init__(self, features: int, taps: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((features, 1, taps), 1 / taps))
        self.bias = nn.Parameter(torch.zeros(features)) if bias else None
        self.state_shape, self.kept = (taps - 1, features), features

    def scan(self, state: Tensor, length: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (x,), (earlier, features) = inputs, self.state_shape  # x: [rows, 1, time, features]
        joined = torch.cat([state, x[:, 0]], dim=1)  # [rows, earlier + time, features]
        taps = precise(self.weight[:, 0].T).contiguous()
        y = joined.new_zeros(()) if self.bias is None else precise(self.bias)
        for j, tap in enumerate(taps):
            y = torch.addcmul(y, tap, joined[:, j : j + x.shape[2]])
        last = length[:, None, None] + torch.arange(earlier, device=x.device)[:, None]
        return y[:, None].to(x.dtype), joined.gather(1, last.expand(-1, -1, features))
