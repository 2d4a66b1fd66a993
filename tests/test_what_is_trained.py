"""The model is trained on what the user's data means, and --dry-run shows how that was read."""

import json
import re
import shutil
from itertools import compress

import pytest

import nanorl
from nanorl import UserError
from nanorl.data.reader import read_problems
from nanorl.data.settings import TaskSettings
from nanorl.run.cli import main
from tests.internals import given_episodes, load_split
from tests.support import CASES, QUICK, ROOT, flags, metrics, random_model, resume, train, write_rows

DATA = CASES / "data"
TOOLS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|end|>{% endfor %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    templates = {path.stem: path.read_text() for path in (CASES / "templates").iterdir()}
    templates["tools"] = TOOLS + "{% if add_generation_prompt %}[assistant]{% endif %}"
    folders = {name: random_model(tmp_path_factory.mktemp(name) / "model", eos_token_id=256) for name in templates}
    for name, folder in folders.items():
        (folder / "chat_template.jinja").write_text(templates[name])
    return folders | {"plain": random_model(tmp_path_factory.mktemp("plain") / "model", eos_token_id=256)}


@pytest.fixture
def dry_run(models, capsys, tmp_path):
    """All that the command prints for a file of the cases, or for rows. Every row is both trained on and held out."""

    def run(data, template="chat", status=0, **settings):
        path = DATA / data if isinstance(data, str) else write_rows(tmp_path / "rows.jsonl", data)
        given = {"model": models[template], "data": path, "eval_data": path, "algo": "sft", "device": "cpu"} | settings
        assert main(["train", "--dry-run", *flags(**given)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def trained(models):
    """The trained text of every example in a file."""

    def texts(data, **settings):
        policy = nanorl.load(models["chat"], device="cpu")
        episodes = given_episodes(policy, DATA / data if isinstance(data, str) else data, **settings)
        return [policy.tokenizer.decode(list(compress(each.completion, each.acted))) for each in episodes]

    return texts


def test_answers_that_are_marked_as_bad_are_not_imitated(trained, capsys):
    assert trained("label_false.jsonl") == ["13", "17"]
    assert "skipped 2 of 4 rows, with a label such as false or 0" in capsys.readouterr().err
    assert trained("weight_zero.jsonl") == trained("weight_zero.jsonl", all_turns=True) == ["5", "9", "13"]
    rows = [{"instruction": "Q", "output": text, "kto_tag": tag} for text, tag in [("bad", "False"), ("good", "True")]]
    assert trained(rows) == ["good"]
    turns = [("human", "Q", None), ("gpt", "good", None), ("human", "Sure?", None), ("gpt", "bad", False)]
    assert trained([{"conversations": [{"from": a, "value": b, "train": c} for a, b, c in turns]}]) == ["good"]
    with pytest.raises(UserError, match="weight must be 0 or 1, not 0.5"):
        trained([{"messages": [user("Q"), assistant("A", weight=0.5)]}])


def test_a_label_that_cannot_be_a_verdict_removes_no_row(trained):
    assert len(trained("class_labels.jsonl", completion_column="label")) == 6
    assert len(trained([{"prompt": "Q", "completion": "A", "label": number} for number in range(3)])) == 3


@pytest.mark.parametrize("labels", [(True, False, ""), (True, False, "n/a"), ("Yes", "No", None), (1.0, -1.0, 1.0)])
def test_labels_are_read_in_their_usual_spellings_and_despite_a_gap(labels, trained):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in zip("ABC", labels, strict=True)]
    assert trained(rows, label_column="label") == ["A", "C"]


@pytest.mark.parametrize("mark", [{"label": False}, {"loss_mask": 0}, {"masked": True}, {"trainable": False}])
def test_a_message_may_be_marked_as_bad_in_other_ways(mark, trained):
    assert trained([{"messages": [user("Q"), assistant("good"), user("Sure?"), assistant("bad", **mark)]}]) == ["good"]


def test_an_unknown_mark_and_an_empty_answer_are_reported(dry_run):
    assert "an answer's deleted is ignored" in dry_run([{"messages": [user("Q"), assistant("A", deleted=True)]}])
    said = dry_run([{"prompt": "Q", "completion": ""}])
    assert "an answer is empty" in said and "completion (empty in 1 of the rows" in said


def test_a_small_file_trains_even_if_the_rows_chosen_for_evaluation_are_all_skipped(models, tmp_path):
    for good in ({0, 1}, {2, 3}):  # one of the two has a bad row held out
        rows = [{"prompt": str(number), "completion": "A", "label": number in good} for number in range(4)]
        out = train(models["plain"], tmp_path / str(min(good)), algo="sft", data=rows, steps=1)
        assert metrics(out)[-1]["eval/problems"] == 1


def test_roles_are_mapped_and_others_are_refused_by_name(dry_run):
    assert "[user]What is 2 + 3?<|end|>[assistant]«5<|end|>»" in dry_run("role_human.jsonl")
    assert "tokens:\n[user]10+1=<|end|>[assistant]\n" in dry_run("role_capital.jsonl", algo="grpo")
    said = dry_run([{"messages": [{"role": "narrator", "content": "Q"}, assistant("A")]}], status=2)
    assert "line 1 has a message with the role 'narrator'" in said


def test_sharegpts_tool_calls_reach_the_model(dry_run):
    call = json.dumps([{"type": "function", "function": {"name": "stock", "arguments": {"bin": 2}}}])
    said = dry_run("sharegpt_tools.jsonl", "tools")
    assert f"[assistant]«{call}<|end|>»[tool]33<|end|>[assistant]«There are 33.<|end|>»" in said
    assert "does not reach" not in said
    for template in ("chat", "plain"):
        tagged = '«<tool_call>{"name": "stock", "arguments": {"bin": 2}}</tool_call><|end|>»'
        assert tagged in dry_run("sharegpt_tools.jsonl", template)
        said = dry_run("sharegpt_tools.jsonl", template, trust_template=True)
        assert "in 3 of 3 rows, a tool call does not reach the model" in said and "<tool_call>" not in said


def test_arguments_that_are_json_text_are_not_quoted_twice(dry_run):
    calls = [{"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}]
    assert '"arguments": {"a": 1}' in dry_run([{"messages": [user("Q"), assistant(None, tool_calls=calls)]}], "tools")


def test_the_target_is_what_the_template_renders(dry_run):
    assert "[assistant]«<think>Count on 3 from 2.</think>5<|end|>»" in dry_run("reasoning_field.jsonl")
    said = dry_run("reasoning_field.jsonl", "opens_think", status=2)
    assert re.search("line 1: the reasoning_content of an assistant message does not reach.*--trust-template", said)
    said = dry_run("reasoning_field.jsonl", "opens_think", trust_template=True)
    assert "[assistant]«5<|end|>»" in said and "the reasoning_content of an assistant message does not reach" in said


@pytest.mark.parametrize(
    ("template", "settings", "answer", "shown"),
    [
        ("opens_think", {}, "<think>\nHm.\n</think>5", "[assistant]<think>\n«Hm.\n</think>5<|end|>»"),
        ("opens_think", {}, "<think>Hm.</think>5", "[assistant]«<think>Hm.</think>5<|end|>»"),
        ("opens_think", {}, "Hm.</think>5", "[assistant]<think>\n«Hm.</think>5<|end|>»"),
        ("chat", {"chat_arg": "enable_thinking=false"}, "5", "[assistant]<think></think>«5<|end|>»"),
        (
            "chat",
            {"chat_arg": "enable_thinking=false"},
            "<think>Hm.</think>5",
            "[assistant]«<think>Hm.</think>5<|end|>»",
        ),
    ],
)
def test_think_is_opened_once_and_closed_once(template, settings, answer, shown, dry_run):
    assert shown in dry_run([{"prompt": "Q", "completion": answer}], template, **settings)
    assert dry_run("think_in_answer.jsonl", "opens_think").count("<think>") == 1


def test_earlier_answers_are_trained_unless_a_flag_says_no(dry_run):
    rows = [{"messages": [message for n in "123" for message in (user(f"Q{n}"), assistant(f"A{n}"))]}]
    assert re.findall("«(A.*?)»", dry_run(rows, all_turns=False)) == ["A3<|end|>"]
    said = dry_run(rows)
    assert "[user]Q1<|end|>[assistant]«A1<|end|>»[user]Q2<|end|>[assistant]«A2<|end|>»[user]Q3<|end|>" in said
    assert re.findall("«(A.*?)»", dry_run(rows, "plain", all_turns=True)) == ["A1<|end|>", "A2<|end|>", "A3<|end|>"]


def test_all_turns_train_and_evaluation_still_asks_the_last_question(models, tmp_path):
    rows = [{"messages": [user(f"Q{n}"), assistant("A"), user("Sum?"), assistant("7")], "answer": 7} for n in range(4)]
    out = train(models["chat"], tmp_path, algo="sft", data=rows, all_turns=True, max_new_tokens=40, steps=1)
    assert metrics(out)[-1]["grad_norm"] > 0 and "eval/accuracy" in metrics(out)[-1]


@pytest.mark.parametrize(
    ("file", "unused"),
    [
        ("choices.jsonl", "choices"),
        ("context_later.jsonl", "context"),
        ("code_tasks.jsonl", "code, test_list"),
        ("images.jsonl", "images"),
    ],
)
def test_every_unused_column_is_named(file, unused, dry_run):
    assert f"  unused: {unused}\n" in dry_run(file)


def test_the_reading_is_shown_in_a_real_run_and_follows_the_flags(models, tmp_path, capsys):
    train(models["plain"], tmp_path, data=DATA / "choices.jsonl", steps=0, prompt_template="{prompt} {choices}")
    said = capsys.readouterr().err
    assert "--prompt-template: prompt, choices\n  prompt: question\n" in said and "unused" not in said
    load_split(data=DATA / "choices.jsonl", hold_out=False, prompt_template="{choices}")
    said = capsys.readouterr().err
    assert "unused: question\n" in said and "--prompt-template turns 3 different prompts into 1" in said
    load_split(data=ROOT / "data" / "layouts" / "verl.parquet")
    assert "prompt: prompt\n  gold answer: reward_model.ground_truth\n" in capsys.readouterr().err


def test_an_empty_cell_is_reported_and_no_other_column_stands_in(dry_run, tmp_path):
    assert [problem.answer for problem in read_problems(DATA / "fallback.csv")] == ["2", None]
    assert "gold answer: answer (empty in 1 of the rows, first in fallback.csv line 3)" in dry_run("fallback.csv")
    rows = [{"prompt": "Q", "completion": "So 7.", "answer": 7}, {"prompt": "R", "answer": 8}]
    assert "skipped 1 of 2 rows, with no completion" in dry_run(rows)
    write_rows(tmp_path / "train-0.jsonl", [{"prompt": "Q", "answer": 7}])
    write_rows(tmp_path / "train-1.jsonl", [{"prompt": "R", "solution": "8"}])
    assert [problem.answer for problem in load_split(data=tmp_path, hold_out=False).held_out] == ["7", None]


def test_two_spellings_of_a_column_need_the_flag(dry_run):
    rows = [{"prompt": "Q", "Answer": "7", "answer": "8"}]
    assert "['Answer', 'answer']. Choose one with --answer-column" in dry_run(rows, status=2)
    assert "«7<|end|>»" in dry_run(rows, answer_column="Answer")


def test_a_named_completion_column_wins_over_the_last_message(trained):
    assert trained([{"messages": [user("Q"), assistant("draft")], "edited": "final"}], completion_column="edited") == [
        "final"
    ]


def test_a_completion_that_is_an_object_is_imitated_as_json(trained):
    assert trained([{"prompt": "Q", "output": {"from": "Oslo", "ok": True}}]) == ['{"from": "Oslo", "ok": true}']


def test_one_answered_conversation_makes_them_all_conversations(trained, capsys):
    rows = [{"messages": [user("Q"), assistant("So 1.")], "answer": 1}, *[{"messages": [user("R")], "answer": 2}] * 2]
    assert trained(rows) == ["So 1."] and "skipped 2 of 3 rows, with no completion" in capsys.readouterr().err
    assert trained([{"messages": [user("Q"), assistant("A"), user("Thanks")]}]) == ["A"]


def test_messages_in_a_table_never_stay_text(dry_run):
    as_numpy_prints_them = f"[{user('Q')}\n {assistant('A')}]"
    for cell in (as_numpy_prints_them, "\n" + json.dumps([user("Q"), assistant("A")])):
        assert "[user]Q<|end|>[assistant]«A<|end|>»" in dry_run([{"messages": cell}])
    assert "line 1 has a list of messages that is cut off" in dry_run([{"messages": cell[:-9]}], status=2)
    assert "«[{" in dry_run([{"prompt": "Q", "completion": '[{"role": "engineer", "age": 3}]'}])


def test_a_list_of_texts_is_no_completion_and_does_not_stop_rl(dry_run):
    rows = [{"prompt": "Q", "solution": ["step a", "step b"], "answer": 1}]
    assert "1 training rows" in dry_run(rows, algo="grpo") and "--completion-column" in dry_run(rows, status=2)


def test_tool_calls_in_older_and_empty_forms_are_read(dry_run):
    call = assistant(None, function_call={"name": "f", "arguments": "{}"})
    chat = [user("Q"), call, {"role": "function", "content": {"n": 1}}, assistant("A", tool_calls="[]")]
    assert '"arguments": {}}}]<|end|>»[tool]{"n": 1}<|end|>[assistant]«A<|end|>»' in dry_run(
        [{"messages": chat}], "tools"
    )


@pytest.mark.parametrize("algo", ["grpo", "sft", "reward"])
def test_a_row_that_the_template_refuses_is_named(algo, models, dry_run, tmp_path):
    model = shutil.copytree(models["plain"], tmp_path / "model")
    refusal = "{{ raise_exception('No R') if messages[0].content == 'R' }}"
    (model / "chat_template.jinja").write_text(refusal + TOOLS)
    rows = [{"prompt": prompt, "chosen": "A", "rejected": "B", "answer": 1} for prompt in "QR"]
    said = dry_run(rows, algo=algo, model=model, answer_column="answer", status=2)
    assert "rows.jsonl line 2: the model's chat template failed: No R" in said


def test_a_token_without_an_embedding_is_named(models, dry_run, tmp_path):
    model = shutil.copytree(models["plain"], tmp_path / "model")
    (model / "added_tokens.json").write_text('{"<think>": 257}')
    assert "line 1 has the token '<think>'" in dry_run([{"prompt": "Q", "answer": "<think>"}], model=model, status=2)
    with pytest.raises(UserError, match="no embedding"):
        nanorl.load(model).generate(["<think>"])


def test_a_prompt_that_has_been_through_the_template_stops_the_run_and_names_raw(dry_run):
    assert "give --raw" in dry_run("templated.jsonl", algo="grpo", status=2)
    assert "give --raw" in dry_run([{"prompt": "<|im_start|>user\nQ", "answer": 1}], algo="grpo")  # another model's
    assert "--raw." not in dry_run("templated.jsonl", algo="grpo", raw=True) + dry_run("questions.jsonl", algo="grpo")


def test_a_template_without_special_tokens_is_noticed_too(models, dry_run, tmp_path):
    model = shutil.copytree(models["plain"], tmp_path / "model")
    (model / "chat_template.jinja").write_text("[INST] {{ messages[-1].content }} [/INST]")
    said = dry_run([{"prompt": "[INST] Q [/INST]", "answer": 1}], algo="grpo", model=model, status=2)
    assert "ends with '[/INST]', which the chat template adds again" in said
    said = dry_run("questions.jsonl", algo="grpo", model=model, system_prompt="Be brief.", status=2)
    assert "a system message does not reach the model" in said


@pytest.mark.parametrize("settings", [{}, {"completion_column": "messages"}])
def test_a_prompt_beside_its_conversation_is_asked_once(settings, dry_run):
    said = dry_run("prompt_and_messages.jsonl", **settings)
    assert "marked:\n[user]What is 2 + 3?<|end|>[assistant]«5<|end|>»\n" in said and "does not reach" not in said
    said = dry_run([{"prompt": "Be brief.", "messages": [user("Q"), assistant("A")]}], **settings)
    assert "the prompt column does not reach the model" in said


def test_sharegpts_pairs_are_read_and_shown(dry_run):
    said = dry_run("sharegpt_pairs.jsonl", algo="reward")
    assert "3 training rows" in said
    assert re.findall(r"\[user\]What is 2 \+ 1\?<\|end\|>\[assistant\]«(.)<\|end\|>»", said) == ["3", "2"]


def test_a_prompt_is_joined_to_messages_that_lack_it_or_else_reported(dry_run):
    system = {"role": "system", "content": "S"}
    rows = [{"prompt": "Q", "chosen": [system, assistant("A")], "rejected": [system, assistant("B")]}]
    assert "[system]S<|end|>[user]Q<|end|>[assistant]«A" in dry_run(rows, algo="reward")
    rows = [{"prompt": "Q", "chosen": [user("R"), assistant("A")], "rejected": [user("R"), assistant("B")]}]
    assert "the column prompt does not reach the model" in dry_run(rows, algo="reward")
    rows = [{"prompt": [system, user("Q")], "messages": [user("Q"), assistant("A")]}]
    assert "[system]S<|end|>[user]Q<|end|>[assistant]«A" in dry_run(rows)
    rows = [{"prompt": [user("Q")], "completion": [user("R"), assistant("A")]}]
    assert "the prompt column does not reach the model" in dry_run(rows)


def test_column_flags_count_beside_pairs(dry_run):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B", "answer": 4}]
    assert "«B<|end|>»" in dry_run(rows, completion_column="rejected")
    assert "gold answer: answer" in dry_run(rows, algo="grpo", answer_column="answer")


def test_a_pair_keeps_the_fields_of_its_messages(dry_run):
    chosen, rejected = (assistant("5", reasoning_content=text) for text in ("Count.", "Guess."))
    rows = [{"prompt": "Q", "chosen": chosen, "rejected": rejected}]
    assert "<think>«Guess.</think>5<|end|>»" in dry_run(rows, algo="reward")
    said = dry_run(rows, "opens_think", algo="reward", trust_template=True, status=2)
    assert "differ only in what does not reach the model" in said


def test_a_path_of_any_name_is_opened_and_never_taken_for_a_prompt(models, tmp_path, capsys):
    (tmp_path / "folder").mkdir()
    paths = [tmp_path / "folder", tmp_path / "my rows.jsonl", tmp_path / "ROWS.NDJSON"]
    for number, file in enumerate([paths[0] / "train.jsonl", *paths[1:]]):
        write_rows(file, [{"prompt": f"{number}+{other}=", "answer": 1} for other in range(4)])
    assert nanorl.Config(data=list(map(str, paths))).data == tuple(map(str, paths))
    assert main(["train", *flags(**QUICK | {"steps": 0}, model=models["plain"], data=paths, out=tmp_path / "run")]) == 0
    assert "11 training rows" in capsys.readouterr().out

    paths[1].unlink()
    (tmp_path / "mine.toml").write_text('data = ["folder", "my rows.jsonl"]')
    for given in ({"data": paths}, {"recipe": tmp_path / "mine.toml"}, {"out": tmp_path / "run", "resume": True}):
        assert main(["train", *flags(model=models["plain"], **given)]) == 2
        assert str(paths[1]) in capsys.readouterr().err


def test_data_may_be_repeated_and_each_file_has_its_own_columns(models, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(DATA)
    files = ["questions.jsonl", "gold_column.jsonl"]
    settings = QUICK | {"model": models["plain"], "data": files, "eval_data": files, "steps": 0, "eval_problems": 9}
    assert main(["train", *flags(**settings, out=tmp_path)]) == 0
    said = "".join(capsys.readouterr())
    assert "6 training rows, 6 for evaluation" in said and "prompt: question" in said and "prompt: prompt" in said
    asked = flags(model=models["plain"], data=files, max_new_tokens=2, json=True, out=tmp_path / "answers.jsonl")
    assert main(["sample", *asked]) == 0 and json.loads(capsys.readouterr().out)["problems"] == 6
    monkeypatch.chdir(tmp_path)
    assert metrics(resume(tmp_path, steps=1))[-1]["eval/problems"] == 6
    assert nanorl.Config(data=[DATA / name for name in files]).data == tuple(str(DATA / name) for name in files)


@pytest.mark.parametrize("template", ["{{ question }}", "Solve {}", "Solve $question"])
def test_a_prompt_template_without_a_field_is_blamed(template):
    with pytest.raises(UserError, match="--prompt-template .* has no field.*'question'"):
        read_problems(DATA / "questions.jsonl", TaskSettings(prompt_template=template))


def test_a_column_in_braces_that_is_not_filled_in_gets_a_warning(capsys):
    template = r'{question} {{ choices }} {choices[0]} \boxed{answer} {{"answer": 1}}'
    read_problems(DATA / "choices.jsonl", TaskSettings(prompt_template=template))
    assert re.findall(r"template: (.*) stays as text", capsys.readouterr().err) == ["{{ choices }}", "{choices[0]}"]


def test_an_empty_cell_fills_a_field_with_nothing_and_is_counted(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question,my-notes\nQ,N\nR,\n")
    task = load_split(data=tmp_path / "a.csv", hold_out=False, prompt_template="{prompt}/{my_notes}/{my-notes}")
    assert [problem.prompt for problem in task.held_out] == ["Q/N/{my-notes}", "R//{my-notes}"]
    said = capsys.readouterr().err
    assert "my_notes (empty in 1 of the rows, first in a.csv line 3)" in said and "write {my_notes}" in said
