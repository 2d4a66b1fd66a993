"""Every format and layout gives the same problems, however it was saved."""

import csv
import gzip
import io
import json
import sys
from random import Random

import pyarrow.parquet
import pytest

from nanorl import UserError, load
from nanorl.data.reader import read_problems
from nanorl.data.settings import TaskSettings
from nanorl.pretrained import Pretrained
from tests.internals import given_episodes, load_split, prompt_ids
from tests.support import CASES, ROOT, random_model, write_rows

LAYOUTS = ROOT / "data" / "layouts"
USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "So 7."}


def essence(problems):
    return [(p.prompt if isinstance(p.prompt, str) else p.prompt[-1]["content"], p.answer) for p in problems]


def read(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_problems(tmp_path / name, TaskSettings(**settings))


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("path", sorted(LAYOUTS.iterdir()), ids=lambda path: path.name)
def test_each_sample_holds_the_same_problems_plain_or_gzipped(path, tmp_path):
    rows = map(json.loads, (LAYOUTS / "trl_text.jsonl").read_bytes().splitlines())
    wanted = [
        (r["prompt"].replace("\n", " "), None) if path.suffix == ".txt" else (r["prompt"], r["solution"]) for r in rows
    ]
    assert essence(read_problems(path)) == wanted and len(wanted) == 10
    assert essence(read(tmp_path, path.name + ".gz", gzip.compress(path.read_bytes()))) == wanted


def test_verls_and_trls_copies_of_gsm8k_give_gsm8ks_problems_and_answers(public_data):
    own = read_problems(public_data / "gsm8k" / "test.jsonl")
    for name, count in [("verl_gsm8k_test.parquet", 1319), ("conversational_prompt_gsm8k.jsonl", 100)]:
        theirs = read_problems(public_data / "layouts" / name)
        assert len(theirs) == count
        for (prompt, answer), problem, original in zip(essence(theirs), theirs, own, strict=False):
            assert prompt.startswith(original.prompt) and answer == original.answer.replace(",", "")
            assert problem.demonstration == original.demonstration


@pytest.mark.parametrize("seed", range(60))
def test_random_rows_survive_any_format_encoding_and_line_ending(seed, tmp_path, capsys):
    random = Random(seed)
    encoding = random.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
    letters = [*"ab7 ,;\t\n\"'\\{}[]|é€", *("\u2028\x85😀" if encoding != "cp1252" else "")]
    rows = [
        {
            "Question": f"x{''.join(random.choices(letters, k=random.randrange(20)))}?",
            "answer": random.choice(["007", "NA", "1/2", "0", "null"]),
        }
        for _ in range(random.randint(1, 8))
    ]
    kind = random.choice(["jsonl", "json", ",", ";", "\t"])
    if kind == "jsonl":
        text = "".join(json.dumps(row, ensure_ascii=seed % 2) + "\n" * random.randint(1, 2) for row in rows)
    elif kind == "json":
        text = json.dumps(
            random.choice([rows, {"version": 1, "data": rows}]), indent=random.choice([None, 2]), ensure_ascii=False
        )
    else:
        top = random.choice([[], [["My problems"], []], [["", ""]]])
        quoting = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(buffer := io.StringIO(), delimiter=kind, lineterminator="\n", quoting=quoting)
        writer.writerows([*top, rows[0].keys(), *(row.values() for row in rows), ["", ""]])
        text, kind = buffer.getvalue(), "tsv" if kind == "\t" else "csv"
    content = text.replace("\n", random.choice(["\n", "\r\n", "\r"])).encode(encoding)
    if seed == 50:  # short, full of symbols, and without a byte-order mark: chardet takes the wrong byte order
        with pytest.raises(UserError):
            read(tmp_path, f"a.{kind}", content)
        assert encoding == "utf-16-le" and "is read as utf-16-be" in capsys.readouterr().err
    named = {"encoding": (encoding,)} if seed == 50 else {}
    assert essence(read(tmp_path, f"a.{kind}", content, **named)) == [tuple(row.values()) for row in rows]


@pytest.mark.parametrize("path", sorted(LAYOUTS.iterdir()), ids=lambda path: path.name)
def test_a_damaged_file_is_read_or_refused_by_name_and_never_crashes(path, tmp_path):
    random, refused = Random(0), 0
    for _ in range(150):
        content = bytearray(random.choice([bytes, gzip.compress])(path.read_bytes()))
        place = random.randrange(len(content))
        content[place : place + random.choice([1, 5, 10**6])] = random.choice([b"", b'"', b"[", b"\xff", b"\0", b"1"])
        try:
            read(tmp_path, path.name, bytes(content))
        except UserError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 30


@pytest.mark.parametrize(
    ("row", "prompt", "answer", "demonstration"),
    [
        ({"problem": "Q", "solution": r"So \boxed{7}."}, "Q", "7", r"So \boxed{7}."),
        ({"problem": "Q", "solution": "So 7.", "answer": 7}, "Q", "7", "So 7."),
        ({"prompt": [USER], "completion": [REPLY]}, [USER], None, "So 7."),
        ({"prompt": "Q", "completion": "So 7.", "label": False}, "Q", None, None),
        ({"messages": [USER, REPLY]}, [USER], None, "So 7."),
        ({"messages": json.dumps([USER]), "reward_model": repr({"ground_truth": "7"})}, [USER], "7", "7"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, [USER], None, None),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "So 7."}]},
            [USER],
            None,
            "So 7.",
        ),
        ({"instruction": "Q", "input": "R", "output": "So 7."}, "Q\n\nR", None, "So 7."),
        ({"prompt": '{"a": 1}', "answer": float("nan")}, '{"a": 1}', None, None),
    ],
)
def test_each_layout(row, prompt, answer, demonstration, tmp_path):
    (problem,) = read_problems(write_rows(tmp_path / "a.jsonl", [row]))
    assert (problem.prompt, problem.answer, problem.demonstration) == (prompt, answer, demonstration)


