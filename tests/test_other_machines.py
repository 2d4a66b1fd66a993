"""Newer Pythons, and Colab's packages."""

import re
import runpy
import subprocess
import sys
import tomllib
from types import ModuleType
from unittest import mock

import pytest
from packaging.specifiers import SpecifierSet

from nanorl.support.text import decode
from nanorl.tools.functions import Call, run
from nanorl.tools.schemas import schema
from tests.support import ROOT, metrics, train

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
needs_lazy_annotations = pytest.mark.skipif(sys.version_info < (3, 14), reason="Python 3.14 has lazy annotations")


@pytest.mark.parametrize("minor", [10, 11, 14, 15])
def test_make_and_pip_refuse_the_same_pythons(minor):
    check = re.search(r'-c "(import sys;.*)"', (ROOT / "Makefile").read_text(encoding="utf-8"))[1]
    with mock.patch.object(sys, "version_info", (3, minor, 0)), mock.patch.object(sys, "exit") as refuse:
        exec(check)
    assert refuse.called == (f"3.{minor}.0" not in SpecifierSet(PROJECT["requires-python"])) == (minor in (10, 15))


@pytest.fixture
def first_cell(monkeypatch):
    """Runs a notebook's first cell, and returns what it would have asked pip for."""
    monkeypatch.chdir(ROOT / "lessons")
    monkeypatch.setattr(sys, "path", [*sys.path])

    def first_cell():
        with mock.patch.object(subprocess, "run") as pip:
            runpy.run_path("teaching/first_cell.py")
        return pip.call_args_list[0].args[0]

    with mock.patch.dict(sys.modules):
        yield first_cell


def test_files_are_read_although_the_notebook_had_imported_an_old_chardet(first_cell):
    for name in ("chardet", "chardet.enums"):
        sys.modules[name] = ModuleType(name)
    sys.modules["chardet"].detect = lambda byte_str, should_rename_legacy=False: {"encoding": "utf-8"}  # as in 5.2
    first_cell()
    assert decode("é".encode(), "a.txt") == "é"


def test_a_notebook_installs_every_dependency_but_keeps_its_torch(first_cell):
    left_out = set(PROJECT["dependencies"]) - set(first_cell())
    assert {re.match(r"\w+", each)[0] for each in left_out} == {"torch", "triton"}


@needs_lazy_annotations
def test_a_reward_may_be_annotated_with_a_name_that_only_type_checkers_import(model, tmp_path):
    def reward(completions: list[Unimported], **others) -> Unimported:  # noqa: F821
        return [0.25] * len(completions)

    assert metrics(train(model, tmp_path, reward=reward, steps=1))[-1]["reward"] == 0.25


@needs_lazy_annotations
def test_so_may_a_tool():
    def look_up(word: str, store: Unimported) -> Unimported:  # noqa: F821
        """Find a word."""
        return word

    properties = schema("look_up", look_up)["function"]["parameters"]["properties"]
    assert properties == {"word": {"type": "string"}, "store": {}}
    assert run({"look_up": look_up}, Call("look_up", {"word": "owl", "store": 0}), seconds=60).result == "owl"


def test_only_one_file_reads_signatures():
    """So that older Pythons guard it too."""
    paths = [path for path in (ROOT / "nanorl").rglob("*.py") if "inspect.signature" in path.read_text("utf-8")]
    assert [path.name for path in paths] == ["signatures.py"]
