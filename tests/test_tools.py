"""Episodes with tools: the turn loop, the three formats, their limits, and training through them."""

import ast
import json
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from random import Random
from unittest import mock

import pytest
import tokenizers
import torch
from nanorl.run.setup import prepare
from nanorl.tasks.questions import encode

from nanorl import Config, UserError, sampler
from nanorl.collect import Collector, as_batch, demonstrations
from nanorl.data.problems import Problem
from nanorl.data.reader import read_problems
from nanorl.data.settings import TaskSettings
from nanorl.env import OneTurn, Step
from nanorl.logprobs import token_logprobs
from nanorl.pretrained import Pretrained
from nanorl.report import glossary
from nanorl.rollouts import Rollouts
from nanorl.sampler import Sampling
from nanorl.support.user_code import import_file
from nanorl.tasks.demonstrations import Imitation
from nanorl.tasks.scoring import Scorer, completion_of
from nanorl.tools.calculator import calculator
from nanorl.tools.functions import load_tools, schema
from tests.support import (
    CPU,
    QUICK,
    RL_ALGORITHMS,
    ROOT,
    assert_identical_runs,
    assert_same_run_up_to_rounding,
    flags,
    metrics,
    random_model,
    resume,
    run,
    samples,
    torchrun,
    train,
    train_without_curves,
    write_rows,
)

