"""Where the states of families/recurrence.py live: in training, in the plain KV cache, and in the scheduler's.

Each function here wraps an `attend`. It serves the recurrences itself, and passes attention on.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nanorl.families.recurrence import CHUNK, Recurrence
from nanorl.model import Attend, Transformer

COPIES = 3  # of a state, for each row in flight: its seat, its prompt's, and one while it waits for its environment


def recurrences(model: nn.Module) -> list[Recurrence]:
    return [layer for layer in model.modules() if isinstance(layer, Recurrence)]


def _serving(attend: Attend, serve: Callable[..., Tensor]) -> Attend:
    def either(layer: int, *inputs: Tensor, recurrence: Recurrence | None = None, **window: Any) -> Tensor:
        return serve(recurrence, *inputs) if recurrence else attend(layer, *inputs, **window)

    return either


class Runs:
    """Runs of tokens in the flat list, each from one text. They are scanned side by side, a chunk at a time.

    The longest come first, and a run drops out when it ends. So none has more than one chunk of padding.
    """

    def __init__(self, firsts: Sequence[int], lengths: Sequence[int], device: torch.device) -> None:
        length, order = torch.tensor(lengths, device="cpu").sort(descending=True, stable=True)
        first = torch.tensor(firsts, device="cpu")[order]
        places, is_real, self.lengths = [], [], []
        for start in range(0, max(lengths), CHUNK):
            left = (length[length > start] - start).clamp(max=CHUNK)[:, None]  # [runs that reach this chunk, 1]
            time = torch.arange(int(left.max()), device="cpu")
            places.append((first[: len(left), None] + start + time.minimum(left - 1)).flatten())
            is_real.append((time < left).flatten())
            self.lengths.append(left[:, 0].to(device))
        self.sizes = [len(each) for each in places]
        place, real = torch.cat(places), torch.cat(is_real).nonzero()[:, 0]
        self.places, self.flat_order = place.to(device), real[place[real].argsort()].to(device)
        self.order, self.given_order = order.to(device), order.argsort().to(device)

    @staticmethod
    def end_to_end(lengths: list[int], device: torch.device) -> "Runs":
        return Runs([0, *itertools.accumulate(lengths[:-1])], lengths, device)

    def scan(self, recurrence: Recurrence, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """From a `state` for each run: the outputs of the runs' tokens in their flat order, and each last state."""
        state, outputs, ended = state.index_select(0, self.order), [], []
        chunks = zip(*(x.index_select(0, self.places).split(self.sizes) for x in inputs), strict=True)
        for length, chunk in zip(self.lengths, chunks, strict=True):
            if len(length) < len(state):
                state, done = state.split([len(length), len(state) - len(length)])
                ended.append(done)
            rows = (x.unflatten(0, (len(length), -1)).transpose(1, 2).contiguous() for x in chunk)
            out, state = recurrence.scan(state, length, *rows)
            outputs.append(out.transpose(1, 2).flatten(0, 1))
        last = torch.cat([state, *reversed(ended)]).index_select(0, self.given_order)
        return torch.cat(outputs).index_select(0, self.flat_order), last


