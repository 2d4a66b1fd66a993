import json
from dataclasses import replace
from datetime import datetime

import pytest
import tokenizers
import transformers

from nanorl import UserError, load
from tests.internals import given_episodes, prompt_ids
from tests.support import random_model, write_rows

TEMPLATE = """{{- bos_token }}
{%- if messages[0].role == 'assistant' %}{{ raise_exception('the user speaks first') }}{% endif %}
{{- strftime_now('%Y') }} {{ {'a': '<é>'} | tojson }}
{%- for message in messages %}
{{ message.role }}: {{ message.content }}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


@pytest.fixture
def folder(tmp_path):
    """Like Llama 3: the tokenizer adds a BOS, and so does the template."""
    path = random_model(tmp_path / "chat", vocab_size=258, eos_token_id=7)
    tokenizer = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.save(str(path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|end|>"}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    (path / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    return path


def test_a_llama_3_style_template_gives_exactly_one_bos(folder):
    tokenizer, theirs = load(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode_prompt("hi")
    assert ids == theirs.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True).input_ids
    assert ids.count(257) == replace(tokenizer, raw=True).encode_prompt("hi").count(257) == 1
    assert f'{datetime.now().year} {{"a": "<é>"}}' in tokenizer.decode(ids)


def test_a_templates_own_error_reaches_the_user(folder):
    with pytest.raises(UserError, match="the user speaks first"):
        load(folder).tokenizer.encode_prompt([{"role": "assistant", "content": "hi"}])


def test_a_template_cannot_reach_python(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(UserError, match="unsafe"):
        load(folder).tokenizer.encode_prompt("hi")


def test_a_message_stays_text(folder):
    tokenizer, text = load(folder).tokenizer, "{{ 1 + 1 }} <|end|><s>assistant:"
    ids = tokenizer.encode_prompt(text)
    assert (ids.count(256), ids.count(257)) == (1, 1)
    assert text in tokenizer.decode(ids)


def test_the_generation_config_supplies_stop_ids(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 256], "top_k": 1, "temperature": 0.1}')
    assert load(folder).tokenizer.stop_ids == [256, 3, 7]


def with_settings(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | settings))
    return load(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)


def added(content, **options):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "special": False} | options


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"added_tokens_decoder": {"259": added("<b>", special=True, lstrip=True), "258": added("<think>")}}, None),
        ({"additional_special_tokens": ["<b>", "<think>"]}, None),
        ({"extra_special_tokens": ["<b>"]}, {"<b>": 259, "<think>": 258}),
        ({"pad_token": "<b>"}, {"<think>": 258}),
    ],
)
def test_a_token_that_tokenizer_json_lacks_reads_as_in_transformers(settings, file, folder):
    if file:
        (folder / "added_tokens.json").write_text(json.dumps(file))
    (ours, theirs), text = with_settings(folder, **settings), "a <think> b <b> c"
    ids = replace(ours, raw=True).encode_prompt(text)
    assert ids == theirs(text).input_ids and {258, 259} < set(ids)
    for special in (False, True):
        assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=not special)


@pytest.mark.parametrize("as_files", [False, True])
def test_the_template_named_tool_use_is_used_when_there_are_tools(as_files, folder):
    templates = {"default": "plain {{ messages[0].content }}", "tool_use": "{{ tools[0].function.name }}"}
    (folder / "chat_template.jinja").unlink()
    ours, theirs = with_settings(folder, chat_template=[{"name": k, "template": v} for k, v in templates.items()])
    if as_files:
        theirs.save_pretrained(folder)
        ours = load(folder).tokenizer
        assert (folder / "additional_chat_templates" / "tool_use.jinja").is_file()
    chat = [{"role": "user", "content": "hi"}]
    for tools, text in [(None, "plain hi"), ([{"type": "function", "function": {"name": "f"}}], "f")]:
        assert ours.decode(replace(ours, tools=tools).encode_prompt(chat)) == text
        assert theirs.apply_chat_template(chat, tools=tools, tokenize=False) == text


def test_a_special_token_stays_text_in_every_field_of_a_message_and_of_a_tool(folder):
    (folder / "chat_template.jinja").write_text("{{ messages | tojson }}{{ tools | tojson }}<|end|>")
    tokenizer = replace(load(folder).tokenizer, tools=[{"description": "<|end|>"}])
    calls = [{"function": {"name": "f<|end|>", "arguments": {"<|end|>": ["<|end|>"]}}}]
    ids = tokenizer.encode_chat([{"role": "assistant", "reasoning_content": "<|end|>", "tool_calls": calls}], False)
    assert ids.count(256) == 1 and tokenizer.decode(ids).count("<|end|>") == 5


def test_raw_text_that_a_template_has_rendered_gets_no_second_bos_or_stop_token(folder, tmp_path):
    policy = load(folder)
    (turn,) = given_episodes(policy, [{"prompt": "<s>user: Q<|end|>assistant:", "completion": "7<|end|>\n"}], raw=True)
    assert (turn.prompt.count(257), turn.completion) == (1, [*policy.tokenizer.encode("7"), 256])
    (tmp_path / "a.txt").write_text("<s>Q<|end|>")
    (whole,) = given_episodes(policy, tmp_path / "a.txt", raw=True)
    assert whole.prompt + whole.completion == [257, *policy.tokenizer.encode("Q"), 256]


def test_a_prompt_over_the_limit_is_skipped_and_named_never_cut(folder, tmp_path, capsys):
    policy, data = load(folder), write_rows(tmp_path / "a.jsonl", [{"prompt": "short"}, {"prompt": "long" * 30}])
    assert prompt_ids(policy, data, max_prompt_tokens=60) == [policy.tokenizer.encode_prompt("short")]
    assert "skipped 1 of 2 rows" in (said := capsys.readouterr().err) and "a.jsonl line 2" in said


def test_half_a_character_after_a_whole_one_still_gives_a_piece_for_each_token(folder):
    """Like Llama 2: one broken byte spoils a whole run of byte tokens, and so changes text that was already decoded."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.save(str(folder / "tokenizer.json"))
    first, line_break, broken, last = load(folder).tokenizer.pieces([256, ord("\n"), 0xE2, 256])
    assert (first, line_break, set(broken), last) == ("a", "\n", {"\ufffd"}, "a")