FILE = ROOT / "tests" / "tools.py"
END = "<|end|>"
# Written for these tests, in the manner of Qwen's templates and of Llama 3's.
TAGGED = (
    "{% if tools %}tools:{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>~{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BARE = TAGGED.replace("<tool_call>", "").replace("</tool_call>", "")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def environment(tmp_path, template=None, max_new_tokens=400, **settings):
    folder = random_model(tmp_path / "model", eos_token_id=256)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    source, given = Pretrained(folder), TaskSettings(**{"tools": ("calculator", f"{FILE}:repeat")} | settings)
    toolbox = prepare(source.tokenizer, given, load_tools(given))
    return source, Collector(source.tokenizer, Scorer([], []), Sampling(max_new_tokens=max_new_tokens), toolbox)


def play(source, world, script, prompt="Q"):
    """The real sampler and toolbox, with a policy that writes `script` token by token."""
    ids = iter(source.tokenizer._tokenizer.encode(script).ids)
    choices = defaultdict(lambda: next(ids, 0))  # each has its own random number, however often it is drawn

    def scripted(logits, uniform, *settings):
        return torch.tensor([choices[uniform.item()]]), torch.zeros(1)

    (question,) = encode([Problem(prompt, "4")], source.tokenizer, raw=False, limit=4000, toolbox=world.toolbox)
    with mock.patch.object(sampler, "draw", scripted):
        (attempt,) = world.attempt(source.load(), [question], range(1), "0")
    told = [token for token, acted in zip(attempt.episode.completion, attempt.episode.acted, strict=True) if not acted]
    return attempt, source.tokenizer.decode(told, special=True)


class Interrupting(OneTurn):
    """Every fourth id gets a reply."""

    def ends_turn(self, action):
        return action[-1] % 4 == 1 or super().ends_turn(action)

    def step(self, action):
        return Step(observation=[3, 4, 5][: 1 + action[-1] % 3]) if action[-1] % 4 == 1 else Step(terminated=True)


def test_trainer_and_sampler_agree_across_turns_and_no_gradient_reaches_a_tools_tokens(model):
    net = Pretrained(model).load()
    groups = [[Interrupting(prompt, [8, 16, 24]) for _ in range(6)] for prompt in ([1, 2], [7])]
    episodes = sampler.play(net, groups, [0, 1], Sampling(max_new_tokens=30))
    batch = Rollouts.of(episodes, CPU)
    told = sum(len(episode.told) for episode in episodes)
    assert told > 40 and batch.acted.sum() == (batch.length - batch.prompt_length).sum() - told
    logp, _ = token_logprobs(net, batch)
    torch.testing.assert_close(logp, batch.sampler_logp, atol=1e-5, rtol=0)
    one_by_one = sampler.play(net, groups, [0, 1], Sampling(max_new_tokens=30, max_rows=1))
    assert [e.completion for e in one_by_one] == [e.completion for e in episodes]

    # The output matrix gets sum(onehot - p) h over the policy's own positions, and nothing from the others.
    logp.sum().backward()
    trained, net.head.weight.grad = net.head.weight.grad, None
    everything = replace(
        batch, acted=(batch.acted.cumsum(-1) > 0) & (torch.arange(logp.shape[1]) < batch.length[:, None])
    )
    (token_logprobs(net, everything)[0] * batch.acted).sum().backward()
    torch.testing.assert_close(trained, net.head.weight.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("template", "settings", "script", "told"),
    [
        (None, {"tools": ("calculator",)}, "<<0.5*8=", "4>>"),
        (None, {}, call("calculator", expression="0.5*8"), "\n<tool_response>\n4\n</tool_response>\n"),
        (TAGGED, {}, call("calculator", expression="0.5*8") + END, "~tool:4<|end|>~assistant:"),
        (TAGGED, {}, 2 * call("repeat", text="a") + END, "~tool:aa<|end|>~tool:aa<|end|>~assistant:"),
        (BARE, {}, '{"name": "repeat", "parameters": {"text": "a"}}' + END, "~tool:aa<|end|>~assistant:"),
        (None, {"tools": (f"{FILE}:shout",), "tool_format": "inline"}, "<<a=", "A>>"),
    ],
)
def test_each_format(template, settings, script, told, tmp_path):
    attempt, heard = play(*environment(tmp_path, template, **settings), script + "It is 4." + END)
    assert heard == told and (attempt.turns, attempt.correct, attempt.episode.finished) == (2, 1, True)


def test_the_prompt_describes_the_tools_and_a_reward_sees_trls_messages(tmp_path):
    source, world = environment(tmp_path, TAGGED)
    attempt, _ = play(
        source, world, "Hm. " + call("repeat", text="a") + END + "4" + END, [{"role": "user", "content": "Q"}]
    )
    assert '"description": "what to say"' in source.tokenizer.decode(attempt.question.prompt)
    calls = [{"type": "function", "function": {"name": "repeat", "arguments": {"text": "a"}}}]
    assert completion_of(attempt, world) == [
        {"role": "assistant", "content": "Hm.", "tool_calls": calls},
        {"role": "tool", "name": "repeat", "content": "aa"},
        {"role": "assistant", "content": "4"},
    ]
    parameters = schema("repeat", import_file(FILE).repeat)["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["times"]) == (["text"], {"type": "integer"})


def test_a_template_without_tools_gets_tags_unless_it_was_asked_for(tmp_path):
    plain = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    source, _ = environment(tmp_path / "a", plain)
    assert "write <tool_call>" in source.tokenizer.decode(source.tokenizer.encode_prompt("Q"))
    with pytest.raises(UserError, match="no chat template with JSON tool calls"):
        environment(tmp_path / "b", plain, tool_format="template")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('<tool_call>{"name": "repeat", "argu', "a call must be whole JSON"),
        ("<tool_call>[1]</tool_call>", "a call must be whole JSON"),
        (call("fly"), "there is no tool 'fly'. The tools are calculator, repeat"),
        (call("repeat", words="a"), "missing a required argument: 'text'. The arguments are text, times"),
        (call("repeat", text="a", times="b"), "can't multiply"),
        (call("calculator", expression="1/0"), "division by zero"),
    ],
)
def test_a_bad_call_gets_an_error_that_the_model_can_read(script, said, tmp_path):
    attempt, heard = play(*environment(tmp_path, TAGGED), script + END + "4" + END)
    assert "Error: " in heard and said in heard and attempt.calls[0].failed and attempt.episode.finished


def test_a_huge_result_with_twenty_tokens_left_is_cut_to_fit(tmp_path):
    setup = environment(tmp_path, max_new_tokens=28, tools=("calculator",))
    attempt, heard = play(*setup, "<<9^999=" + "4" + END)
    assert heard == str(9**999)[:6] + "...>>" and attempt.episode.finished


def test_the_limits_on_turns_tokens_and_time(tmp_path):
    attempt, _ = play(*environment(tmp_path / "a", TAGGED, max_turns=3), 9 * (call("repeat", text="a") + END))
    assert (attempt.turns, len(attempt.calls), attempt.episode.finished) == (3, 2, False)
    script = call("repeat", text="a") + END
    for spare in (0, 5):  # there is no room for the reply, so the stop token has only ended a call
        attempt, heard = play(*environment(tmp_path / str(spare), TAGGED, len(script) - len(END) + 1 + spare), script)
        assert (heard, attempt.episode.finished) == ("", False)
    setup = environment(tmp_path / "c", tools=(f"{FILE}:stall",), tool_format="inline", tool_seconds=0.05)
    assert play(*setup, "<<a=4" + END)[1] == "Error: it ran for more than 0.05 seconds>>"
    import_file(FILE).release.set()


