"""A fast path stands in for the core's code only while that code is what the fast path was written to match.

An edit may show only for some inputs, layers or sizes, so no test of the results could find them all. We compare the
source instead. Comments and empty lines do not count.
"""

import functools
import inspect
import zlib
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from nanorl import drawing, model, packing

# The code that each fast path matches, and its checksum. After a change to both, update the checksum.
MATCHED: dict[str, tuple[ModuleType, str, int]] = {
    "model": (model, "precise rope_angles rotate Norm Attention MLP Block Transformer", 0x0B181E51),
    "attention": (packing, "unpack Packing", 0x57F8CACA),
    "draw": (drawing, "draw", 0x84ABEAC2),
}


def is_edited(part: str) -> bool:
    return checksum(part) != MATCHED[part][2]


def checksum(part: str) -> int:
    module, names, _ = MATCHED[part]
    functions: list[Any] = []
    for name in names.split():
        found = getattr(module, name, None)
        functions += filter(callable, vars(found).values()) if inspect.isclass(found) else [found]
    return zlib.crc32("\n".join(_source(getattr(function, "__code__", None)) for function in functions).encode())


def is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """A subclass, a hook or a `forward` of its own may compute more than `kind` does."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return type(layer) is kind and not has_hooks and "forward" not in vars(layer)


@functools.cache
def _source(code: CodeType | None) -> str:
    try:
        lines = inspect.getsourcelines(code)[0] if code else []
    except OSError:  # it was typed at a prompt
        return ""
    return "\n".join(filter(None, (line.partition("#")[0].rstrip() for line in lines)))