def sharing_prompts(attend: Attend, spans: Sequence[tuple[int, int]]) -> Attend:
    """For training, on the spans of attention.py. A span that starts within a row follows the last shared prompt."""

    @functools.cache
    def planned(device: torch.device) -> tuple[Runs, Runs | None, Tensor, Tensor]:
        start, stop = torch.tensor(spans, device="cpu").T
        length, opens = stop - start, start == 0
        first = length.cumsum(0) - length
        openers = Runs(first[opens].tolist(), length[opens].tolist(), device)
        followers = None if opens.all() else Runs(first[~opens].tolist(), length[~opens].tolist(), device)
        flat_order = (~opens).repeat_interleave(length).argsort(stable=True).argsort()
        return openers, followers, (opens.cumsum(0) - 1)[~opens].to(device), flat_order.to(device)

    def serve(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        openers, followers, opener_of_follower, flat_order = planned(inputs[0].device)
        out, state = openers.scan(recurrence, recurrence.blank(len(openers.order), inputs[0]), *inputs)
        if followers is None:
            return out
        rest, _ = followers.scan(recurrence, state.index_select(0, opener_of_follower), *inputs)
        return torch.cat([out, rest]).index_select(0, flat_order)

    return _serving(attend, serve)


class States:
    """The states of the rows that are being decoded. Those rows come first, so that a step updates them in place."""

    def __init__(self, model: Transformer, rows: int) -> None:
        self.memory = [layer.blank(rows, model.norm.weight) for layer in recurrences(model)]

    def prefilling(self, attend: Attend, lengths: Tensor, text_of_row: Tensor) -> Attend:
        """For whole texts, end to end. Each row gets a copy of its text's last state."""
        if not self.memory:
            return attend
        runs = Runs.end_to_end(lengths.tolist(), lengths.device)

        def serve(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
            out, state = runs.scan(recurrence, recurrence.blank(len(lengths), inputs[0]), *inputs)
            self.memory[recurrence.layer][: len(text_of_row)] = state[text_of_row]
            return out

        return _serving(attend, serve)

    def stepping(self, attend: Attend) -> Attend:
        def serve(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
            return recurrence.step(self.memory[recurrence.layer][: len(inputs[0])], *inputs)

        return _serving(attend, serve) if self.memory else attend

    def move(self, row: int, to: int) -> None:
        for states in self.memory:
            states[to] = states[row]


@dataclass(eq=False)
class TextState:
    """One text's states, by layer. They are in its seat if it has one, or else its own, or else its prompt's."""

    of_prompt: dict[int, Tensor] = field(default_factory=dict)  # the rows of a group share this
    own: dict[int, Tensor] = field(default_factory=dict)
    seat: int | None = None

    def get(self, layer: int, blank: Tensor) -> Tensor:
        return self.own.get(layer, self.of_prompt.get(layer, blank))

    def share(self) -> None:
        """The text has been read to the end of its prompt."""
        self.of_prompt.update(self.own)
        self.own = {}


class Seats(States):
    """`States` for rows that come and go. A text has a *seat*, a row of the memory, while it is being decoded."""

    def __init__(self, model: Transformer, rows: int) -> None:
        super().__init__(model, rows)
        self.seated: dict[int, TextState] = {}

    def seat(self, texts: list[TextState]) -> list[int]:
        """Give the first seats to these texts, and move as few as possible. Returns their indices, by seat."""
        if not self.memory:
            return list(range(len(texts)))
        wanted = set(texts)
        for seat, text in list(self.seated.items()):
            if text not in wanted or seat >= len(texts):
                self._stand_up(text)
        free = [seat for seat in range(len(texts)) if seat not in self.seated]
        for text, seat in zip([text for text in texts if text.seat is None], free, strict=True):
            for layer, states in enumerate(self.memory):
                states[seat] = text.get(layer, states.new_zeros(()))
            self.seated[seat], text.seat, text.own = text, seat, {}
        return sorted(range(len(texts)), key=lambda index: texts[index].seat or 0)

    def _stand_up(self, text: TextState) -> None:
        if text.seat is not None:
            text.own = {layer: states[text.seat].clone() for layer, states in enumerate(self.memory)}
            del self.seated[text.seat]
            text.seat = None

    def release(self, text: TextState) -> None:
        if text.seat is not None:
            del self.seated[text.seat]
        text.of_prompt, text.own, text.seat = {}, {}, None

    def reading(self, attend: Attend, texts: list[TextState], lengths: list[int]) -> Attend:
        """For the next `lengths` tokens of these texts, end to end."""
        if not self.memory:
            return attend
        runs = Runs.end_to_end(lengths, self.memory[0].device)
        for text in texts:
            self._stand_up(text)

        def serve(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
            blank = recurrence.blank(1, inputs[0])[0]
            before = torch.stack([text.get(recurrence.layer, blank) for text in texts])
            out, after = runs.scan(recurrence, before, *inputs)
            for text, state in zip(texts, after, strict=True):
                text.own[recurrence.layer] = state.clone()  # a view would keep all the others' alive
            return out

        return _serving(attend, serve)
