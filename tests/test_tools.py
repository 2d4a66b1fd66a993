"""Episodes with tools: the turn loop, the three formats, their limits, and training through them."""

import ast
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import nanorl
from nanorl import Config, Rollouts, Sampling, Step, UserError, token_logprobs
from nanorl.env import OneTurn
from nanorl.report import glossary
from nanorl.tools import parsing
from nanorl.tools.calculator import calculator
from tests.internals import given_episodes, played_episodes, prompt_ids
from tests.sums import FEW_SUMS, resume, train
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
    run,
    samples,
    torchrun,
    train_without_curves,
    write_rows,
)
from tests.tools import release, stall

FILE = ROOT / "tests" / "tools.py"
BOTH_TOOLS = ("calculator", f"{FILE}:repeat")
WITH_A_CALL = json.loads((ROOT / "data" / "tool_calls.jsonl").read_bytes().splitlines()[0])["messages"]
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


def byte_policy(tmp_path, template=None):
    folder = random_model(tmp_path / "model", eos_token_id=256)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return nanorl.load(folder, device="cpu")


def play(policy, script, prompt="Q", max_new_tokens=400, tools=BOTH_TOOLS, **settings):
    """One episode, in which the model's logits make it write `script`, a text or ids. The gold answer is 4."""
    ids = iter(policy.tokenizer.backend.encode(script).ids if isinstance(script, str) else script)
    played = SimpleNamespace()

    def write_the_next_token(model, inputs, logits):
        if logits is not None:  # an observation is read without any
            return torch.full_like(logits, -1e4).index_fill(-1, torch.tensor(next(ids, 0)), 0)

    def watch(completions, turns):
        (played.completion,), (played.turns,) = completions, turns
        return [0.0]

    hp = nanorl.Hyperparameters(prompts_per_step=1, group_size=1, max_new_tokens=max_new_tokens)
    data, settings = [{"prompt": prompt, "answer": "4"}], settings | {"tools": tools, "max_prompt_tokens": 3000}
    source = nanorl.make_source(policy, data, ["answer", watch], hp, algo="reinforce", **settings)
    with policy.model.register_forward_hook(write_the_next_token):
        batch = source.collect(policy.model)
    (episode,) = played_episodes(source)
    told = [token for token, acted in zip(episode.completion, episode.acted, strict=True) if not acted]
    played.episode, played.calls = episode, episode.log["calls"]
    played.correct, played.finished = batch.score.item(), batch.finished.item()
    return played, policy.tokenizer.decode(told, special=True)


class Interrupting(OneTurn):
    """Every fourth id gets a reply."""

    def ends_turn(self, action):
        return action[-1] % 4 == 1 or super().ends_turn(action)

    def step(self, action):
        return Step(observation=[3, 4, 5][: 1 + action[-1] % 3]) if action[-1] % 4 == 1 else Step(terminated=True)


def test_trainer_and_sampler_agree_across_turns_and_no_gradient_reaches_a_tools_tokens(model):
    net = nanorl.load(model, device="cpu").model
    groups = [[Interrupting(prompt, [8, 16, 24]) for _ in range(6)] for prompt in ([1, 2], [7])]
    episodes = nanorl.play(net, groups, [0, 1], Sampling(max_new_tokens=30))
    batch = Rollouts.of(episodes, CPU)
    told = sum(len(episode.told) for episode in episodes)
    assert told > 40 and batch.acted.sum() == (batch.length - batch.prompt_length).sum() - told
    logp, _ = token_logprobs(net, batch)
    torch.testing.assert_close(logp, batch.sampler_logp, atol=1e-5, rtol=0)
    one_by_one = nanorl.play(net, groups, [0, 1], Sampling(max_new_tokens=30, max_rows=1))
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
    played, heard = play(byte_policy(tmp_path, template), script + "It is 4." + END, **settings)
    assert heard == told and (played.turns, played.correct, played.finished) == (2, 1, True)


def test_the_prompt_describes_the_tools_and_a_reward_sees_trls_messages(tmp_path):
    policy, script = byte_policy(tmp_path, TAGGED), "Hm. " + call("repeat", text="a") + END + "4" + END
    played, _ = play(policy, script, [{"role": "user", "content": "Q"}])
    calls = [{"type": "function", "function": {"name": "repeat", "arguments": {"text": "a"}}}]
    assert played.completion == [
        {"role": "assistant", "content": "Hm.", "tool_calls": calls},
        {"role": "tool", "name": "repeat", "content": "aa"},
        {"role": "assistant", "content": "4"},
    ]
    offer = policy.tokenizer.decode(played.episode.prompt, special=True).removeprefix("tools:").partition(END)[0]
    parameters = json.loads(offer)[1]["function"]["parameters"]
    assert parameters["properties"]["text"]["description"] == "what to say"
    assert (parameters["required"], parameters["properties"]["times"]) == (["text"], {"type": "integer"})


