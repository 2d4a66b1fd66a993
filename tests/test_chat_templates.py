"""Random conversations under real chat templates: nothing is lost in silence, and only the assistant is trained."""

import itertools
import json
import re
from pathlib import Path
from random import Random

import pytest
import tokenizers
import transformers
import trl

from nanorl import load
from tests.internals import given_episodes, prompt_ids
from tests.support import SMOLLM, random_model

QWEN = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
R1 = ["<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
# The stop token, the BOS, and other special tokens.
SPECIAL = {"qwen2_5": QWEN, "qwen3": QWEN, "llama3": LLAMA, "llama3_1": LLAMA, "deepseek_r1_distill": R1}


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
    """The messages, and for each text in them the words by which a warning names it. No text occurs twice."""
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


def assert_reached_or_reported(texts, read, said):
    lost = {part for text, part in texts.items() if text not in read}
    assert set(re.findall(r"rows, (.*) does not reach the model", said)) == lost
    return lost


@pytest.mark.parametrize("all_turns", [False, True])
def test_sft_trains_exactly_the_assistants_tokens_and_every_text_arrives_or_is_reported(family, all_turns, capsys):
    name, policy, theirs = family
    ours = policy.tokenizer
    stop, random, rows_with_a_loss = SPECIAL[name][0], Random(name), 0
    for _ in range(150):
        chat, texts = random_chat(random, stop)
        answers = [i for i, message in enumerate(chat) if message["role"] == "assistant" and message.get("weight") != 0]
        wanted = [i for i in answers if all_turns or i == answers[-1] or chat[i].get("weight")]
        turns = {i: expected_turn(name, chat[i], chat[i - 1]["role"] == "tool") for i in wanted}
        turns = {i: turn for i, turn in turns.items() if turn}  # a template without tool calls leaves nothing of one
        filler = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        rows = [{"messages": chat}, {"messages": filler}]
        *episodes, _ = given_episodes(policy, rows, max_new_tokens=2000, max_prompt_tokens=2000, all_turns=all_turns)
        said = capsys.readouterr().err

        trained = [turn for episode in episodes for turn in trained_turns(episode)]
        assert [ours.decode(ids, special=True) for _, ids in trained] == [turn + stop for turn in turns.values()]
        for index, (before, ids) in zip(turns, trained, strict=True):
            assert ids.count(257) == 1  # a stop token that a message spells out stays text
            prompt = theirs.apply_chat_template(chat[:index], add_generation_prompt=True, tokenize=False)
            if name == "deepseek_r1_distill" and "</think>" not in chat[index]["content"]:
                prompt = prompt.removesuffix("<think>\n")  # the answer would never close it
            assert ours.decode(before, special=True) == prompt
        if not turns:
            assert "skipped 1 of 2 rows, with no answer to imitate" in said
            continue
        assert ("--all-turns" in said) == (wanted != answers)
        left_out = json.dumps(chat[wanted[-1] + 1 :], ensure_ascii=False)
        assert ("the last messages are left out" in said) == (left_out != "[]")
        texts = {text: part for text, part in texts.items() if text not in left_out}
        read = "".join(ours.decode(episode.prompt + episode.completion, special=True) for episode in episodes)
        rows_with_a_loss += bool(assert_reached_or_reported(texts, read, said))
    assert 0 < rows_with_a_loss < 140  # both outcomes were tried


def test_every_text_of_a_prompt_arrives_or_is_reported(family, capsys):
    name, policy, theirs = family
    ours = policy.tokenizer
    random, rows_with_a_loss = Random(name), 0
    for _ in range(150):
        (*chat, last), texts = random_chat(random, SPECIAL[name][0])
        (prompt,) = prompt_ids(policy, [{"messages": [*chat, last]}], max_prompt_tokens=2000)
        read = ours.decode(prompt, special=True)
        assert read == theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        texts = {
            text: part
            for text, part in texts.items()
            if text not in f"{last['content']}{last.get('reasoning_content')}"
        }
        rows_with_a_loss += bool(assert_reached_or_reported(texts, read, capsys.readouterr().err))
    assert 10 < rows_with_a_loss < 140


def test_with_a_real_vocabulary_all_turns_are_one_sequence_with_the_tokens_of_transformers():
    policy = load(SMOLLM, device="cpu")
    texts = ["Name a bird.", "A wren.", "Another?", "An owl,\n\nI think.", "Thanks!", "You're welcome."]
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    (episode,) = given_episodes(policy, [{"messages": chat}], all_turns=True)
    theirs = transformers.AutoTokenizer.from_pretrained(policy.pretrained.folder)
    assert episode.prompt + episode.completion == theirs.apply_chat_template(chat).input_ids[:-1]  # "\n"
    assert [theirs.decode(ids) for _, ids in trained_turns(episode)] == [text + "<|im_end|>" for text in texts[1::2]]
