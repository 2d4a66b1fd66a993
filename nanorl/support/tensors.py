"""From Python's lists to padded tensors, and cutting and joining what a batch holds for each of its rows."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanorl.support.console import UserError, brief


def flat(lists: Iterable[Sequence[float]], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One list after the other. NumPy reads Python's numbers several times as fast as torch does."""
    numbers = np.concatenate([np.asarray(each, np.float64 if dtype.is_floating_point else np.int64) for each in lists])
    return torch.from_numpy(numbers).to(device, dtype)


def spread(lists: Iterable[list[Any]], where: Tensor, dtype: torch.dtype) -> Tensor:  # -> [rows, time]
    """Each row's numbers go, in order, where that row of `where` is True. The rest is 0."""
    padded = torch.zeros_like(where, dtype=dtype)
    padded[where] = flat(lists, dtype, where.device)
    return padded


def cells(positions: Sequence[Collection[int]], prompt_length: Tensor) -> tuple[Tensor, Tensor]:
    """From each row's positions in its completion, to an index for a [rows, time] tensor."""
    rows = flat(([row] * len(each) for row, each in enumerate(positions)), torch.int64, prompt_length.device)
    return rows, prompt_length[rows] + flat(map(list, positions), torch.int64, prompt_length.device)


def by_name(rows: Sequence[Mapping[str, float | None]], like: Tensor) -> dict[str, Tensor]:  # -> [rows] each
    """From a dict for each row, to a tensor for each name. NaN where a row has no number."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: like.new_tensor([math.nan if row.get(name) is None else row[name] for row in rows]) for name in names}


def cut(value: Any, rows: slice | Tensor) -> Any:
    """These rows of a tensor, of an array, or of each tensor in a dict."""
    if isinstance(value, dict):
        return {name: tensor[rows] for name, tensor in value.items()}
    return value[rows.cpu().numpy() if isinstance(value, np.ndarray) and isinstance(rows, Tensor) else rows]


def join(parts: Sequence[Any], tokens: Sequence[Tensor]) -> Any:
    """The opposite of `cut`. Each part belongs to a batch with these `tokens`, whose time axis may need padding."""
    if any(part is None for part in parts):
        return None
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    pairs = list(zip(parts, tokens, strict=True))
    if isinstance(parts[0], dict):  # NaN where a batch lacks the name
        examples = {name: tensor for part in parts for name, tensor in part.items()}
        return {
            name: join([part[name] if name in part else _unknown(example, len(ids)) for part, ids in pairs], tokens)
            for name, example in examples.items()
        }
    if all(part.shape[:2] == ids.shape for part, ids in pairs):
        time = max(ids.shape[1] for ids in tokens)
        parts = [torch.cat([x, x.new_zeros(len(x), time - x.shape[1], *x.shape[2:])], dim=1) for x in parts]
    return torch.cat(list(parts))


def _unknown(example: Tensor, rows: int) -> Tensor:
    return torch.full((rows, *example.shape[1:]), math.nan, device=example.device)


def shared(values: Iterable[float | None]) -> float | None:
    """The value that they all have, if there is one."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def one_per_row(name: str, value: Any, tokens: Tensor) -> Tensor:
    """A user's tensor, on the batch's device. Its gradient is dropped, since micro-batches could not share it."""
    if not isinstance(value, Tensor) or value.shape[:1] != tokens.shape[:1]:
        shown = list(value.shape) if isinstance(value, Tensor) else brief(value)
        raise UserError(f"the extra {name} must be a tensor whose first axis is the {len(tokens)} rows, not {shown}.")
    return value.detach().to(tokens.device)


def indices(name: str, value: Any, count: int) -> list[int]:
    """A user's choice among `count` things, from a list, a range, an array or a tensor."""
    items = list(value) if isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0 else []
    chosen = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    for item in chosen or [[]]:
        if type(item) is not int or not 0 <= item < count:
            wrong = brief(item if chosen else value)
            raise UserError(f"{name} must be a list of one or more whole numbers from 0 to {count - 1}. Got {wrong}.")
    return chosen
