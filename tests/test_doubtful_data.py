"""Data is read as it was meant. Where nanorl would have to guess, it stops before it opens the model."""

import json
import re
import shutil

import pytest

import nanorl
from nanorl import Config, UserError
from nanorl.run.cli import main
from tests.internals import given_episodes, prompt_ids
from tests.sums import FEW_SUMS
from tests.support import CASES, flags, metrics, resume, train, write_rows

DATA = CASES / "data"
PAIRS = [{"prompt": "Q", "chosen": "A", "rejected": "B"}]


@pytest.fixture(scope="module")
def policy(model):
    return nanorl.load(model, device="cpu")


@pytest.fixture
def refusal(tmp_path, capsys):
    """The error of a run whose model does not exist, so it must come before the model is opened."""

    def run(**settings):
        assert main(["train", *flags(model=tmp_path / "no" / "model", out=tmp_path / "run", **settings)]) == 2
        return capsys.readouterr().err.rpartition("error: ")[2]

    return run


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def ids(policy, *texts):
    return [policy.tokenizer.encode(text) for text in texts]


def test_sft_stops_at_a_label_of_0_and_1_and_either_flag_settles_it(policy, refusal):
    data = DATA / "class_label.csv"
    assert re.search("class_label.csv line .*--label-column none.*--label-column label", refusal(algo="sft", data=data))
    for column, answers in [("none", ["no", "yes"] * 5), ("label", ["yes"] * 5)]:
        episodes = given_episodes(policy, data, label_column=column)
        assert [episode.completion[:-1] for episode in episodes] == ids(policy, *answers)
    assert len(prompt_ids(policy, data)) == 10  # RL has no use for the label


@pytest.mark.parametrize(
    ("column", "labels"),
    [("completion", ("yes", "no")), ("completion", ("good", "bad")), ("output", (1, -1)), ("answer", (True, False))],
)
def test_other_labels_that_may_be_classes_stop_sft_too(column, labels, policy):
    with pytest.raises(UserError, match="data row 2: the column label"):
        given_episodes(policy, [{"prompt": "Q", column: "A", "label": label} for label in labels])


@pytest.mark.parametrize(
    ("name", "content", "said", "doubt", "rows"),
    [
        ("quote_joins.csv", None, "joins lines 3 to 6 of quote_joins.csv", "multiline-cells", 3),
        ("openq.tsv", None, "joins lines 2 to 4 of openq.tsv", "multiline-cells", None),
        ("a.csv", 'question,answer\n"Hello,1\nb, c and d,2\nsay bye",3', "joins lines 2 to 4", "multiline-cells", 1),
        ("a.csv", 'question, answer\n"Hello, 1\nIt is 5", 2', "joins lines 2 to 3", "multiline-cells", 1),
        ("a.csv", "question,answer\nQ,4\nR,5\nTotal,9\n,\n", "a.csv line 4 looks like", "total-row", 3),
        ("lost_backslash.jsonl", None, r"line 1 and 2 more rows: the backslash of \frac", "control-characters", 3),
        ("latex.jsonl", None, r"line 1: the backslash of \frac, \times, \boxed", "control-characters", None),
        ("a.jsonl", r'{"prompt": "$x \to 0$, $x \ne 0$"}', r"the backslash of \to, \ne was", "control-characters", 1),
        ("a.txt", b"a\ncaf\xe9\ncaf\xc3\xa9", "a.txt line 2 has a byte that is not utf-8", "damaged-text", 3),
        ("a.txt", b"\xef\xbb\xbfa\nb\xff", "a.txt line 2 has a byte that is not utf-8", "damaged-text", 2),
        ("shards_gap", None, "lacks 1 of its shards: train-00001-of-00003", "missing-shards", None),
    ],
    ids=range(11),
)
def test_a_doubt_stops_the_run_and_its_flag_settles_it(name, content, said, doubt, rows, policy, refusal, tmp_path):
    data = write(tmp_path / name, content) if content else DATA / name
    error = refusal(data=data)
    assert said in error and f"--allow {doubt}" in error
    prompts = prompt_ids(policy, data, allow=doubt)
    assert len(prompts) == rows if rows else prompts


