"""Random conversations under real chat templates: nothing is lost in silence, and only the assistant is trained."""

import itertools
import json
import re
from functools import partial
from pathlib import Path
from random import Random

import pytest
import tokenizers
import transformers
import trl

from nanorl import UserError, load
from tests.internals import given_episodes, prompt_ids
from tests.support import SMOLLM, random_model

QWEN = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
R1 = ["<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
# The stop token, the BOS, and other special tokens.
SPECIAL = {"qwen2_5": QWEN, "qwen3": QWEN, "llama3": LLAMA, "llama3_1": LLAMA, "deepseek_r1_distill": R1}
WITHOUT_TOOLS = ("llama3", "deepseek_r1_distill")  # their templates drop tools and calls, so nanorl writes them in tags
SCHEMA = {"name": "f", "description": "Does it.", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module", params=SPECIAL)
def family(request, tmp_path_factory):
    """The name of a template that TRL ships, and a byte model with it, and that model's tokenizer in transformers."""
    name = request.param
    folder = random_model(tmp_path_factory.mktemp(name) / "model", eos_token_id=257, vocab_size=264)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL[name])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    stop, bos, *_ = SPECIAL[name]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": stop, "bos_token": bos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    template = Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"
    (folder / "chat_template.jinja").write_bytes(template.read_bytes())
    return name, load(folder), transformers.AutoTokenizer.from_pretrained(folder)


def test_an_observation_is_the_next_user_message_and_stays_text(family):
    name, policy, theirs = family
    ours = policy.tokenizer
    chat = [{"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("user", "Again.")]]
    rendered = theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    stop = SPECIAL[name][0]
    assert ours.decode(ours.encode_observation("Again."), special=True) == rendered.partition("A" + stop)[2]
    assert ours.encode_observation(stop).count(257) == ours.encode_observation("Again.").count(257)


def random_chat(random, stop):
    """The messages, and for each text in them the words by which an error names it. No text occurs twice."""
    texts = {}

    def text(part):
        words = " ".join(random.choices(["é", "5", "{{ x }}", "<b>", "it's", stop], [4, 4, 4, 4, 4, 1], k=2))
        texts[new := f"[{len(texts)} {words}]"] = part
        return new

    def answer(calls):
        message = {
            "role": "assistant",
            "content": "" if calls and random.random() < 0.5 else text("an assistant message"),
        }
        style = random.choice(["none", "none", "tags", "field"])
        if style == "tags":
            message["content"] = (
                f"<think>\n{text('the reasoning in an assistant message')}\n</think>\n\n{message['content']}"
            )
        if style == "field":
            message["reasoning_content"] = text("the reasoning_content of an assistant message")
        if calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": "f", "arguments": {"x": text("a tool call")}}}
            ]
        if random.random() < 0.2:
            message["weight"] = random.choice([0, 1])
        return message

    chat = []
    for turn in range(random.randint(1, 3)):
        if random.random() < (0.1 if turn else 0.5):
            chat.append({"role": "system", "content": text("a system message")})
        chat.append({"role": "user", "content": text("a user message")})
        if random.random() < 0.3:
            chat += [answer(calls=True), {"role": "tool", "content": text("a tool message")}]
        chat.append(answer(calls=False))
    return chat, texts


def expected_turn(name, message, after_a_tool):
    """What a model of this family writes for the message, without its stop token. This does not use the template."""
    content, calls = message["content"], message.get("tool_calls")
    arguments = calls and json.dumps(calls[0]["function"]["arguments"], ensure_ascii=False)
    if calls and name in WITHOUT_TOOLS:
        content += f"<tool_call>{json.dumps(calls[0]['function'])}</tool_call>"
    if name == "deepseek_r1_distill":  # its prompt opens <think>, except after a tool's reply
        return content if after_a_tool else content.removeprefix("<think>\n")
    if name == "llama3_1" and calls:
        return f'{{"name": "f", "parameters": {arguments}}}'
    if name.startswith("llama"):
        return content.strip()
    call = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>' if calls else ""
    if name == "qwen2_5":
        return "\n".join(filter(None, [content, call]))
    reasoning, _, content = content.removeprefix("<think>\n").rpartition("\n</think>\n\n")
    between = "\n" if content and call else ""
    return f"<think>\n{message.get('reasoning_content', reasoning)}\n</think>\n\n{content}{between}{call}"


def trained_turns(episode):
    """The tokens before each run of trained tokens, and that run."""
    before = episode.prompt
    places = range(len(episode.completion))
    for is_told, run in itertools.groupby(places, key=lambda place: place in episode.told):
        ids = [episode.completion[place] for place in run]
        if not is_told:
            yield before, ids
        before = before + ids


def random_row(random, chat, start):
    """The chat's messages before `start`, spread over the columns at random. Also the tools that the row has."""
    row, messages = {}, chat[:start]
    if messages[0]["role"] == "system" and random.random() < 0.5:
        row["system"] = messages.pop(0)["content"]
    question = max(index for index, message in enumerate(messages) if message["role"] == "user")
    if question and random.random() < 0.5:
        row["history"], messages = messages[:question], messages[question:]
    if random.random() < 0.4:
        row["tools"] = [{"type": "function", "function": SCHEMA}]
    return row | {"messages": messages}, row.get("tools")


def their_prompt(name, theirs, messages, tools):
    """From transformers. Where the template has no place for tools, they are written into the messages first."""
    if name in WITHOUT_TOOLS:
        messages = [
            {"role": m["role"], "content": m["content"] + "".join(map(as_tags, m.get("tool_calls", [])))}
            for m in messages
        ]
    if name in WITHOUT_TOOLS and tools:
        offer = 'To use one of these tools, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.\n'
        own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([*own, offer + json.dumps(SCHEMA)])})
    return theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def as_tags(call):
    return f"<tool_call>{json.dumps(call['function'])}</tool_call>"


