"""Built-in tasks, and reading a user's file."""

import hashlib
import json
import re

import pytest

from nanorl import UserError, is_correct
from nanorl.collect import stream
from nanorl.data.reader import read_problems
from tests.internals import generated, gsm8k, load_split
from tests.support import ROOT, write_rows


def numbers(problem):
    return tuple(sorted(map(int, re.findall(r"\d+", problem.prompt))))


def wording(problem):
    return re.sub("|".join([r"\d+", *generated._NAMES, *generated._THINGS]), "_", problem.prompt)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("addition", numbers),
        ("sorting", lambda p: p.answer),
        ("think", lambda p: tuple(sorted(p.prompt))),
        ("arithmetic", lambda p: p.prompt),
        ("word-problems", numbers),
        ("word-problems", wording),
    ],
)
def test_held_out_problems_are_unseen_in_any_disguise(name, key):
    task = load_split(name)
    assert len(task.held_out) >= 500
    assert not set(map(key, task.train)) & set(map(key, task.held_out))
    assert all(is_correct(problem.demonstration, problem.answer) for problem in task.train)


def test_the_think_task_shows_the_right_totals_in_a_fifth_of_its_examples():
    task = load_split("think")
    assert {len(problem.prompt) for problem in task.train + task.held_out} == {7}
    assert len({problem.prompt for problem in task.held_out}) == len(task.held_out)
    worked = [problem for problem in task.train if "<think>" in problem.demonstration]
    assert 0.18 < len(worked) / len(task.train) < 0.22
    for problem in worked:
        digits = [int(digit) for digit in problem.prompt.strip("_=")]
        totals = "".join(str(sum(digits[: n + 1]))[-1] for n in range(len(digits)))
        assert problem.demonstration == f"<think>{totals}</think>Answer: {sum(digits) % 10}"


def test_the_arithmetic_and_its_unseen_form_have_the_right_answers():
    task, rows = load_split("arithmetic"), (ROOT / "data" / "brackets.jsonl").read_bytes().splitlines()
    unseen = {row["prompt"]: row["answer"] for row in map(json.loads, rows)}
    seen = {problem.prompt: problem.answer for problem in task.train + task.held_out}
    assert len(unseen) == 100 and all("(" in prompt for prompt in unseen) and not any("(" in prompt for prompt in seen)
    for prompt, answer in (seen | unseen).items():
        assert str(eval(prompt.removeprefix("What is ").removesuffix("?"))) == answer


def test_each_pass_of_the_stream_holds_every_question_once_in_its_own_order():
    first, second = stream(range(50), 0, range(50)), stream(range(50), 0, range(50, 100))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second and first != stream(range(50), 1, range(50))
    assert stream(range(50), 0, range(48, 53)) == first[48:] + second[:3]


@pytest.fixture
def gsm8k_files(publisher, monkeypatch):
    files = {name: json.dumps({"question": name, "answer": "So 2.\n#### 1,002"}).encode() for name in gsm8k.SHA256}
    monkeypatch.setattr(gsm8k, "URL", publisher.url)
    monkeypatch.setattr(gsm8k, "SHA256", {name: hashlib.sha256(x).hexdigest() for name, x in files.items()})
    publisher.files = files
    return files


def test_gsm8k_is_downloaded_once_and_again_if_damaged(gsm8k_files, publisher, tmp_path):
    for _ in range(2):
        task = load_split("gsm8k")
    assert [(p.prompt, p.answer) for p in task.train + task.held_out] == [(name, "1,002") for name in gsm8k_files]
    (tmp_path / "gsm8k" / "test.jsonl").write_text("{")
    assert load_split("gsm8k") == task
    assert publisher.requests == ["/train.jsonl", "/test.jsonl", "/test.jsonl"]


def test_a_failed_download_keeps_nothing_and_says_how_to_pass_a_file(gsm8k_files, tmp_path):
    for content, said in [(b"{}", "wrong checksum"), (b"<html>", "a web page"), (None, "404")]:
        gsm8k_files["train.jsonl"] = content
        with pytest.raises(UserError, match=f"{said}.*--data"):
            gsm8k.download()
    assert not list(tmp_path.rglob("*.*"))


def test_our_checksums_are_those_of_the_real_gsm8k(public_data):
    folder = public_data / "gsm8k"
    assert {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in gsm8k.SHA256} == gsm8k.SHA256
    task = load_split("gsm8k", folder)
    assert (len(task.train), len(task.held_out), task.train[0].answer) == (7473, 1319, "72")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_keeps_every_row_and_its_text(encoding, tmp_path):
    rows = [{"prompt": "a\u2028b é", "answer": answer} for answer in (0, "1/2", "007")]
    text = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\r\n\r\n"
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    problems = read_problems(tmp_path / "a.jsonl")
    assert [(p.prompt, p.answer) for p in problems] == [("a\u2028b é", answer) for answer in ("0", "1/2", "007")]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"prompt": "cut', "line 2 is not valid JSON"),
        (b'{"prompt": "\\ud83d"}', "line 2 is not valid JSON"),
        (b"[" * 100_000, "line 2 is nested more than 32 deep"),
        (b'["a"]', "line 2 is not an object"),
        (b'{"prompt": " "}', "line 2 has an empty prompt"),
        (b'{"prompt": [1]}', "line 2: expected text"),
        (b'{"title": "a", "body": "b"}', r"line 2 has no prompt. Its filled columns are \['title', 'body'\]"),
    ],
    ids=range(7),
)
def test_a_broken_row_is_named(line, said, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "fine"}\n' + line)
    with pytest.raises(UserError, match=said):
        read_problems(tmp_path / "a.jsonl")


def test_repeats_are_reported_and_a_lone_file_is_split_by_prompt(tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": str(i % 3)} for i in range(300)])
    task = load_split(data=path)
    assert "300 rows but only 3 different prompts" in capsys.readouterr().err
    assert len(task.held_out) == 100 and task.held_out[0].prompt not in {p.prompt for p in task.train}


@pytest.mark.parametrize("name", ["questions.jsonl", "conversations.jsonl"])
def test_the_sample_files_load(name):
    problems = read_problems(ROOT / "data" / name)
    assert len(problems) >= 10 and all(problem.answer and problem.demonstration for problem in problems)
