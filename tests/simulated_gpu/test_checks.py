"""The checks of `make gpu-check`, on simulated cards and at toy sizes."""

import importlib.metadata
import re
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from nanorl.engine import chunked_logits
from tests import gpu_check
from tests.simulated_gpu import simulated_card
from tests.support import ROOT, run

pytestmark = pytest.mark.simulated_gpu
PACKAGES = "torch triton numpy safetensors tokenizers jinja2 matplotlib tqdm filelock huggingface_hub"
ON_THE_CARD = """
import atexit, contextlib
from tests.simulated_gpu import simulated_card

stack = contextlib.ExitStack()
stack.enter_context(simulated_card("H100"))
atexit.register(stack.close)
"""


def passed(checks, pattern):
    """The rows of the table for the checks whose titles match. A failure shows its details."""
    rows = []
    for title, check in checks:
        if re.search(pattern, title):
            row, details = gpu_check.outcome(title, check)
            assert not details, row + details
            rows.append(row)
    return [row for row in rows if " ok " in row]


@pytest.fixture(autouse=True)
def kernels_for_small_models_too(monkeypatch):
    monkeypatch.setattr(chunked_logits, "CHUNK_LOGITS", 0)


def test_the_whole_script_passes_on_an_h100_that_has_only_ten_packages(tmp_path):
    python = python_with(PACKAGES.split(), tmp_path)
    assert "No module named 'scipy'" in run(python, "-c", "import scipy", status=1).stderr
    start_every_process_on_the_card(tmp_path)
    table = run(python, "-m", "tests.gpu_check", timeout=1200).stdout
    assert table.startswith("simulated H100") and "tokens/s" not in table and "GB/s" not in table
    assert set(re.findall(r"skipped +\d+ s  (.*)", table)) == {"it needs a real card", "transformers is not installed"}
    assert table.count(" ok ") >= 49


@pytest.mark.parametrize(("name", "attention"), [("H100", "FlashAttention"), ("T4", "bundles")])
def test_the_kernels_sampling_and_gradients(name, attention, tmp_path):
    with simulated_card(name):
        rows = passed(gpu_check.Checks(tmp_path).all(), "^(?!training|float32 products)")
    assert len(rows) >= 21 and attention in next(row for row in rows if "are taken, torch.float16" in row)


def test_training_on_a_t4(tmp_path):
    with simulated_card("T4"):
        assert len(passed(gpu_check.Checks(tmp_path).all(), "^training")) >= 17


def test_the_real_kernels_in_tritons_interpreter(tmp_path):
    """On a T4, since the interpreter cannot multiply bf16."""
    with simulated_card("T4", interpret=True) as card:
        checks = gpu_check.Checks(tmp_path)
        checks.sizes = {"max_new_tokens": 2, "samples": 1}
        assert len(passed(checks.all(), "are taken|kernels, torch|parity with the CPU, llama, torch.float16")) == 7
    assert card.counts["replays"] > 0


def test_the_benchmark_against_transformers_runs(tmp_path):
    with simulated_card("H100"):
        assert passed(gpu_check.Checks(tmp_path).benchmarks(), "against transformers")


def python_with(names, folder):
    """A virtual environment with links to these packages and to what they require, and to no others."""
    venv.create(folder, symlinks=True)
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        package = importlib.metadata.distribution(wanted.name)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages(folder) / name).exists():
                (site_packages(folder) / name).symlink_to(package.locate_file(name))
        for each in map(Requirement, package.requires or []):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(each)
    return folder / "bin" / "python"


def site_packages(folder):
    return Path(folder, "lib", f"python3.{sys.version_info.minor}", "site-packages")


def start_every_process_on_the_card(folder):
    """As Python starts, it adds the folders in a .pth file to its path, and runs the file's imports."""
    (site_packages(folder) / "on_the_card.py").write_text(ON_THE_CARD)
    (site_packages(folder) / "on_the_card.pth").write_text(f"{ROOT}\nimport on_the_card\n")