def lost_parts(texts, messages, trained, read):
    """What `read` lacks of these messages. Templates drop the reasoning of untrained turns on purpose."""
    lost = set()
    for index, message in enumerate(messages):
        for text, part in texts.items():
            counts = text in json.dumps(message, ensure_ascii=False) and (index in trained or "reasoning" not in part)
            if counts and text not in read and json.dumps(text) not in read:
                lost.add(part)
    return lost


def encoded_or_refused(encode):
    """The result and None, or else None and the part of the row that the error names."""
    try:
        return encode(), None
    except UserError as error:
        return None, re.fullmatch(r"data row 1: (.*) does not reach the model: .*--trust-template\.", str(error))[1]


def text_of(tokenizer, episodes):
    return "".join(tokenizer.decode(episode.prompt + episode.completion, special=True) for episode in episodes)


@pytest.mark.parametrize("all_turns", [False, None])
def test_sft_trains_exactly_the_assistants_tokens_and_every_text_arrives_or_it_stops(family, all_turns):
    name, policy, theirs = family
    ours = policy.tokenizer
    stop, random, refused = SPECIAL[name][0], Random(name), 0
    for _ in range(100):
        chat, texts = random_chat(random, stop)
        row, tools = random_row(random, chat, len(chat))
        answers = [i for i, message in enumerate(chat) if message["role"] == "assistant" and message.get("weight") != 0]
        wanted = [i for i in answers if all_turns is None or i == answers[-1] or chat[i].get("weight")]
        if not wanted:
            continue
        episodes, named = encoded_or_refused(partial(given_episodes, policy, [row], all_turns=all_turns))
        if named:
            refused += 1
            if name not in WITHOUT_TOOLS:  # there the flag would drop the calls too
                episodes = given_episodes(policy, [row], all_turns=all_turns, trust_template=True)
                assert named in lost_parts(texts, chat[: wanted[-1] + 1], wanted, text_of(ours, episodes))
            continue
        assert not lost_parts(texts, chat[: wanted[-1] + 1], wanted, text_of(ours, episodes))

        trained = [turn for episode in episodes for turn in trained_turns(episode)]
        turns = [expected_turn(name, chat[i], chat[i - 1]["role"] == "tool") + stop for i in wanted]
        assert [ours.decode(ids, special=True) for _, ids in trained] == turns
        for index, (before, ids) in zip(wanted, trained, strict=True):
            assert ids.count(257) == 1  # a stop token that a message spells out stays text
            prompt = their_prompt(name, theirs, chat[:index], tools)
            if name == "deepseek_r1_distill" and "</think>" not in chat[index]["content"]:
                prompt = prompt.removesuffix("<think>\n")  # the answer would never close it
            assert ours.decode(before, special=True) == prompt
    assert refused < 70 and (refused or name == "qwen3")  # only Qwen3's template has a place for everything


