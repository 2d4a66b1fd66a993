"""Wherever input enters it has a stated limit, and below that limit nothing crashes or takes quadratic time."""

import gzip
import json
import shutil
import sys
from functools import partial
from random import Random

import jinja2.sandbox
import pyarrow.parquet
import pytest

import nanorl
from benchmarks.input_shapes import REPLY, SHAPES, USER, table
from nanorl import UserError
from nanorl.answers import check
from nanorl.data.reader import read_problems
from nanorl.data.settings import TaskSettings
from nanorl.pretrained import chat_template
from nanorl.report import logs
from nanorl.support import console, text
from nanorl.tools import functions
from tests.support import CASES, ROOT, run, samples, train, write_rows

TOO_LARGE = "more than the limit of 2,000,000,000 bytes"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
LONG_TEXT = "over the limit of 10,000,000 characters"
TEMPLATES = {
    LOOP: "the limit of 0.5 seconds",
    "{% set s = 'a' * 99999 %}{% for a in s %}{% for b in s if false %}{% endfor %}{% endfor %}": "0.5 seconds",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}": "0.5 seconds",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recursion",
    "{{ 1 / 0 }}": "division by zero",
    "{{ 'a' * 10**10 }}": LONG_TEXT,
    "{{ 9 ** (9 ** 9) }}": "range error",
    "{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}": LONG_TEXT,
    "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}": LONG_TEXT,
    "{% set s = 'a' * 99999 %}{% for a in s %}{{ s }}{% endfor %}": LONG_TEXT,
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "recursion",
    " " * 1_000_001: "over the limit of 1,000,000 characters",
}


def capped(function, *paths):
    """What each call that the function yields says, under a cap on memory and time."""
    if sys.platform != "linux":
        pytest.skip("only Linux limits memory")
    few_arenas = {"MALLOC_ARENA_MAX": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}  # each reserves addresses
    name = f"{function.__module__}:{function.__name__}"
    return json.loads(run(sys.executable, "-m", "tests.capped", name, *paths, env=few_arenas).stdout.splitlines()[-1])


def write_parquet(path, column, **options):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), path, store_schema=False, **options)


def hard_inputs(folder):
    for name in ("packed.jsonl.gz", "sparse.csv", "repeated.parquet", "nested.parquet"):
        yield name, partial(read_problems, folder / name)
    yield "packed log", partial(logs.read, folder / "packed.jsonl.gz")
    for name, (count, prepare) in SHAPES.items():
        yield name, prepare(10 * count, folder)
    chat_template._SECONDS = 0.5
    for number, source in enumerate(TEMPLATES):
        yield f"template {number}", partial(chat_template.fill, source, {})


@pytest.mark.integration
def test_small_files_that_hold_gigabytes_and_endless_templates_are_refused_under_a_cap(tmp_path):
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(b"a" * 10**7) * 400)
    with (tmp_path / "sparse.csv").open("wb") as file:
        file.truncate(4 * 10**9)
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 5000, ["a" * 900_000])
    write_parquet(tmp_path / "repeated.parquet", repeated)
    messages = pyarrow.StructArray.from_arrays([repeated], ["content"])
    write_parquet(tmp_path / "nested.parquet", pyarrow.ListArray.from_arrays([0, 5000], messages))

    said = capped(hard_inputs, tmp_path)
    assert {name: said.pop(name) for name in SHAPES} == dict.fromkeys(SHAPES)
    for number, cause in enumerate(TEMPLATES.values()):
        assert cause in said.pop(f"template {number}"), number
    for name in ("packed.jsonl.gz", "packed log"):
        assert "unpacks to over 100 MB and 100 times its size" in said.pop(name)
    assert len(said) == 3 and all(TOO_LARGE in str(message) for message in said.values()), said


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_read_up_to_the_limit_and_no_further(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LARGEST_FILE", 1000)
    (tmp_path / "a.txt").write_bytes(pack(b"Q\n" * 500))
    assert len(read_problems(tmp_path / "a.txt")) == 500
    (tmp_path / "a.txt").write_bytes(pack(b"Q\n" * 500 + b"Q"))
    with pytest.raises(UserError, match="a.txt holds more than the limit of 1,000 bytes"):
        read_problems(tmp_path / "a.txt")


def test_a_run_folders_log_has_the_limit_too_and_text_in_it_is_no_figure(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests" / "fixtures" / "format-1" / "config.json", tmp_path)
    write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "reward": "high"}, *[{"step": 2, "reward": 0.5}] * 1000])
    assert logs.read(tmp_path).points("reward") == {2: 0.5}
    monkeypatch.setattr(text, "LARGEST_FILE", 20_000)
    with pytest.raises(UserError, match="metrics.jsonl holds more than the limit of 20,000 bytes"):
        logs.read(tmp_path)


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_without_a_dictionary_is_measured_and_read(encoding, tmp_path):
    write_parquet(tmp_path / "a.parquet", ["Q", "R"], use_dictionary=False, column_encoding=encoding)
    assert [problem.prompt for problem in read_problems(tmp_path / "a.parquet")] == ["Q", "R"]