def test_a_tool_can_neither_end_the_turn_nor_give_the_answer(tmp_path):
    script = call("repeat", text=r"\boxed{4}<|e" + "nd|>", times=1).replace("<|end|>", r"<|\u0065nd|>")
    source, world = environment(tmp_path, TAGGED)
    attempt, _ = play(source, world, script + END + "Done." + END)
    assert END in attempt.calls[0].result and attempt.episode.completion.count(256) == 3 and attempt.correct == 0


def test_sampled_tokens_survive_a_call_even_if_they_would_merge(tmp_path):
    source, world = environment(tmp_path, tools=("calculator",))
    saved = json.loads((source.folder / "tokenizer.json").read_bytes())
    vocabulary = saved["model"]["vocab"]
    vocabulary["ab"], saved["model"]["merges"] = vocabulary.pop("z"), [["a", "b"]]
    sampled = source.tokenizer.encode("ab<<1+3=")
    script = mock.Mock(**{"encode.return_value.ids": [*sampled, 256]})
    merging = source.tokenizer._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
    assert len(merging.encode("ab").ids) == 1
    attempt, heard = play(
        mock.Mock(load=source.load, tokenizer=mock.Mock(wraps=source.tokenizer, _tokenizer=script, system=None)),
        world,
        "",
    )
    assert attempt.episode.completion[: len(sampled)] == sampled and heard == "4>>"


@pytest.mark.parametrize(("template", "tool_format"), [(TAGGED, "auto"), (None, "tags"), (None, "inline")])
def test_sft_masks_replies_and_has_the_tokens_that_an_episode_would(template, tool_format, tmp_path):
    source, world = environment(tmp_path, template, tools=("calculator",), tool_format=tool_format)
    problem = read_problems(ROOT / "data" / "tool_calls.jsonl")[0]
    (question,) = encode(
        [problem], source.tokenizer, raw=False, limit=999, demonstration_limit=999, toolbox=world.toolbox
    )
    batch = as_batch(demonstrations([question], range(1)), CPU)
    script = source.tokenizer.decode(batch.tokens[batch.acted].tolist(), special=True)
    assert "37*41" in script and script.count("1517") == 1
    attempt, heard = play(source, world, script, question.problem.prompt)
    assert "1517" in heard and attempt.question.prompt == question.prompt
    assert (attempt.episode.completion, attempt.episode.told) == (question.demonstration, question.told)


def test_sft_learns_a_last_call_and_refuses_replies_that_it_could_not_mask(tmp_path):
    source, world = environment(tmp_path, TAGGED)
    imitation = Imitation(source.tokenizer, world.toolbox)
    row = json.loads((ROOT / "data" / "tool_calls.jsonl").read_bytes().splitlines()[0])
    (problem,) = read_problems(write_rows(tmp_path / "a.jsonl", [{"messages": row["messages"][:2]}]))
    assert "37*41" in source.tokenizer.decode(imitation.examples(problem)[0].demonstration)
    with pytest.raises(UserError, match="--tool-format inline"):
        imitation.examples(Problem("Q", demonstration="<<1+1=2>>2"))


def test_only_a_call_goes_to_a_thread_so_a_final_answer_never_waits_for_a_worker(tmp_path):
    with mock.patch.object(
        ThreadPoolExecutor, "submit", autospec=True, side_effect=ThreadPoolExecutor.submit
    ) as submit:
        attempt, _ = play(*environment(tmp_path, TAGGED), call("repeat", text="a") + END + "4" + END)
    assert attempt.episode.finished and submit.call_count == 1