def test_a_prompt_is_that_of_transformers_and_every_text_arrives_or_it_stops(family):
    name, policy, theirs = family
    random, refused = Random(name), 0
    for _ in range(100):
        (*chat, _), texts = random_chat(random, SPECIAL[name][0])
        row, tools = random_row(random, chat, len(chat))
        expected = their_prompt(name, theirs, chat, tools)
        prompts, named = encoded_or_refused(partial(prompt_ids, policy, [row]))
        lost = lost_parts(texts, chat, [], expected)
        if tools and SCHEMA["description"] not in expected:  # the message that lists them is dropped
            lost.add("a system message")
        assert named in lost if lost else policy.tokenizer.decode(prompts[0], special=True) == expected
        refused += bool(named)
    assert refused < 50


def test_each_side_of_a_pair_has_the_tokens_that_sft_gives_it(family):
    name, policy, theirs = family
    ours, random, several_turns = policy.tokenizer, Random(name), 0
    for _ in range(60):
        chat, _ = random_chat(random, SPECIAL[name][0])
        other, _ = random_chat(random, SPECIAL[name][0])
        for message in chat + other:
            message.pop("weight", None)
            if name != "qwen3":  # no other template has a place for it
                message.pop("reasoning_content", None)
        start, other_start = (
            random.choice([i for i, message in enumerate(each) if message["role"] == "assistant"])
            for each in (chat, other)
        )
        row, tools = random_row(random, chat, start)
        row["prompt"], sides = row.pop("messages"), [chat[start:], other[other_start:]]
        if name == "deepseek_r1_distill":  # it moves every system message to the start, so one sequence cannot hold it
            sides = [[message for message in side if message["role"] != "system"] for side in sides]
        rows = [row | {"chosen": sides[0], "rejected": sides[1]}]
        pair, named = encoded_or_refused(partial(given_episodes, policy, rows, "dpo"))
        demonstrations = [[row | {"completion": side}] for side in sides]
        by_sft = [encoded_or_refused(partial(given_episodes, policy, each, all_turns=False)) for each in demonstrations]
        assert named == next((part for _, part in by_sft if part), None)
        if named:
            continue

        scored = given_episodes(policy, rows, "reward", trust_template=name not in WITHOUT_TOOLS)
        for side, episode, judged, (examples, _) in zip(sides, pair, scored, by_sft, strict=True):
            tokens, first, last = episode.prompt + episode.completion, examples[0], examples[-1]
            assert tokens[: len(first.prompt + first.completion)] == first.prompt + first.completion
            assert len(examples) > 1 or tokens == first.prompt + first.completion
            shared = tokens[len(first.prompt) : len(episode.prompt)]  # it cancels in the loss
            trained = shared + [token for _, ids in trained_turns(episode) for token in ids]
            assert trained == [token for each in examples for _, ids in trained_turns(each) for token in ids]
            told = ours.decode([episode.completion[place] for place in sorted(episode.told)], special=True)
            assert all(message["content"] in told for message in side if message["role"] in ("user", "tool"))
            ending = ours.encode("\n") if name.startswith("qwen") else []
            assert judged.prompt + judged.completion == last.prompt + last.completion + ending
            if name == "qwen2_5":  # it never rewrites an earlier turn
                whole = theirs.apply_chat_template(chat[:start] + side, tools=tools, tokenize=False)
                assert ours.decode(tokens, special=True) + "\n" == whole
            several_turns += len(side) > 1
    assert several_turns > 10


def test_with_a_real_vocabulary_all_turns_are_one_sequence_with_the_tokens_of_transformers():
    policy = load(SMOLLM, device="cpu")
    texts = ["Name a bird.", "A wren.", "Another?", "An owl,\n\nI think.", "Thanks!", "You're welcome."]
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    (episode,) = given_episodes(policy, [{"messages": chat}])
    theirs = transformers.AutoTokenizer.from_pretrained(policy.pretrained.folder)
    assert episode.prompt + episode.completion == theirs.apply_chat_template(chat).input_ids[:-1]  # "\n"
    assert [theirs.decode(ids) for _, ids in trained_turns(episode)] == [text + "<|im_end|>" for text in texts[1::2]]