def test_null_fields_of_parquet_messages_are_absent(tmp_path):
    named = USER | {"name": "x", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    assert [p.prompt for p in read(tmp_path, "a.parquet", parquet([{"prompt": [USER]}, {"prompt": [named]}]))] == [
        [USER],
        [named],
    ]


def test_pairs_come_from_any_format(tmp_path):
    for name, content in [
        ("a.csv", "prompt,chosen,rejected\nQ,a,b"),
        ("a.parquet", parquet([{"prompt": "Q", "chosen": "a", "rejected": "b"}])),
    ]:
        (pair,) = read(tmp_path, name, content)
        assert (pair.prompt, pair.demonstration, pair.rejected) == ("Q", "a", "b")


def test_a_file_pasted_with_its_fence_or_a_comment(tmp_path):
    for name, content in [("a.csv", "prompt,answer\nQ,7"), ("a.json", '// mine\n[{"prompt": "Q", "answer": 7}]')]:
        assert essence(read(tmp_path, name, f"```\n{content}\n```\n")) == [("Q", "7")]


def test_a_tsv_that_a_script_wrote_keeps_its_quotes(tmp_path):
    assert essence(read(tmp_path, "a.tsv", 'prompt\tanswer\n"Hamlet" is by?\tHim')) == [('"Hamlet" is by?', "Him")]


def test_a_begun_answer_is_continued(tmp_path):
    model = random_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content | trim }};{% endfor %}"
    )
    (problem,) = read(tmp_path, "a.jsonl", json.dumps({"prompt": [USER, REPLY]}))
    tokenizer = Pretrained(model).tokenizer
    assert tokenizer.decode(tokenizer.encode_prompt(problem.prompt)) == "user:Q;assistant:So 7."


@pytest.mark.parametrize(
    ("content", "prompts", "said"),
    [
        ("café\nnaïve".encode("cp1252"), ["café", "naïve"], "a.txt is read as cp1252, which gives 'café"),
        (b"a\r\nb\r\n\x1a", ["a", "b"], ""),
        (b"\x1b[1ma\x1b[0m", ["\x1b[1ma\x1b[0m"], ""),
        (b"plain words\n" * 30_000 + "é".encode(), ["plain words"] * 30_000 + ["é"], ""),
    ],
    ids=range(4),
)
def test_a_guessed_encoding_is_named_and_no_other_is(content, prompts, said, tmp_path, capsys):
    assert [problem.prompt for problem in read(tmp_path, "a.txt", content)] == prompts
    note = capsys.readouterr().err
    assert said in note and bool(note) == bool(said)


def test_a_cell_that_reads_like_a_column_name_does_not_make_its_row_the_header(tmp_path):
    path = CASES / "data" / "header_template.csv"
    with pytest.raises(UserError, match=r"\['word', 'meaning'\].*--prompt-column"):
        read_problems(path)
    assert len(read_problems(path, TaskSettings(prompt_template="What is {word}?", answer_column="meaning"))) == 3
    assert len(read_problems(path, TaskSettings(prompt_template="What is {word}?"))) == 3
    with pytest.raises(UserError, match=r"\['word'\]"):
        read(tmp_path, "a.csv", "word\ncat\nproblem\nrose")


@pytest.mark.parametrize(
    ("top", "is_doubtful"),
    [("My sums\n", False), ("# Sums, by Ada\n", False), ("My sums,\n,\n", False), ("Saved,Monday\nBy,Ada\n", True)],
)
def test_titles_above_the_header_are_passed_over(top, is_doubtful, tmp_path, capsys):
    assert essence(read(tmp_path, "a.csv", f"{top}question,answer\nQ,7")) == [("Q", "7")]
    assert ("line 3 is taken as the header" in capsys.readouterr().err) == is_doubtful