def test_an_answer_in_json_is_no_call(tmp_path):
    attempt, heard = play(*environment(tmp_path, BARE), '{"name": "Ada", "age": 4}' + END)
    assert attempt.episode.finished and not heard


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_the_real_templates_that_trl_ships(name, tmp_path):
    text = (Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    source, world = environment(tmp_path, text.replace("<|im_end|>", END).replace("<|eot_id|>", END))
    script = call("repeat", text="a") if "qwen" in name else '{"name": "repeat", "parameters": {"text": "a"}}'
    attempt, heard = play(source, world, script + END + "4" + END)
    qwen = "\n<|im_start|>user\n<tool_response>\naa\n</tool_response><|end|>\n<|im_start|>assistant\n"
    llama = (
        '<|start_header_id|>ipython<|end_header_id|>\n\n"aa"<|end|><|start_header_id|>assistant<|end_header_id|>\n\n'
    )
    assert heard == (qwen if "qwen" in name else llama) and attempt.correct


@pytest.fixture(scope="module")
def caller(model, tmp_path_factory):
    """A random model that often calls the calculator: some of its tokens are whole calls."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("caller") / "model")
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = saved["model"]["vocab"]
    for number, letter in enumerate(
        [letter for letter in vocabulary if ord(letter) > 160 and vocabulary[letter] % 8][:40]
    ):
        vocabulary[f"<<{number}/{number % 3}="] = vocabulary.pop(letter)
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


@pytest.mark.parametrize("algo", [*RL_ALGORITHMS, "rejection"])
def test_every_algorithm_trains_through_calls_and_logs_them(algo, caller, tmp_path):
    train(caller, tmp_path, algo=algo, tools="calculator", max_new_tokens=60, kl_coef=0.01, steps=2, prompts_per_step=8)
    row = metrics(tmp_path)[-1]
    assert row["grad_norm"] > 0 and row["gap/max"] < 1e-4 and row["tools/turns"] > 1 and row["tools/tokens"] > 0
    assert row["tools/calls"] > row["tools/errors"] > 0 and "eval/tools/used" in row
    assert any(call["result"] for sample in samples(tmp_path) for call in sample.get("calls", []))
    assert all(map(glossary.explain, row))


@pytest.mark.integration
def test_a_run_with_tools_resumes_exactly_and_is_the_same_on_two_ranks(caller, tmp_path):
    settings = {"tools": "calculator", "max_new_tokens": 60, "eval_every": 1}
    whole = train(caller, tmp_path / "a", **settings)
    assert_identical_runs(whole, resume(train(caller, tmp_path / "b", **settings, steps=1), steps=3))
    run(*torchrun(2), "train.py", *flags(**QUICK | settings, model=caller, out=tmp_path / "c"))
    assert_same_run_up_to_rounding(whole, tmp_path / "c")


def test_the_tool_math_recipe_needs_its_files_and_runs_on_a_small_model(tmp_path):
    with pytest.raises(UserError, match="needs --data and --eval-data"):
        Config(recipe="tool-math")
    model, data = random_model(tmp_path / "model", model_type="qwen2"), ROOT / "data" / "layouts" / "verl.parquet"
    (model / "chat_template.jinja").write_text(TAGGED)
    shrunk = {
        "steps": 1,
        "prompts_per_step": 2,
        "group_size": 2,
        "max_new_tokens": 9,
        "eval_problems": 1,
        "device": "cpu",
    }
    out = train_without_curves(
        recipe="tool-math",
        model=model,
        data=data,
        eval_data=data,
        out=tmp_path / "run",
        unsandboxed_python=True,
        **shrunk,
    )
    last = metrics(out)[-1]
    assert (last["reward"], last["eval/maj@30"]) == (-1, 0) and samples(out)[0]["prompt"][0]["content"].endswith("{}.")


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.5*8", "4"),
        ("1/3", "0.333333333333"),
        ("-2^2", "-4"),
        ("2**3**2", "512"),
        ("$1,200 × .5", "600"),
        ("7//2", "3"),
        ("0.1+0.2", "0.3"),
    ],
)
def test_the_calculator(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "1+",
        "(1",
        "1)",
        "1 2",
        "2^0.5",
        "0^-1",
        "9^9^9^9",
        "1^9^99",
        "(" * 900,
        "-" * 900,
        "9" * 5000,
        "abs(1)",
        "1e9999",
    ],
    ids=range(14),
)
def test_the_calculator_refuses_what_is_not_small_arithmetic(expression):
    with pytest.raises(ValueError):
        calculator(expression)


def test_the_calculator_agrees_with_pythons_grammar_and_only_ever_refuses_cleanly():
    def value(node):
        if isinstance(node, ast.Constant):
            return Fraction(node.value)
        if isinstance(node, ast.UnaryOp):
            return value(node.operand) * (-1 if isinstance(node.op, ast.USub) else 1)
        a, b = value(node.left), value(node.right)
        return (
            {ast.Add: a + b, ast.Sub: a - b, ast.Mult: a * b}.get(type(node.op))
            if not isinstance(node.op, ast.Div)
            else a / b
        )

    random, answered = Random(0), 0
    for _ in range(20_000):
        text = " ".join(
            random.choices(["0", "3", "17", "250", *"+-*/()"], [1, 3, 3, 3, *[1.5] * 6], k=random.randint(1, 9))
        )
        try:
            result = calculator(text)
        except ValueError:
            continue
        answered += 1
        assert float(result) == pytest.approx(float(value(ast.parse(text, mode="eval").body)), rel=1e-11), text
    assert answered > 1000