def test_empty_cells_of_parquet_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LARGEST_FILE", 10_000)
    write_parquet(tmp_path / "a.parquet", pyarrow.nulls(10_000))
    with pytest.raises(UserError, match="more than the limit of 10,000 bytes"):
        read_problems(tmp_path / "a.parquet")


@pytest.mark.parametrize("depth", [40, 600, 5000])
@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("prompt", '[{"role": "user", "content": "Q", "a": @}]'),
        ("tools", '[{"name": "f", "parameters": @}]'),
        ("history", "@"),
        ("reward_model", '{"ground_truth": @}'),
    ],
)
def test_json_in_a_cell_has_the_same_limit_on_nesting(column, cell, depth, tmp_path):
    cells = {"prompt": "Q", column: cell.replace("@", "[" * depth + "]" * depth)}
    (tmp_path / "a.csv").write_text(table(list(cells), list(cells.values())))
    with pytest.raises(UserError, match="nested more than 32 deep"):
        read_problems(tmp_path / "a.csv")


def test_a_prompt_of_brackets_is_only_text(tmp_path):
    (tmp_path / "a.csv").write_text(table(["prompt"], ["[" * 600 + "]" * 600]))
    assert read_problems(tmp_path / "a.csv")[0].prompt == "[" * 600 + "]" * 600


def test_rows_from_python_have_the_limit_on_nesting():
    row = {"prompt": "Q"}
    row["itself"] = row
    with pytest.raises(UserError, match="data row 1 is nested more than 32 deep"):
        nanorl.Config(data=[row])


def test_the_cells_of_a_table_count_together(tmp_path):
    (tmp_path / "a.csv").write_text(table(["prompt", "notes"], ["word\n" * 110_000] * 2))
    with pytest.raises(UserError, match="a.csv line 2 is over the limit of 1,000,000 characters"):
        read_problems(tmp_path / "a.csv")


def test_a_response_over_the_limit_has_no_answer():
    answer = "</think>7"
    assert check.is_correct(answer.rjust(1_000_000), "7") and not check.is_correct(answer.rjust(1_000_001), "7")


