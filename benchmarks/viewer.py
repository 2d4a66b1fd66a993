"""What the viewer costs: `python benchmarks/viewer.py`. It needs playwright and chromium.

It times the saving of rollouts in the default run. Then it stretches that run to 2,000 steps with long completions, by
repeating its lines, and times the page.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from playwright.sync_api import sync_playwright

import nanorl
from nanorl.report import samples
from nanorl.storage import run_folder

STEPS, LONG_STEPS, TOKENS = 40, 2000, 200


def train(out: Path, **settings: Any) -> float:
    """Returns the time spent on samples.jsonl, as a share of the steps' own time."""
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, result = time.perf_counter(), function(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        return call

    with (
        mock.patch.object(samples, "of_training", timed(samples.of_training)),
        mock.patch.object(run_folder, "append", timed(run_folder.append)),
    ):
        nanorl.train(nanorl.Config(out=out, quiet=True, eval_problems=8, **settings))
    return sum(spent) / sum(row.get("time/step", 0) for row in nanorl.read_metrics(out))


def stretch(run: Path, out: Path) -> None:
    out.mkdir()
    shutil.copy(run / "config.json", out)
    metrics, lines = nanorl.read_metrics(run), list(run_folder.read_log(run / "samples.jsonl"))
    for line in lines:
        line["tokens"] = {name: (values * TOKENS)[:TOKENS] for name, values in line["tokens"].items()}
    for step in range(1, LONG_STEPS + 1):
        like = STEPS if step % 50 == 0 else 1 + step % (STEPS - 1)  # its last step has an evaluation
        run_folder.append(out / "metrics.jsonl", [metrics[like] | {"step": step}])
        run_folder.append(out / "samples.jsonl", [line | {"step": step} for line in lines if line["step"] == like])


def seconds_to_open(page: Path) -> float:
    """Until the browser has drawn it."""
    seconds = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            tab, began = browser.new_page(), time.perf_counter()
            tab.goto(page.as_uri())
            tab.wait_for_selector(".token")
            tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
            seconds.append(time.perf_counter() - began)
            tab.close()
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="end with one JSON object")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        short, long = Path(scratch, "short"), Path(scratch, "long")
        figures = {"share_of_step": train(short, steps=STEPS)}
        figures["share_with_all"] = train(Path(scratch, "all"), steps=STEPS, save_all_rollouts=True)
        stretch(short, long)
        began = time.perf_counter()
        nanorl.view(long).save(long / "report.html", small=True)
        figures["seconds_to_rewrite"] = time.perf_counter() - began
        began = time.perf_counter()
        page = nanorl.view(long).save(long / "report.html")
        figures["seconds_to_write"] = time.perf_counter() - began
        figures["seconds_to_open"] = seconds_to_open(page)
        figures["samples_mb"] = (long / "samples.jsonl").stat().st_size / 1e6
        figures["page_mb"] = page.stat().st_size / 1e6
    print("Saving takes {share_of_step:.1%} of a step, or {share_with_all:.1%} for all rollouts.".format(**figures))
    print(
        "The long run has {samples_mb:.0f} MB of samples. Its page has {page_mb:.0f} MB, is written in "
        "{seconds_to_write:.1f} s, and opens in {seconds_to_open:.2f} s.".format(**figures)
    )
    print("While it trains, a smaller page is rewritten in {seconds_to_rewrite:.1f} s.".format(**figures))
    if given.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
