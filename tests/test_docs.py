"""The manual is true: its links lead somewhere, its flags exist, and its commands and code run."""

import functools
import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import nanorl
from nanorl import Config
from nanorl.report.command import ReportConfig
from nanorl.run.cli import main
from nanorl.run.sample import SampleConfig
from nanorl.support.console import flag
from nanorl.support.flags import parse_flags
from tests.internals import sentiment
from tests.pages import MANUAL, anchor_of, blocks, commands, prose, text_of
from tests.support import CASES, ROOT, random_model, run
from tests.test_rlhf_recipes import reviews

PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("lessons/**/*.md"))]
TABLES = ROOT / "benchmarks" / "tables.py"
SMALL = {"prompts_per_step": 2, "eval_problems": 2, "start_accuracy": 0, "start_steps": 0}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda path: str(path.relative_to(ROOT)))


def check_link(folder, target):
    name, _, anchor = target.partition("#")
    path = folder / name
    assert path.exists(), target
    if anchor and path.suffix == ".html":
        assert f'id="{anchor}"' in text_of(path), target
    elif anchor:
        assert anchor in map(anchor_of, re.findall(r"^#+ (.*)", prose(path), flags=re.MULTILINE)), target
    return path


@each(PAGES)
def test_every_link_leads_to_its_file_heading_or_test(page):
    for label, target in re.findall(r"\[((?:[^][]|\[[^]]*\])*)\]\((?!http)([^)\s]+)\)", prose(page)):
        path = check_link(page.parent, page.name + target if target.startswith("#") else target)
        if test := re.fullmatch(r"`(test_\w+)`", label):
            assert f"def {test[1]}(" in text_of(path), label


def test_every_page_that_the_source_names_exists():
    folders = ("nanorl", "lessons", "examples", "benchmarks", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if "fixtures" not in path.parts]
    files = [path for path in files if path.suffix in (".py", ".toml", ".js", ".html")]
    files += [ROOT / name for name in ("train.py", "sample.py", "Makefile", ".ci/run") if (ROOT / name).is_file()]
    named = {name for path in files for name in re.findall(r"(?<![/\w])docs/\w+\.md(?:#[\w-]+)?", text_of(path))}
    assert len(named) > 5
    for target in named:
        check_link(ROOT, target)


def test_the_manual_is_short_and_the_readme_lists_every_page():
    written = [page for page in ROOT.glob("docs/*.md") if page.name != "metrics.md"]
    assert sum(len(text_of(page).split()) for page in written) < 20_000
    index = text_of(ROOT / "README.md").partition("\n## Docs\n")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in index] == []


def test_the_python_page_names_everything_public():
    page = text_of(ROOT / "docs" / "python.md")
    assert [name for name in nanorl.__all__ if not re.search(rf"`(nanorl\.)?{name}\b", page)] == []


@each(MANUAL)
def test_every_flag_that_the_prose_names_exists(page):
    names = [field.name for settings in (Config, SampleConfig, ReportConfig) for field in fields(settings)]
    known = {flag(prefix + name) for name in names for prefix in ("", "no_")} | {"--help", "--help-all"}
    scripts = [*TABLES.parent.glob("*.py"), ROOT / "tests" / "gpu_check.py", ROOT / "tests" / "conftest.py"]
    known |= {name for script in scripts for name in re.findall(r'\(\s*"(--[\w-]+)"', text_of(script))}
    known |= {"--nproc-per-node", "--node-rank"}  # torchrun's
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", prose(page))) - known == set()


def as_nanorl(words):
    """The arguments of the `nanorl` command that does the same, or None for another program."""
    if words[0] == "nanorl":
        return words[1:]
    scripts = [index for index, word in enumerate(words) if word in ("train.py", "sample.py")]
    if words[0] in ("python", "torchrun") and scripts:
        return [words[scripts[0]].removesuffix(".py"), *words[scripts[0] + 1 :]]
    return None


def check_other_program(words):
    """These install nanorl or have tests of their own, so we check only what they name."""
    if words[0] == "make":
        assert f"\n{words[1]}:" in text_of(ROOT / "Makefile"), words
    elif words[0] == "python" and words[1] != "-m":
        assert (ROOT / words[1]).is_file(), words
    else:
        assert words[0] in ("python", "pip", "source", "pytest"), words