def test_a_decimal_comma_is_read_unless_it_could_be_a_thousand(tmp_path):
    assert essence(read(tmp_path, "a.csv", "sep=;\nprompt;answer\nQ;2,5")) == [("Q", "2.5")]
    with pytest.raises(UserError, match="line 2: 1,250 could be 1250 or 1.250"):
        read(tmp_path, "a.csv", "prompt;answer\nQ;1,250")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "' + b"a" * 10**7), "line 1 is over the limit of 1,000,000"),
        ("a.json", json.dumps([{"prompt": "a" * (10**6 + 1)}]), "line 1 is over the limit"),
        ("a.csv", 'prompt\n"' + "aaaaaaaaa\n" * 10**6, "line 2 is not valid CSV .*limit"),
        ("a.jsonl", '{"prompt": "a", "b": ' + "[" * 40 + "]" * 40 + "}", "line 1 is nested more than 32"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3 is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},', "cut off after line 2"),
        ("a.csv", "prompt,answer,answer\na,b,c", "two columns named 'answer'"),
        ("a.csv", "title,body\na,b", r"\['title', 'body'\].*--prompt-column"),
        ("a.csv", b"PK\x03\x04", "is a workbook"),
        ("a.dat", "words", "cannot tell what a.dat holds"),
        ("a.txt", "\n", "has no rows"),
        ("a.txt", "a\n" + "a" * (10**6 + 1), "line 2 is over the limit"),
        ("a.parquet", parquet([{"prompt": "a", "b": ["a" * 600_000] * 2}]), "row 1 is over the limit"),
        ("a.jsonl", '{"prompt": "some words"}\n' * 9 + "\0", "line 10 has a zero byte"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_is_refused_with_its_cause(name, content, said, tmp_path):
    with pytest.raises(UserError, match=said):
        read(tmp_path, name, content)


def test_parquet_without_pyarrow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read_problems(LAYOUTS / "verl.parquet")


def test_flags_name_other_columns(tmp_path):
    content = json.dumps({"Body": "Q", "prompt": "no", "meta": {"gold": 7}, "work": "So 7."})
    (problem,) = read(
        tmp_path, "a.jsonl", content, prompt_column="body", answer_column="meta.gold", completion_column="work"
    )
    assert (problem.prompt, problem.answer, problem.demonstration) == ("Q", "7", "So 7.")
    with pytest.raises(UserError, match="--answer-column result: a.jsonl has nothing there"):
        read(tmp_path, "a.jsonl", content, answer_column="result")


def test_a_template_fills_columns_once_and_leaves_latex_alone(tmp_path):
    content = json.dumps({"messages": [USER | {"content": "{answer}"}], "notes": ["a", "b"], "answer": 7})
    (problem,) = read(tmp_path, "a.jsonl", content, prompt_template=r"{notes} {prompt} \boxed{answer} {{x}} {}")
    assert problem.prompt == [USER | {"content": "a\nb {answer} \\boxed{answer} {x} {}"}]
    with pytest.raises(UserError, match="has {title}, which a.jsonl line 1 lacks"):
        read(tmp_path, "a.jsonl", content, prompt_template="{title}")
    assert load_split("addition", prompt_template="Add {prompt}").train[0].prompt[:4] == "Add "


def test_a_system_prompt_and_chat_arguments_reach_the_template(tmp_path, capsys):
    model = random_model(tmp_path / "model")
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}{% if think is false %}!{% endif %}"
    )
    (model / "chat_template.jinja").write_text(template)
    policy, settings = load(model), {"system_prompt": "S", "chat_arg": ("think=False", "typo=1")}
    prompts = ["Q", [{"role": "system", "content": "T"}, USER], "Q<|end|>"]
    ids = prompt_ids(policy, prompts, **settings) + prompt_ids(policy, ["Q"], system_prompt="S", raw=True)
    assert [policy.tokenizer.decode(each) for each in ids] == [
        "system:Suser:Q!",
        "system:S\n\nTuser:Q!",
        "system:Suser:Q<|end|>!",
        "S\n\nQ",
    ]
    assert "--chat-arg typo does nothing" in capsys.readouterr().err


def test_sft_imitates_a_plain_text_whole(model, tmp_path):
    policy = load(model)
    (tmp_path / "a.txt").write_text("abc\n")
    (episode,) = given_episodes(policy, tmp_path / "a.txt")
    assert (episode.prompt, episode.completion) == (policy.tokenizer.encode("a"), [*policy.tokenizer.encode("bc"), 256])


def test_a_folder_gives_all_its_shards(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation"):
        (tmp_path / "data" / f"{name}.parquet").write_bytes(parquet([{"prompt": name}]))
    task = load_split(data=tmp_path)
    assert (len(task.train), len(task.held_out)) == (2, 1)
    with pytest.raises(UserError, match="holds no train.jsonl"):
        load_split(data=LAYOUTS)