def test_a_template_without_tools_gets_tags_unless_it_was_asked_for(tmp_path):
    policy = byte_policy(tmp_path, "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    (prompt,) = prompt_ids(policy, ["Q"], tools=BOTH_TOOLS, max_prompt_tokens=3000)
    assert "write <tool_call>" in policy.tokenizer.decode(prompt)
    with pytest.raises(UserError, match="no chat template with JSON tool calls"):
        prompt_ids(policy, ["Q"], tools=BOTH_TOOLS, tool_format="template")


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
    played, heard = play(byte_policy(tmp_path, TAGGED), script + END + "4" + END)
    assert "Error: " in heard and said in heard and played.calls[0]["failed"] and played.finished


def test_a_huge_result_with_twenty_tokens_left_is_cut_to_fit(tmp_path):
    played, heard = play(byte_policy(tmp_path), "<<9^999=" + "4" + END, max_new_tokens=28, tools=("calculator",))
    assert heard == str(9**999)[:6] + "...>>" and played.finished


def test_the_limits_on_turns_tokens_and_time(tmp_path):
    policy, script = byte_policy(tmp_path, TAGGED), call("repeat", text="a") + END
    played, _ = play(policy, 9 * script, max_turns=3)
    assert (played.turns, len(played.calls), played.finished) == (3, 2, False)
    for spare in (0, 5):  # there is no room for the reply, so the stop token has only ended a call
        played, heard = play(policy, script, max_new_tokens=len(script) - len(END) + 1 + spare)
        assert (heard, played.finished) == ("", False)
    _, heard = play(policy, "<<a=4" + END, tools=[stall], tool_format="inline", tool_seconds=0.05)
    assert heard == "Error: it ran for more than 0.05 seconds>>"
    release.set()


def test_a_tool_can_neither_end_the_turn_nor_give_the_answer(tmp_path):
    script = call("repeat", text=r"\boxed{4}<|e" + "nd|>", times=1).replace("<|end|>", r"<|\u0065nd|>")
    played, _ = play(byte_policy(tmp_path, TAGGED), script + END + "Done." + END)
    assert END in played.calls[0]["result"] and played.episode.completion.count(256) == 3 and played.correct == 0


def test_sampled_tokens_survive_a_call_even_if_they_would_merge(tmp_path):
    sampled = byte_policy(tmp_path).tokenizer.encode("ab<<1+3=")
    file = tmp_path / "model" / "tokenizer.json"
    saved = json.loads(file.read_bytes())
    vocabulary = saved["model"]["vocab"]
    vocabulary["ab"], saved["model"]["merges"] = vocabulary.pop("z"), [["a", "b"]]
    file.write_text(json.dumps(saved))
    merging = nanorl.load(file.parent, device="cpu")
    assert len(merging.tokenizer.encode("ab")) == 1
    played, heard = play(merging, [*sampled, 256], tools=("calculator",))
    assert played.episode.completion[: len(sampled)] == sampled and heard == "4>>"


@pytest.mark.parametrize(("template", "tool_format"), [(TAGGED, "auto"), (None, "tags"), (None, "inline")])
def test_sft_masks_replies_and_has_the_tokens_that_an_episode_would(template, tool_format, tmp_path):
    policy, settings = byte_policy(tmp_path, template), {"tools": ("calculator",), "tool_format": tool_format}
    (given,) = given_episodes(policy, [{"messages": WITH_A_CALL}], max_prompt_tokens=999, **settings)
    batch = Rollouts.of([given], CPU)
    script = policy.tokenizer.decode(batch.tokens[batch.acted].tolist(), special=True)
    assert "37*41" in script and script.count("1517") == 1
    played, heard = play(policy, script, WITH_A_CALL[:1], **settings)
    assert "1517" in heard and played.episode.prompt == given.prompt
    assert (played.episode.completion, played.episode.told) == (given.completion, given.told)


def test_sft_learns_a_last_call_and_refuses_replies_that_it_could_not_mask(tmp_path):
    policy, settings = byte_policy(tmp_path, TAGGED), {"tools": BOTH_TOOLS, "max_prompt_tokens": 3000}
    (given,) = given_episodes(policy, [{"messages": WITH_A_CALL[:2]}], **settings)
    assert "37*41" in policy.tokenizer.decode(given.completion)
    with pytest.raises(UserError, match="--tool-format inline"):
        given_episodes(policy, [{"prompt": "Q", "completion": "<<1+1=2>>2"}], **settings)


def test_only_a_call_goes_to_a_thread_so_a_final_answer_never_waits_for_a_worker(tmp_path):
    with mock.patch.object(
        ThreadPoolExecutor, "submit", autospec=True, side_effect=ThreadPoolExecutor.submit
    ) as submit:
        played, _ = play(byte_policy(tmp_path, TAGGED), call("repeat", text="a") + END + "4" + END)
    assert played.finished and submit.call_count == 1


def test_an_answer_in_json_is_no_call(tmp_path):
    played, heard = play(byte_policy(tmp_path, BARE), '{"name": "Ada", "age": 4}' + END)
    assert played.finished and not heard


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_the_real_templates_that_trl_ships(name, tmp_path):
    text = (Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    policy = byte_policy(tmp_path, text.replace("<|im_end|>", END).replace("<|eot_id|>", END))
    script = call("repeat", text="a") if "qwen" in name else '{"name": "repeat", "parameters": {"text": "a"}}'
    played, heard = play(policy, script + END + "4" + END)
    qwen = "\n<|im_start|>user\n<tool_response>\naa\n</tool_response><|end|>\n<|im_start|>assistant\n"
    llama = (
        '<|start_header_id|>ipython<|end_header_id|>\n\n"aa"<|end|><|start_header_id|>assistant<|end_header_id|>\n\n'
    )
    assert heard == (qwen if "qwen" in name else llama) and played.correct


XML = (
    "<tool_call>\n<function=repeat>\n<parameter=text>\n7\n</parameter>\n<parameter=times>\n3\n</parameter>\n</function>"
)
PYTHON = '<|tool_call_start|>[repeat(text="7", times=3)]<|tool_call_end|>'


def policy_with_template(name, tmp_path, *tokens):
    text = (Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    policy = byte_policy(tmp_path, text.replace("<|im_end|>", END))
    policy.tokenizer.backend.add_tokens(list(tokens))
    return policy


@pytest.mark.parametrize(
    ("name", "script", "tokens"),
    [
        ("qwen3_5_nothink", XML + "\n</tool_call>", ()),
        ("qwen3_5_think", "Hm.\n</think>\n\n" + XML + "\n</tool_call>", ()),
        ("qwen3_coder", XML + "\n</tool_call>", ()),
        ("lfm2", PYTHON, ["<|tool_call_start|>"]),
        ("lfm2_2_5_v2", PYTHON, ["<|tool_call_start|>"]),
        ("smollm3", call("repeat", text="7", times=3), ()),
    ],
    ids=lambda value: str(value)[:15],
)
def test_each_family_calls_in_its_own_format(name, script, tokens, tmp_path):
    policy = policy_with_template(name, tmp_path, *tokens)
    ids = [token for letter in script for token in policy.tokenizer.encode(letter)]
    played, heard = play(policy, [*ids, 256, *policy.tokenizer.encode("4"), 256], max_new_tokens=500)
    assert "777" in heard and "<|im_start|>assistant" in heard and played.correct


def test_mistrals_calls_are_refused_by_name(tmp_path):
    policy = policy_with_template("mistral_7b_v0_3", tmp_path)
    with pytest.raises(UserError, match=r"Mistral's \[TOOL_CALLS\].*--tool-format tags"):
        prompt_ids(policy, ["Q"], tools=("calculator",))
    assert "<tool_call>" in policy.tokenizer.decode(prompt_ids(policy, ["Q"], tools=BOTH_TOOLS, tool_format="tags")[0])


def xml(**values):
    inside = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (xml(text=" a < b\n  c\n", x="True"), [{"text": " a < b\n  c\n", "x": True}]),
        (
            xml(text="None", maybe="None", x='[1, {"a": null}]'),
            [{"text": "None", "maybe": None, "x": [1, {"a": None}]}],
        ),
        (xml(x="{1, 2}") + xml(), [{"x": "{1, 2}"}, {}]),
        ("<tool_call><function=f><parameter=x>1</function></tool_call>", [None]),
        ("<tool_call><function=f><parameter=x>1</parameter>", [None]),
        ("<|tool_call_start|>[f(x=(1, -2.5)), f()]<|tool_call_end|>", [{"x": [1, -2.5]}, {}]),
        ("<|tool_call_start|>[f(x=open('a'))]", [None]),
        ("<|tool_call_start|>[f(1)]", [None]),
        ("<|tool_call_start|>[f(**{'x': 1})]", [None]),
        ("<|tool_call_start|>" + "[" * 5000, [None]),
    ],
    ids=lambda value: "",
)
def test_values_get_their_types_and_a_broken_call_fails(text, arguments):
    calls = parsing.calls_in(text, {"f": {"text": {"type": "string"}, "maybe": {"type": "string", "nullable": True}}})
    assert [(each.arguments, each.failed) for each in calls] == [(each, each is None) for each in arguments]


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
    data = write_rows(tmp_path / "sums.jsonl", FEW_SUMS)
    settings = {"data": data, "tools": "calculator", "max_new_tokens": 60, "eval_every": 1}
    whole = train(caller, tmp_path / "a", **settings)
    assert_identical_runs(whole, resume(train(caller, tmp_path / "b", **settings, steps=1), data=data, steps=3))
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