def fewer(steps):
    return steps and steps // 20 + 1


def run_command(words):
    arguments = as_nanorl(words)
    if arguments is None:
        check_other_program(words)
    elif words[0] == "torchrun":  # it needs GPUs, so only its settings are checked
        Config(**parse_flags(Config, arguments[1:], program=""))
    elif "--help" in arguments:
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    else:
        arguments = [str(name) for word in arguments for name in (sorted(Path().glob(word)) if "*" in word else [word])]
        assert main(arguments + ["--eval-problems", "2"] * (arguments[0] == "sample")) == 0, words


@pytest.fixture
def small_world(tmp_path, monkeypatch, publisher):
    """An empty checkout in which every run is small, and every model on the hub is a small random chat model."""
    hub_model = random_model(tmp_path / "hub")
    (hub_model / "chat_template.jinja").write_text(text_of(CASES / "templates" / "chat.jinja"), encoding="utf-8")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(hub_model))
    publisher.files["reviews.tar.gz"] = reviews()
    monkeypatch.setattr(sentiment, "URL", f"{publisher.url}/reviews.tar.gz")

    full_size = Config.__init__

    def small(config, **settings):
        settings["steps"] = fewer(settings.get("steps", 20))
        full_size(config, **(settings if settings.get("resume") else settings | SMALL))

    monkeypatch.setattr(Config, "__init__", small)
    monkeypatch.setattr(nanorl, "tiny_model", functools.partial(nanorl.tiny_model, accuracy=0))
    monkeypatch.setattr("nanorl.report.curves.draw", lambda *_, **__: None)
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    for name in ("data", "examples", "lessons"):
        (checkout / name).symlink_to(ROOT / name)
    monkeypatch.chdir(checkout)


@pytest.mark.integration
@each([page for page in MANUAL if blocks(page)])
def test_a_pages_commands_and_code_run_in_order(page, small_world):
    """A block whose first line is a comment with a file's name is saved as that file."""
    names = {}
    for language, block in blocks(page):
        if file := re.match(r"# (\w+\.(py|toml))\n", block):
            Path(file[1]).write_text(block, encoding="utf-8")
        elif language == "python" and block.partition("\n")[2] not in text_of(ROOT / "examples" / "minimal.py"):
            exec(re.sub(r"range\(\d\d\)", "range(2)", block), names)
        elif language == "json":
            json.loads(block)
        elif not language:
            for words in commands(re.sub(r"(?<=/step-)\d+", lambda step: str(fewer(int(step[0]))), block)):
                run_command(words)
        else:
            assert language in ("python", "text")


def documented_tables():
    """Each name after `benchmarks/tables.py` in the docs, with the head of the table that follows it."""
    pattern = r"`python benchmarks/tables\.py ([\w-]+)`.*?\n(\| [^\n]*)"
    return [found for page in MANUAL for found in re.findall(pattern, text_of(page), flags=re.DOTALL)]


@pytest.mark.integration
def test_the_docs_show_each_table_of_the_benchmarks_once(tmp_path):
    listed = re.findall(r"^  ([a-z][a-z-]+) +[A-Z]", run(sys.executable, TABLES, "--help").stdout, flags=re.MULTILINE)
    assert sorted(name for name, _ in documented_tables()) == sorted(listed)
    table = run(sys.executable, TABLES, "what-fits", "--out", tmp_path).stdout.partition("\n\n")[2]
    assert table.count("\n") > 2 and table in text_of(ROOT / "docs" / "scaling.md"), "run: tables.py what-fits"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "head"), documented_tables(), ids=[name for name, _ in documented_tables()])
def test_a_table_is_printed_as_the_docs_show_it(name, head, public_data, tmp_path):
    data = ["--data", public_data / ("reviews" if name == "rlhf" else "gsm8k")]
    said = run(sys.executable, TABLES, name, "--small", *data, "--out", tmp_path, timeout=1000).stdout
    assert said.startswith("Machine: ") and f"\n{head}\n" in said
