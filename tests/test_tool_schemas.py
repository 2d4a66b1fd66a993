"""How a user's function is described to the model, with transformers as the judge, and what happens if it exits."""

import asyncio
import functools
import json
import sys
import threading

import pytest
from transformers.utils import get_json_schema

from nanorl import UserError
from nanorl.support.user_code import import_file
from nanorl.tools.calculator import calculator
from nanorl.tools.functions import Call, run
from nanorl.tools.schemas import schema
from tests.support import CASES

IMPORTS = """
import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import *
class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"
"""
HINTS = """
    int ; float ; bool ; str ; list ; dict ; tuple ; Any ; List ; Colour ; Annotated[int,5] ; list[int]
    Literal["list","count"] ; Literal[1,2] ; Literal[1,"a",None,True] ; Optional[int] ; Optional[Literal["a"]]
    Union[float,bool,None] ; list|tuple ; int|list[str] ; list[list[float]] ; list[Literal["a","b"]]|None
    dict[str,list[int]] ; Dict[str,Any] ; tuple[int,str] ; list[tuple[int,Optional[str]]] ; Colour|None
    List["int"] ; str|int
"""
DOCSTRINGS = [
    "Look.\n\nArgs:\n    a: one\n    b: two",
    "Look at\ntwo lines.\n\nAnd more.\nArgs:\n    b (int, optional): two\n\n    a (str): one\n",
    "Look.\n\nArgs:\n    a: it goes on\n        b: no argument\n\n        and on\n    b:\n        below",
    'Look.\n\nArgs:\n    a: a drink (choices: ["tea", " milk"])\n    b: a size\n        (Choices: [1, 2])',
    "Look.\n\nArgs:\n    a: one\n    b: two\n\nReturns:\n    What it\n    saw.\n\nRaises:\n    OSError: never",
]


def defined(path, source):
    path.write_text(source)
    return import_file(path).tool


def assert_as_in_transformers(tool):
    # As text, since the order of the keys reaches the prompt.
    assert json.dumps(schema(tool.__name__, tool)) == json.dumps(get_json_schema(tool))


def properties(tool):
    return schema("tool", tool)["function"]["parameters"]["properties"]


def test_literals_and_lists_are_described_as_in_transformers():
    assert_as_in_transformers(import_file(CASES / "rewards" / "typed_tool.py").shelf)


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
@pytest.mark.parametrize("hint", HINTS.replace(";", " ").split())
def test_every_type_hint_is_described_as_in_transformers(hint, future, tmp_path):
    source = f"{future}{IMPORTS}def tool(a: {hint}, *, b: {hint} = None) -> {hint}:\n    {DOCSTRINGS[0]!r}"
    assert_as_in_transformers(defined(tmp_path / "tool.py", source))


@pytest.mark.parametrize("returns", ["", "-> str", "-> None"])
@pytest.mark.parametrize("docstring", DOCSTRINGS)
def test_every_docstring_is_read_as_in_transformers(docstring, returns, tmp_path):
    source = f"def tool(a: str = '', b: int = 1) {returns}:\n    {docstring!r}"
    assert_as_in_transformers(defined(tmp_path / "tool.py", source))


def test_a_method_without_arguments_and_a_wrapped_function_are_described_as_in_transformers():
    class Clock:
        def now(self) -> "float":
            """The time.

            In seconds.
            """

    assert_as_in_transformers(Clock().now)
    shelf = import_file(CASES / "rewards" / "typed_tool.py").shelf
    assert_as_in_transformers(functools.cache(shelf))
    assert properties(functools.partial(shelf, "list"))["level"] == properties(shelf)["level"]


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        ("Sequence[int]", {"type": "array", "items": {"type": "integer"}}),
        ("tuple[int, ...]", {"type": "array", "items": {"type": "integer"}}),
        ("Mapping[str, bool]", {"type": "object", "additionalProperties": {"type": "boolean"}}),
        ("Literal[Colour.RED]", {"type": "string", "enum": ["red"]}),
        ("Path", {"type": "string"}),
        ("'NotImported'", {}),
    ],
)
def test_what_transformers_refuses_is_still_described(hint, expected, tmp_path):
    tool = defined(tmp_path / "tool.py", f"{IMPORTS}def tool(a: {hint}, b: 'int', c, *rest, **more): pass")
    assert properties(tool) == {"a": expected, "b": {"type": "integer"}, "c": {"type": "string"}}


def test_a_plain_docstring_gives_its_first_paragraph_and_its_argument_lines():
    def tool(drink) -> str:
        """Pour a
        drink.

        drink: which (choices: tea or milk)

        It may spill.
        """

    assert schema("tool", tool)["function"]["description"] == "Pour a drink."
    assert properties(tool) == {"drink": {"type": "string", "description": "which (choices: tea or milk)"}}
    assert list(schema("calculator", calculator)["function"]) == ["name", "description", "parameters"]


def test_choices_that_json_cannot_hold_are_refused(tmp_path):
    with pytest.raises(UserError, match="JSON cannot hold"):
        properties(defined(tmp_path / "tool.py", f"{IMPORTS}def tool(a: Literal[b'x']): pass"))


def exits():
    sys.exit(0)


def interrupts():
    raise KeyboardInterrupt


async def exits_later():
    await asyncio.sleep(0)
    sys.exit()


async def answers():
    return 4


@pytest.mark.parametrize("tool", [exits, interrupts, exits_later])
def test_a_tool_that_exits_is_named_once_and_later_calls_work(tool, capsys):
    tools = {tool.__name__: tool, "answers": answers}
    for _ in range(2):
        call = run(tools, Call(tool.__name__, {}), 10)
        assert call.failed and call.result.startswith("Error: it ended with ")
    assert capsys.readouterr().err.count(f"the tool {tool.__name__} raised") == 1
    assert run(tools, Call("answers", {}), 10).result == "4"


def test_a_tool_that_hangs_is_named(capsys):
    release = threading.Event()
    assert run({"waits": release.wait}, Call("waits", {}), 0.01).failed
    release.set()
    assert "the tool waits ran for more than --tool-seconds 0.01" in capsys.readouterr().err