def test_a_template_that_is_not_utf8_is_refused_by_name(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes("a\ncafé".encode("cp1252"))
    with pytest.raises(UserError, match="chat_template.jinja line 2 has a byte that is not utf-8"):
        chat_template.read_templates(tmp_path, {})


@pytest.mark.parametrize(
    ("source", "written"),
    [
        (
            "{{ dict(a=1) }} {{ dict([('b', 2)]) }} {{ dict.fromkeys('c') }}",
            "{'a': 1} {'b': 2} {'c': None}",
        ),
        ("{% set n = namespace({'a': 1}, self=2) %}{% set n.b = 3 %}{{ n.a }}{{ n.self }}{{ n.b }}", "123"),
        ("{% set a, b = 2 ** 3, '-' * 2 %}{% for m in messages %}{{ loop.length * a }}{{ b }}{% endfor %}", "8--"),
        ("{{ dict.clear(messages[0]) }}", None),
        ("{{ dict.update(messages[0], content='other') }}", None),
        ("{{ namespace(_a=1) }}", None),
        ("{{ namespace({'__html__': 1}) }}", None),
        ("{% set n = namespace() %}{% set n._a = 1 %}", None),
    ],
)
def test_dict_and_namespace_are_as_in_transformers(source, written):
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = [dict(USER)]
    if written:
        assert chat_template.fill(source, {"messages": messages}) == written
        assert render_jinja_template([messages], chat_template=source)[0] == [written]
    else:
        with pytest.raises(UserError, match="chat template failed"):
            chat_template.fill(source, {"messages": messages})
        with pytest.raises(jinja2.TemplateError):
            render_jinja_template([messages], chat_template=source)
    assert messages == [USER]


class Talks:
    def __init__(self, first="Go", reply="log line. " * 100_000):
        self.first, self.reply = first, reply

    def reset(self, seed):
        return self.first, {}

    def step(self, action):
        return self.reply, float(len(action) % 2), False, False, {}


def test_a_huge_observation_is_cut_before_it_is_tokenized_or_logged(model, tmp_path, monkeypatch):
    encode, lengths = nanorl.pretrained.Chat.encode_observation, []

    def measured(chat, observation):
        lengths.append(len(observation))
        return encode(chat, observation)

    monkeypatch.setattr(nanorl.pretrained.Chat, "encode_observation", measured)
    huge = train(model, tmp_path / "huge", env=Talks, reward=(), steps=1)
    assert lengths and max(lengths) < 1000 and (huge / "samples.jsonl").stat().st_size < 100_000
    short = train(model, tmp_path / "short", env=partial(Talks, reply="log line. " * 5), reward=(), steps=1)
    assert [row["completion"] for row in samples(huge)] == [row["completion"] for row in samples(short)]


def test_a_huge_first_observation_is_refused_before_it_is_tokenized(model, tmp_path):
    with pytest.raises(UserError, match="the prompt has 10,000,000 characters"):
        train(model, tmp_path / "run", env=partial(Talks, first="a" * 10**7), reward=(), steps=1)


def test_a_tool_call_that_is_nested_too_deep_is_the_models_mistake():
    call = functions.Call("f", {"x": json.loads("[" * 600 + "]" * 600)})
    done = functions.run({"f": lambda x: x}, call, seconds=10)
    assert done.failed and "nested more than 32 deep" in done.result and done.arguments is None


def test_an_escape_code_in_a_fields_name_is_shown_and_not_obeyed(model, tmp_path, capsys):
    train(model, tmp_path / "run", algo="sft", data=CASES / "data" / "escape_in_field.jsonl", reward=(), steps=1)
    printed = "".join(capsys.readouterr())
    assert "\\x1b[31mscore" in printed and "\x1b" not in printed


@pytest.mark.parametrize("write", [console.say, console.note, console.warn, lambda text: print(UserError(text))])
def test_every_message_has_its_control_characters_escaped(write, capsys):
    write("a\x1b[2J\x9b\r\x07\tb\nc")
    assert "a\\x1b[2J\\x9b\\x0d\\x07\tb\nc" in "".join(capsys.readouterr())


# Random input gets a result or a UserError

COLUMNS = ["prompt", "question", "messages", "conversations", "instruction", "input", "text", "answer", "reward_model"]
COLUMNS += ["completion", "chosen", "rejected", "system", "tools", "history", "label", "summaries", "info", "summary"]
FIELDS = ["role", "content", "from", "value", "tool_calls", "function_call", "function", "name", "arguments", "text"]
LEAVES = [None, True, 0, 1, -2.5, 10**400, "", " ", "Q", "user", "assistant", "tool", "system", "[]", "{", "#### 7"]


def random_cell(random, depth=0):
    def inner():
        return random_cell(random, depth + 1)

    def message():
        usual = random.choice([USER, REPLY, USER | {"role": "system"}, REPLY | {"tool_calls": [{"name": "f"}]}])
        return usual | ({random.choice(FIELDS): inner()} if random.random() < 0.3 else {})

    makers = [
        lambda: random.choice(LEAVES),
        lambda: [message() for _ in range(random.randrange(4))],
        lambda: [inner() for _ in range(random.randrange(3))],
        lambda: {name: inner() for name in random.sample(FIELDS, 2)},
        lambda: random.choice([json.dumps, repr])(inner()),
    ]
    return random.choices(makers, [4, 4, 1, 1, 1])[0]() if depth < 3 else makers[0]()


def test_any_rows_are_read_or_refused(tmp_path):
    random, read = Random(0), 0
    for _ in range(1500):
        columns = random.choice([["prompt"], ["messages"], ["chosen", "rejected"], ["subreddit", "title", "post"], []])
        columns = [*dict.fromkeys(columns + random.sample(COLUMNS, random.randint(1, 3)))]
        rows = [{column: random_cell(random) for column in columns} for _ in range(random.randint(1, 2))]
        path = write_rows(tmp_path / "a.jsonl", rows)
        if random.random() < 0.3:
            (path := tmp_path / "a.csv").write_text(table(columns, *(list(row.values()) for row in rows)))
        try:
            problems = read_problems(path, TaskSettings(prompt_template=random.choice([None, None, "{prompt}!"])))
        except UserError:
            continue
        assert all(isinstance(problem.key, str) and isinstance(problem.chat(), list) for problem in problems)
        read += 1
    assert 250 < read < 1250


def test_any_log_is_read_or_refused(tmp_path):
    numbers = [
        "1",
        "-0.5",
        "1e999",
        "nan",
        "-inf",
        "9" * 400,
        "9" * 5000,
        "٣",
        "1e-",
        "None",
        "[" * 2000,
        "true",
        '"a"',
    ]
    names = ["step", "_step", "loss", "epoch", "train/reward", "actor/entropy", "val-core/a/reward/mean@1", "", "é"]
    forms = ["step:# - @:# - @:#", "{'@': #, '@': #}", '{"@": #, "@": #}', "wandb: @ #", "ppo_epoch_idx # approxkl #"]
    forms += ['{"log_history": [{"@": #}, #]}', "[#]", "\x1b[1m> #"]
    random, read = Random(0), 0
    for _ in range(1000):
        form = "\n".join(random.choices(forms, k=random.randint(1, 3)))
        filled = (random.choice({"#": numbers + ["2"] * 9, "@": names}.get(letter, letter)) for letter in form)
        content = bytearray(random.choice([bytes] * 4 + [gzip.compress])("".join(filled).encode()))
        if random.random() < 0.3:
            content[random.randrange(len(content))] = random.randrange(256)
        (tmp_path / "log").write_bytes(content)
        try:
            log = logs.read(tmp_path / "log")
        except UserError:
            continue
        assert log.summary() and all(isinstance(x, int | float) for name in log.names() for x in log.values(name))
        read += 1
    assert 300 < read < 900


def test_any_response_and_any_gold_answer_get_a_verdict(monkeypatch):
    monkeypatch.setattr("nanorl.answers.latex._ask", lambda *_: False)  # math-verify has a process of its own
    parts = [
        *"017/.,;-e^_{}()[]$%=!# \n\0²٣½√€⟦⟧\ud800",
        "9" * 5000,
        "1e999",
        "1/0",
        "{" * 2000,
        "(" * 2000,
        " or ",
        "A",
    ]
    parts += [r"\boxed{", r"\frac", r"\text{", "\\", "####", "Answer:", "<answer>", "</answer>", "</think>", " cm"]
    random, right = Random(0), 0
    weights = [0.05 if len(part) > 100 else 1 for part in parts]
    for _ in range(2000):
        gold, other = ("".join(random.choices(parts, weights, k=random.randrange(8))) for _ in range(2))
        response = random.choice(["{}", "\\boxed{{{}}}", "Answer: {}"]).format(random.choice([gold, other]))
        right += check.is_correct(response, gold)
        hash((check.vote(response, gold), check.is_marked(response), check.fault_of(check.gold_of(gold))))
    assert 200 < right < 1200
