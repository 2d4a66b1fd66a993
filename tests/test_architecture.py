"""The library is laid out as docs/contributing.md says, and the README's reading path is true."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import nanorl
from nanorl.losses.built_in import BUILT_IN
from tests.rewards import odd_share
from tests.support import ROOT

LIBRARY = ROOT / "nanorl"
CORE = sorted(
    path
    for path in [*LIBRARY.glob("*.py"), *LIBRARY.glob("losses/*.py")]
    if path.parent != LIBRARY or path.stem[0] != "_"
)
LAYOUT = [  # from the ground up: each line may import from itself, and from the lines before it
    "support",
    "model packing rollouts limits env drawing lora hyperparameters defaults losses",
    "families",
    "kernels engine",
    "sampler logprobs learner checks collect loop",
    "storage",
    "pretrained",
    "answers",
    "data",
    "tools",
    "tasks",
    "report",
    "run",
    "__init__ __main__",
]
README = (ROOT / "README.md").read_text(encoding="utf-8")
READING_PATH = README.partition("## The reading path")[2].partition("\n## ")[0]


def file_of(module):
    path = ROOT.joinpath(*module.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


def imports(path):
    """The library's files that this one imports anywhere: at its top, inside a function, or for type checking."""
    modules = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            modules += [name if file_of(name) else node.module for name in names]
        elif isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
    return {file_of(module) for module in modules if module.split(".")[0] == "nanorl"}


def level(path):
    name = path.relative_to(LIBRARY).parts[0].removesuffix(".py")
    return next(number for number, names in enumerate(LAYOUT) if name in names.split())


def test_no_import_closes_a_circle_or_points_up_the_layout():
    graph = {path: imports(path) for path in LIBRARY.rglob("*.py")}
    graphlib.TopologicalSorter(graph).prepare()  # it raises on a circle
    assert [(path, other) for path in graph for other in graph[path] if level(other) > level(path)] == []


def test_the_core_and_the_engine_import_no_library_for_text():
    for path in [*CORE, *LIBRARY.glob("engine/*.py"), *LIBRARY.glob("kernels/*.py")]:
        assert level(path) < level(LIBRARY / "pretrained")
        assert not re.search(r"(import|from) (tokenizers|jinja2|chardet)", path.read_text(encoding="utf-8"))


def loop_of(path):
    (block,) = [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.With)]
    return [ast.unparse(statement).replace("nanorl.", "") for statement in block.body]


def test_train_py_and_nanorl_train_have_the_same_loop():
    assert loop_of(ROOT / "train.py") == loop_of(LIBRARY / "run" / "training.py")


@pytest.mark.parametrize("path", CORE, ids=lambda path: path.name)
def test_the_core_reads_no_flags_opens_no_files_and_prints_nothing(path):
    names = {node.id for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.Name)}
    assert not names & {"print", "say", "note", "warn", "open", "Path", "os", "sys", "Future"}


def test_the_reading_path_is_the_whole_core_and_its_line_counts_are_current():
    stated = {name: int(count) for name, count in re.findall(r"\]\(nanorl/([\w./]+)\) \| (\d+) \|", READING_PATH)}
    files = {name: [LIBRARY / name] if name.endswith(".py") else [*(LIBRARY / name).glob("*.py")] for name in stated}
    assert sorted(path for paths in files.values() for path in paths) == CORE
    counted = {name: sum(path.read_bytes().count(b"\n") for path in paths) for name, paths in files.items()}
    assert stated == counted and f"{sum(counted.values()):,} lines" in READING_PATH


@pytest.mark.parametrize("name", ["grpo", "ppo", "dapo", "remax", "sft"])
def test_the_readme_names_every_file_that_runs_between_a_prompt_and_a_weight_update(name, model):
    policy, hp = nanorl.load(model, device="cpu"), nanorl.Hyperparameters(max_new_tokens=9, kl_coef=0.1)
    source = nanorl.make_source(policy, [{"prompt": "a", "completion": "b"}], odd_share, hp, algo=name)
    critic = policy.critic(1e-3) if BUILT_IN[name].critic else None
    trainer = nanorl.Trainer(BUILT_IN[name], hp, policy.learner(1e-3), nanorl.load(model, device="cpu").model, critic)
    called = set()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_filename))
    try:
        trainer.step(source.collect(policy.model))
    finally:
        sys.setprofile(None)
    ours = {Path(file) for file in called if Path(file).is_relative_to(LIBRARY)}
    named = [LIBRARY / link for link in re.findall(r"\]\(nanorl/([\w./]+)\)", READING_PATH)]
    assert LIBRARY / "learner.py" in ours
    assert [path for path in ours if not any(path.is_relative_to(place) for place in named)] == []
