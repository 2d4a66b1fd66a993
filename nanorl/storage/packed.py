"""Nested lists, dicts and tensors as one tensor of bytes, for a checkpoint. Unlike a pickle, it can run no code."""

import json
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from nanorl.engine import parallel
from nanorl.support.console import UserError, brief

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def pack(value: Any) -> Tensor:
    """All ranks must call this together, because a sharded tensor is gathered."""
    tensors: dict[str, Tensor] = {}

    def outline(x: Any) -> Any:
        """For JSON. Whatever is not a number or a text becomes [its kind, its content]."""
        if isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.dtype.kind in "biuf"):
            name = str(len(tensors))
            whole = parallel.unsharded(x) if isinstance(x, Tensor) else torch.from_numpy(x.copy())
            tensors[name] = whole.cpu().clone(memory_format=torch.contiguous_format)
            return [str(x.device.type) if isinstance(x, Tensor) else "numpy", name]
        if type(x) is dict:
            return ["dict", [[outline(key), outline(item)] for key, item in x.items()]]
        if type(x) in _SEQUENCES.values():
            return [type(x).__name__, [outline(item) for item in x]]
        if x is None or isinstance(x, int | float | str | np.number | np.bool_):
            return x.item() if isinstance(x, np.generic) else x
        raise UserError(
            f"a checkpoint cannot hold the {type(x).__name__} {brief(x)}. Keep run.state, and an optimizer's state, "
            "in tensors, numeric arrays, numbers, text, lists, tuples, sets and plain dicts."
        )

    text = json.dumps(outline(value))
    return _tensor_of(safetensors.torch.save(tensors | {"outline": _tensor_of(text.encode())}))


def unpack(packed: Tensor, device: torch.device) -> Any:
    """A tensor that was not on the CPU goes to `device`."""
    tensors = safetensors.torch.load(packed.numpy().tobytes())

    def filled(outline: Any) -> Any:
        if not isinstance(outline, list):
            return outline
        kind, content = outline
        if kind == "dict":
            return {filled(key): filled(item) for key, item in content}
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(filled, content))
        return tensors[content].numpy() if kind == "numpy" else tensors[content].to("cpu" if kind == "cpu" else device)

    return filled(json.loads(tensors["outline"].numpy().tobytes()))


def _tensor_of(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