@pytest.mark.parametrize(
    "prompts",
    [
        ["two\nlines"],
        ["Add 2, then\nadd 3."],
        ['Is "1,250"\nlarge?'],
        ["1,250\nand 3", "a\nb", "c\nd"],
        ["Total", "Sum of 2 and 3"],
        ["if x:\n\treturn \\frac\ntext\nnext\ne = 1"],
    ],
)
def test_ordinary_cells_raise_no_doubt(prompts, policy, tmp_path):
    lines = ['"{}",1'.format(prompt.replace('"', '""')) for prompt in prompts]
    data = write(tmp_path / "a.csv", "\n".join(["question,answer", *lines]))
    assert prompt_ids(policy, data) == ids(policy, *prompts)


def test_a_lost_backslash_in_a_flag_or_a_recipe_stops_the_run(refusal):
    data = DATA / "questions.jsonl"
    assert r"--system-prompt: the backslash of \boxed" in refusal(data=data, recipe=DATA / "boxed.toml")
    assert r"--prompt-template: the backslash of \frac" in refusal(data=data, prompt_template="{prompt} \frac")


def test_shards_are_missed_in_a_list_and_without_their_count(refusal, tmp_path):
    assert "train-00001-of-00003" in refusal(data=sorted((DATA / "shards_gap").iterdir()))
    for number in (0, 2):
        write_rows(tmp_path / f"train-0000{number}.jsonl", FEW_SUMS)
    assert "shards: train-00001." in refusal(data=tmp_path)


@pytest.mark.parametrize(
    "others",
    [
        ["train-00001.jsonl", "train_2.jsonl"],
        ["train.json"],
        ["data/Train2.jsonl"],
        ["train/a.jsonl"],
        ["test_2.jsonl"],
    ],
)
def test_a_folder_with_more_files_of_one_split_is_refused(others, policy, refusal, tmp_path):
    for name in ["train.jsonl", "test.jsonl", *others]:
        write(tmp_path / name, json.dumps({"prompt": name, "answer": 1}))
    error = refusal(data=tmp_path)
    assert all(name in error for name in others) and "--allow unread-files" in error
    assert prompt_ids(policy, tmp_path, allow="unread-files") == ids(policy, "train.jsonl")


def test_a_folders_other_data_files_are_listed(policy, tmp_path, capsys):
    for name in ["train.jsonl", "extra.jsonl", "dataset_info.json", "README.txt"]:
        write(tmp_path / name, json.dumps({"prompt": name}))
    assert prompt_ids(policy, tmp_path) == ids(policy, "train.jsonl")
    assert "are not read: ['extra.jsonl']" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "prompts"),
    [
        ("cp1251", ["Сколько будет два плюс два?", "Сколько будет три плюс два?"]),
        ("cp932", ["二たす二はいくつですか", "三たす二はいくつですか"]),
        ("gb18030", ["小明有几个苹果", "二加二等于几"]),
        ("big5hkscs", ["小明有幾個蘋果", "二加二等於幾"]),
        ("cp949", ["이 더하기 이는 얼마입니까"]),
        ("cp1250", ["Ile to jest dwa dodać pięć?"]),
        ("cp1253", ["Πόσο κάνει δύο συν δύο", "Η Μαρία έχει τρία μήλα"]),
        ("cp1254", ["Ayşe'nin kaç elması kaldı?", "İki sayının toplamı kaçtır?", "Ağaçta beş kuş var."]),
        ("cp1255", ["כמה זה שתיים ועוד שתיים", "לדני יש שלושה תפוחים"]),
        ("cp1256", ["كم يساوي اثنان زائد اثنان", "مع أحمد ثلاث تفاحات"]),
        ("cp1257", ["Cik ābolu paliek Jānim?", "Kāda ir šo divu skaitļu summa?", "Grozā ir četri āboli."]),
        ("cp874", ["สองบวกสองเท่ากับเท่าไร", "สมชายมีส้มสามผล"]),
        ("cp1252", ["Quanto è due più tre?", "Qual è la metà di sei?"]),
        ("cp1252", [f"3 × {number} ÷ 2" for number in range(30)]),
    ],
)
def test_excels_code_pages_give_the_right_text(encoding, prompts, policy, tmp_path, capsys):
    text = "question,answer\r\n" + "".join(f"{prompt},{4 + place}\r\n" for place, prompt in enumerate(prompts))
    assert prompt_ids(policy, write(tmp_path / "a.csv", text.encode(encoding))) == ids(policy, *prompts)
    assert f"a.csv is read as {encoding}" in capsys.readouterr().err


