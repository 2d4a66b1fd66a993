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
from nanorl.packing import Packing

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


class Tree:
    """A `Packing`, cut into runs wherever rows part or end. Each run goes on from the last state of its parent run.

    The runs are scanned level by level. Those that nothing follows are the long ones, so they all wait for the last.
    """

    def __init__(self, packing: Packing) -> None:
        device = packing.tokens.device
        is_first = packing.owners != packing.owners.roll(1)  # [tokens]: of those that its text owns
        before = packing.text_index[packing.owners, packing.positions - 1].where(packing.positions > 0, -1)
        edges = sorted({0, len(before), *is_first.nonzero()[:, 0].tolist(), *(before[is_first] + 1).tolist()})
        self.run_ending_at = {stop - 1: run for run, stop in enumerate(edges[1:])}
        parents = [self.run_ending_at.get(token) for token in before[edges[:-1]].tolist()]
        depths: list[int] = []
        for parent in parents:
            depths.append(0 if parent is None else depths[parent] + 1)
        followed = set(parents)
        level_of = [depth if run in followed else len(parents) for run, depth in enumerate(depths)]
        order = sorted(range(len(parents)), key=level_of.__getitem__)
        self.state_of = {run: number for number, run in enumerate([None, *order])}  # state 0 is blank
        self.levels = []
        for _, members in itertools.groupby(order, level_of.__getitem__):
            runs = [(edges[run], edges[run + 1] - edges[run], self.state_of[parents[run]]) for run in members]
            firsts, lengths, states = zip(*runs, strict=True)
            self.levels.append((Runs(firsts, lengths, device), torch.tensor(states, device=device)))
        scanned = [token for run in order for token in range(edges[run], edges[run + 1])]
        self.flat_order = torch.tensor(scanned, device=device).argsort()

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' outputs, and the states that `state_of` numbers."""
        states, outputs = recurrence.blank(1, inputs[0]), []
        for runs, parents in self.levels:
            out, last = runs.scan(recurrence, states.index_select(0, parents), *inputs)
            states = torch.cat([states, last])
            outputs.append(out)
        return torch.cat(outputs).index_select(0, self.flat_order), states


def sharing_prefixes(attend: Attend, packing: Packing) -> Attend:
    """For training."""
    tree = functools.cache(lambda: Tree(packing))  # most models never need it
    return _serving(attend, lambda recurrence, *inputs: tree().scan(recurrence, *inputs)[0])


class States:
    """The states of the rows that are being decoded. Those rows come first, so that a step updates them in place."""

    def __init__(self, model: Transformer, rows: int) -> None:
        self.memory = [layer.blank(rows, model.norm.weight) for layer in recurrences(model)]

    def prefilling(self, attend: Attend, packing: Packing, last_tokens: Tensor) -> Attend:
        """Each row gets a copy of the state after its last token."""
        if not self.memory:
            return attend
        tree = Tree(packing)
        state_of_row = [tree.state_of[tree.run_ending_at[token]] for token in last_tokens.tolist()]

        def serve(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
            out, states = tree.scan(recurrence, *inputs)
            self.memory[recurrence.layer][: len(state_of_row)] = states[state_of_row]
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
    """One text's states, by layer: in its seat, if it has one. Stored ones never change, so they are shared."""

    stored: dict[int, Tensor] = field(default_factory=dict)
    seat: int | None = None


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
                states[seat] = text.stored.get(layer, 0)
            self.seated[seat], text.seat, text.stored = text, seat, {}
        return sorted(range(len(texts)), key=lambda index: texts[index].seat or 0)

    def _stand_up(self, text: TextState) -> None:
        self.copy(text, to=text)

    def copy(self, text: TextState, to: TextState) -> None:
        stored = dict(text.stored)
        if text.seat is not None:
            stored = {layer: states[text.seat].clone() for layer, states in enumerate(self.memory)}
        self.release(to)
        to.stored = stored

    def release(self, text: TextState) -> None:
        if text.seat is not None:
            del self.seated[text.seat]
        text.stored, text.seat = {}, None

    def reading(self, attend: Attend, texts: list[TextState], lengths: list[int]) -> Attend:
        """For the next `lengths` tokens of these texts, end to end."""
        if not self.memory:
            return attend
        runs = Runs([0, *itertools.accumulate(lengths[:-1])], lengths, self.memory[0].device)
        for text in texts:
            self._stand_up(text)

        def serve(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
            blank = recurrence.blank(1, inputs[0])[0]
            before = torch.stack([text.stored.get(recurrence.layer, blank) for text in texts])
            out, after = runs.scan(recurrence, before, *inputs)
            for text, state in zip(texts, after, strict=True):
                text.stored[recurrence.layer] = state.clone()  # a view would keep all the others' alive
            return out

        return _serving(attend, serve)
