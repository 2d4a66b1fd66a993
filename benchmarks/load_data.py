"""How loading grows with the file: `python benchmarks/load_data.py`. Rows are as long as GSM8K's."""

import json
import tempfile
import time
from pathlib import Path

from nanorl.data.settings import TaskSettings
from nanorl.pretrained import Pretrained
from nanorl.tasks.loading import load_split
from nanorl.tasks.posing import Limits, pose_prompts
from nanorl.tasks.row_report import RowReport

STORY = "A baker fills {0} trays with a dozen rolls each, sells some before noon, and gives the rest away. " * 2


def main() -> None:
    tokenizer = Pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    print("| Rows | Read and split | Render and tokenize | Against the row above |\n|---|---|---|---|")
    before = 0.0
    for count in (10_000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            rows = ({"question": STORY.format(i), "answer": f"{STORY.format(i)}\n#### {i}"} for i in range(count))
            (path := Path(folder, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
            began = time.perf_counter()
            split = load_split(None, str(path), None, TaskSettings())
            read = time.perf_counter() - began
            pose_prompts(split.train, tokenizer, has_tools=False, limits=Limits(512), report=RowReport(count, "rows"))
            whole = time.perf_counter() - began
        ratio = f"{whole / before:.1f} times" if before else ""
        print(f"| {count:,} | {read:.1f} s | {whole - read:.1f} s | {ratio} |", flush=True)
        before = whole


if __name__ == "__main__":
    main()