def test_spanish_that_could_be_polish_is_refused_with_both_readings(policy, refusal, tmp_path):
    prompts = [f"El niño tiene {age} años. ¿Cuál será su edad mañana?" for age in range(10, 20)]
    prompts += [f"¿Cuántas manzanas tiene José si compra {count}?" for count in range(10, 20)]
    text = "question,answer\r\n" + "".join(f"{prompt},{4 + place}\r\n" for place, prompt in enumerate(prompts))
    data = write(tmp_path / "a.csv", text.encode("cp1252"))
    assert re.search("two readings: .*nińo.* in cp1250, or .*niño.* in cp1252. Give its --encoding", refusal(data=data))
    assert prompt_ids(policy, data, encoding="cp1252") == ids(policy, *prompts)


def test_a_flag_names_the_encoding(policy, refusal, tmp_path):
    data = write(tmp_path / "a.txt", "Πόσο κάνει;".encode("cp1253"))
    assert prompt_ids(policy, data, encoding="cp1253") == ids(policy, "Πόσο κάνει;")
    assert prompt_ids(policy, data, encoding=["utf-8", "cp1253"]) == ids(policy, "Πόσο κάνει;")
    assert "line 1 has a byte that is not utf-8" in refusal(data=data, encoding="utf-8")
    assert "--encoding takes a name such as" in refusal(data=data, encoding="hex")


def test_a_run_from_before_these_stops_resumes_on_the_same_rows(model, tmp_path):
    folder = shutil.copytree(DATA / "shards_gap", tmp_path / "shards")
    write_rows(folder / "train_2.jsonl", FEW_SUMS)
    names = ["class_label.csv", "quote_joins.csv", "lost_backslash.jsonl", "cp1251.csv"]
    doubts = ["multiline-cells", "control-characters", "missing-shards", "unread-files", "unclear-labels"]
    data = [folder, *(DATA / name for name in names)]
    out = train(model, tmp_path / "run", algo="sft", data=data, allow=doubts, encoding=["utf-8", "cp1252"], steps=1)
    saved = json.loads((out / "config.json").read_text())
    for name in ("allow", "encoding"):
        del saved["settings"][name]
        saved["given"].remove(name)
    (out / "config.json").write_text(json.dumps(saved))
    assert metrics(resume(out, steps=2))[-1]["step"] == 2


@pytest.mark.parametrize("shared", [0, 2])
def test_a_score_is_called_held_out_only_if_it_is(shared, model, tmp_path, capsys):
    rows = FEW_SUMS[10 - shared : 14 - shared]
    as_chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    out = train(model, tmp_path, data=FEW_SUMS[:10], eval_data=as_chats, steps=1, keep_best=True)
    assert main(["report", str(out)]) == 0
    said = "".join(capsys.readouterr()).replace(str(tmp_path), "")
    assert bool(re.search("held.out", said)) == (not shared)
    assert ("step 1, evaluation (2 also in training): " in said) == bool(shared)


@pytest.mark.parametrize(
    ("algo", "setting"),
    [
        *[(algo, {"group_size": 8}) for algo in ("sft", "dpo", "reward")],
        *[(algo, {"temperature": 0.7}) for algo in ("dpo", "reward")],
        ("dpo", {"eval_samples": 4}),
        ("reward", {"token_budget": 100}),
    ],
)
def test_a_flag_for_sampling_is_refused_where_nothing_samples(algo, setting, tmp_path):
    ((name, value),) = setting.items()
    recipe = write(tmp_path / "a.toml", f"algo = '{algo}'\n{name} = {value}")
    for given in ({"algo": algo} | setting, {"recipe": recipe}):
        with pytest.raises(UserError, match=f"--{name.replace('_', '-')} does nothing with --algo {algo}"):
            Config(data=PAIRS, **given)


def test_sft_refuses_a_temperature_and_is_evaluated_at_that_of_its_task():
    with pytest.raises(UserError, match="--temperature does nothing to what SFT learns"):
        Config(algo="sft", temperature=0.7)
    assert Config(algo="sft", task="word-problems").temperature == 0.7


def test_a_recipes_suffix_may_be_in_capitals(tmp_path, monkeypatch):
    write(tmp_path / "recipe.TOML", "steps = 7")
    monkeypatch.chdir(tmp_path)
    assert Config(recipe="recipe.TOML").steps == 7
