"""sample.py --chat."""

import io
import json
from dataclasses import dataclass, field

import pytest
import torch

from nanorl.run import sample as sample_command
from nanorl.run.cli import main
from tests.support import random_model, train
from tests.test_tools import END, TAGGED, call


class Terminal(io.StringIO):
    def isatty(self):
        return True


@dataclass
class Played:
    status: int = 0
    out: str = ""
    err: str = ""
    prompts: list[str] = field(default_factory=list)  # all that the model read, in each turn


def chat_model(folder, context=4096):
    random_model(folder, eos_token_id=256, max_position_embeddings=context)
    (folder / "chat_template.jinja").write_text(TAGGED)
    return folder


@pytest.fixture(scope="module")
def templated(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture
def chat(monkeypatch, capsys):
    """Type `typed`. The model's logits make it write `script`, in which "^" is a Ctrl-C; without one, it is free."""
    answers = sample_command.answers

    def hold(model, typed, script, *flags):
        played, ids = Played(), []

        def write_the_next_token(model, inputs, logits):
            if script and logits is not None:
                token = ids.pop(0)
                if token is None:
                    raise KeyboardInterrupt
                return torch.full_like(logits, -1e4).index_fill(-1, torch.tensor(token), 0)

        def watched(model, assembly, settings):
            tokenizer = assembly.task.rules.chat
            if script and not played.prompts:
                (stop,) = tokenizer.encode("^")
                ids.extend(None if token == stop else token for token in tokenizer.backend.encode(script).ids)
            played.prompts.append(tokenizer.decode(assembly.task.rows[0].prompt, special=True))
            with model.register_forward_hook(write_the_next_token):
                return answers(model, assembly, settings)

        monkeypatch.setattr(sample_command, "answers", watched)
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8") if isinstance(typed, bytes) else typed
        )
        capsys.readouterr()
        played.status = main(["sample", "--model", str(model), "--chat", *flags])
        played.out, played.err = capsys.readouterr()
        return played

    return hold


def test_each_piped_line_is_a_turn_and_only_the_answers_are_printed(chat, templated):
    played = chat(templated, b"\xef\xbb\xbfone\r\n\n  \ntw\xff", f"A{END}B{END}C{END}", "zero")
    assert (played.status, played.out, played.err) == (0, "A\nB\nC\n", "")
    turns = ["user:zero", "assistant:A", "user:one", "assistant:B", "user:tw\ufffd", "assistant:"]
    assert played.prompts[-1] == f"{END}~".join(turns)


def test_it_prompts_as_the_run_did_and_keeps_tool_calls_as_messages(chat, templated, tmp_path):
    prompting = {"system_prompt": "Be brief.", "prompt_template": "Q: {prompt}", "tools": "calculator"}
    train(templated, tmp_path / "run", steps=0, **prompting)
    asked = call("calculator", expression="6*7")
    played = chat(tmp_path / "run", b"one\ntwo\n", f"{asked}{END}So 42.{END}B{END}")
    assert played.prompts[0].startswith("tools:")
    turns = ["system:Be brief.", "user:Q: one", "assistant:" + asked, "tool:42", "assistant:So 42.", "user:Q: two"]
    said = played.prompts[1].partition(END)[2].split(f"{END}~")
    assert said[:2] + said[3:] == [*turns[:2], *turns[3:], "assistant:"]
    assert (
        json.loads(said[2].removeprefix("assistant:<tool_call>").removesuffix("</tool_call>"))["name"] == "calculator"
    )


def test_without_a_template_each_line_stands_alone(chat, model, capsys):
    flags = ["--max-new-tokens", "8", "--json"]
    played = chat(model, b"1+2=\n1+2=\n", None, *flags)
    assert played.prompts == ["1+2=", "1+2="] and "each line alone" in played.err
    first, second = played.out.splitlines()
    assert main(["sample", "--model", str(model), *flags, "1+2="]) == 0
    assert first == capsys.readouterr().out.strip() != second


@pytest.mark.parametrize("flags", [["--max-new-tokens", "40"], []])
def test_the_oldest_turns_make_room_and_the_system_prompt_stays(flags, chat, tmp_path):
    small = chat_model(tmp_path / "model", context=100)
    played = chat(small, b"1\n2\n3\n4\n", f"A{END}B{END}C{END}D{END}", "--system-prompt", "S", *flags)
    assert played.out == "A\nB\nC\nD\n" and "only 1 of the earlier turns" in played.err
    assert played.prompts[-1] == f"{END}~".join(["system:S", "user:3", "assistant:C", "user:4", "assistant:"])


def test_a_line_that_cannot_fit_ends_a_pipe_but_costs_a_person_nothing(chat, tmp_path):
    small, typed = chat_model(tmp_path / "model", context=128), f"1\n{'x' * 200}\n2\n"
    piped = chat(small, typed.encode(), f"A{END}B{END}")
    assert (piped.status, piped.out) == (2, "A\n") and "the model reads 128 tokens" in piped.err
    played = chat(small, Terminal(typed), f"A{END}B{END}")
    assert played.status == 0 and "error: the model reads 128 tokens" in played.err
    assert played.prompts[-1] == f"{END}~".join(["user:1", "assistant:A", "user:2", "assistant:"])


def test_ctrl_c_stops_one_answer_in_a_terminal_and_everything_in_a_pipe(chat, templated):
    script = f"A{END}Hm^C{END}"
    played = chat(templated, Terminal("1\n2\n3\n"), script)
    assert (played.status, played.out) == (0, ">>> A\n>>> Hm>>> C\n>>> \n")
    assert played.prompts[-1] == f"{END}~".join(["user:1", "assistant:A", "user:3", "assistant:"])
    assert chat(templated, b"1\n2\n3\n", script).status == 130


def test_a_cut_off_answer_is_reported_and_control_characters_stay_text(chat, templated):
    played = chat(templated, b"1\n2\n", f"\x1b[2J\rB{END}", "--max-new-tokens", "5")
    assert played.out == "\\x1b[2J\\x0d\nB\n"
    assert played.err == "the answer was cut off by --max-new-tokens 5.\n"
    assert "assistant:\x1b[2J\r" in played.prompts[-1]


def test_it_does_not_go_with_an_evaluation(chat, model):
    played = chat(model, b"1\n", None, "--task", "addition")
    assert played.status == 2 and "either a prompt to continue or --chat" in played.err
