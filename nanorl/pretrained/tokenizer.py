"""Text to token ids and back, with the checkpoint's own chat template."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any

from nanorl.pretrained import chat_template, tokenizer_files
from nanorl.pretrained.turns import split_turn
from nanorl.support.console import UserError

Message = dict[str, Any]
Prompt = str | list[Message]  # text, or chat messages

# Unicode keeps these for a program's own use, so no real text holds them.
_STAYS_TEXT = "\ufdd0"  # stands inside a special token that a message spells out
_END = "\ufdd1"  # stands where a begun answer ends
_BROKEN = "\ufffd"  # what bytes decode to, if they are not yet a whole character
_LONGEST_WAIT = 64  # tokens, for a character to become whole. A broken model may never finish one.
_THINK_TAGS = ("<think>", "</think>")


class Tokenizer:
    def __init__(self, folder: Path, model_folder: Path | None = None) -> None:
        """The model's config names stop tokens too. It is in `folder`, unless that is an adapter's."""
        self._folder = folder
        self._settings = tokenizer_files.read_settings(folder)
        self._tokenizer = tokenizer_files.read_tokenizer(folder, self._settings)
        self._named_tokens = tokenizer_files.named_tokens(self._settings)
        self._templates = chat_template.read_templates(folder, self._settings)
        eos = self._tokenizer.token_to_id(self._named_tokens.get("eos_token", ""))
        self.stop_ids: list[int] = tokenizer_files.read_stop_ids(model_folder or folder, eos)

        added = self._tokenizer.get_added_tokens_decoder()
        special = {number: token.content for number, token in added.items() if token.special}
        self._special = _any_of(list(special.values()))
        self._special_stops = special.keys() & self.stop_ids

        self.today = datetime.now()  # a template may print the date, which must stay put for a whole run
        # What a run adds to every prompt.
        self.system: str | None = None
        self.tools: list[dict[str, Any]] | None = None
        self.chat_arguments: dict[str, Any] = {}

    @functools.cached_property
    def _literal(self) -> Any:
        """A twin that spells special tokens out."""
        tokenizer = tokenizer_files.read_tokenizer(self._folder, self._settings)
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Just this text: no BOS and no template, and "<|im_end|>" in it is only characters."""
        tokenizer = self._literal if self._special.search(text) else self._tokenizer
        return tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Ids beyond the vocabulary, which a padded output matrix can give, decode to nothing."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=not special)

    def text(self, completion: Sequence[int]) -> str:
        """What a completion says, without its stop token."""
        return self.decode(completion[:-1] if completion and completion[-1] in self.stop_ids else completion)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's part of the text. A character that takes several tokens belongs to the last of them."""
        pieces: list[str] = []
        context = 0  # we decode from an earlier token on, since a text's first token may lose its space
        while len(pieces) < len(ids):
            done = len(pieces)
            texts = [self.decode(ids[context:done], special=True)]
            for end in range(done + 1, min(done + _LONGEST_WAIT, len(ids)) + 1):
                texts.append(self.decode(ids[context:end], special=True))
                if not texts[-1].endswith(_BROKEN):
                    break
            edges = itertools.accumulate((len(commonprefix([text, texts[-1]])) for text in texts), max)
            pieces += [texts[-1][start:stop] for start, stop in itertools.pairwise(edges)]
            context = done
        return pieces

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @property
    def has_template(self) -> bool:
        return bool(self._templates)

    def template_mentions(self, name: str) -> bool:
        return any(re.search(rf"\b{re.escape(name)}\b", source) for source in self._templates.values())

    def encode_prompt(self, prompt: Prompt, raw: bool = False) -> list[int]:
        """Text becomes a user's message, unless it is `raw` or the model has no chat template."""
        return self._encode_all([self._prompt_text(prompt, raw)])[0]

    def encode_prompts(self, prompts: Sequence[tuple[Prompt, bool]]) -> list[list[int]]:
        """`encode_prompt` of each (prompt, raw). It uses every core, and encodes a repeated prompt once."""
        keys = [json.dumps(prompt_and_raw, default=str) for prompt_and_raw in prompts]
        distinct = list(dict(zip(keys, prompts, strict=True)).items())
        ids: dict[str, list[int]] = {}
        for start in range(0, len(distinct), 1024):
            some = dict(distinct[start : start + 1024])
            texts = [self._prompt_text(prompt, raw) for prompt, raw in some.values()]
            ids.update(zip(some, self._encode_all(texts), strict=True))
        return [ids[key] for key in keys]

    def encode_chat(self, messages: list[Message], answer_follows: bool) -> list[int]:
        return self.encode_prompt(messages) if answer_follows else self._encode_rendered(self._render(messages, False))

    def encode_dialogue(self, prompt: Prompt, completion: str | Message, raw: bool = False) -> list[int]:
        """What a reward model reads: the whole chat, or else the prompt, the completion and the stop token."""
        answer = as_answer(completion)
        if raw or not self.has_template:
            tokenizer = self._literal if self._special.search(answer["content"]) else self._tokenizer
            return tokenizer.encode(_as_text(prompt) + answer["content"]).ids + self.stop_ids[:1]
        return self.encode_chat([*as_messages(prompt), answer], answer_follows=False)

    def encode_turn(self, history: Prompt, answer: Message, raw: bool = False) -> tuple[list[int], list[int]]:
        """What the model reads, and what it should then write: the `answer` as the template renders it."""
        split = None if raw or not self.has_template else split_turn(self._render, as_messages(history), answer)
        if split is None:
            return self.encode_prompt(history, raw), self.encode_completion(answer["content"], raw)
        prompt_text, text = split
        text = text.rstrip()  # a template may put a line break after its stop token
        prompt, whole = self._encode_all([(prompt_text, False), (prompt_text + text, False)])
        # The model gets the prompt's own tokens, so no token may reach across its end.
        turn = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encode_rendered(text)
        stops = self._stop_positions(turn)
        return prompt, turn[: stops[0] + 1] if stops else turn + self.stop_ids[:1]

    def encode_observation(self, text: str, raw: bool = False) -> list[int]:
        """What comes between the model's stop token and its next turn. In a chat, that is a user's message."""
        if raw or not self.has_template:
            return self.encode(text)
        chat = [*as_messages("?"), as_answer(_END), *as_messages(text)]
        _, found, rest = self._render(chat, answer_follows=True).partition(_END)
        if not found:
            raise UserError("the model's chat template leaves out earlier answers, so it has no turns. Give --raw.")
        ids = self._encode_rendered(rest)
        stops = self._stop_positions(ids)
        ends_the_answer = stops and not self.decode(ids[: stops[0]], special=True).strip()
        return ids[stops[0] + 1 :] if ends_the_answer else ids  # the model has written that stop token itself

    def encode_completion(self, text: str, raw: bool = False) -> list[int]:
        """The text and a stop token. `raw` text may hold special tokens, as a raw prompt may."""
        return self.with_stop(self._encode_rendered(text) if raw else self.encode(text))

    def with_stop(self, ids: list[int]) -> list[int]:
        """Text that a chat template has already rendered ends with its own stop token, and gets no second one."""
        stops = self._stop_positions(ids)
        if stops and not self.decode(ids[stops[-1] + 1 :], special=True).strip():
            return ids[: stops[-1] + 1]
        return ids + self.stop_ids[:1]

    def _stop_positions(self, ids: list[int]) -> list[int]:
        return [position for position, token in enumerate(ids) if token in self._special_stops]

    def _prompt_text(self, prompt: Prompt, raw: bool) -> tuple[str, bool]:
        """The text, and whether the tokenizer is to add its BOS. A template writes its own."""
        if raw or not self.has_template:
            text = (f"{self.system}\n\n" if self.system else "") + _as_text(prompt)
            bos = self._named_tokens.get("bos_token")
            return text, not (bos and text.startswith(bos))
        *earlier, last = as_messages(prompt)
        if last["role"] != "assistant":
            return self._render([*earlier, last], answer_follows=True), False
        begun = last | {"content": last["content"] + _END}  # the model is to go on with this answer
        return self._render([*earlier, begun], answer_follows=False).partition(_END)[0], False

    def _encode_all(self, texts: list[tuple[str, bool]]) -> list[list[int]]:
        """Each (text, whether to add a BOS). Special tokens in them are real, unless they are marked."""
        ids: list[list[int]] = [[] for _ in texts]
        for add_bos in {add_bos for _, add_bos in texts}:
            rows = [row for row in range(len(texts)) if texts[row][1] == add_bos]
            encodings = self._tokenizer.encode_batch_fast([texts[row][0] for row in rows], add_special_tokens=add_bos)
            for row, encoding in zip(rows, encodings, strict=True):
                text = texts[row][0]
                ids[row] = self._encode_rendered(text) if _STAYS_TEXT in text else encoding.ids
        return ids

    def _encode_rendered(self, text: str) -> list[int]:
        if _STAYS_TEXT not in text:
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        ids: list[int] = []
        for index, part in enumerate(self._special.split(text)):  # the odd parts are the special tokens
            ids += [self._tokenizer.token_to_id(part)] if index % 2 else self.encode(part.replace(_STAYS_TEXT, ""))
        return ids

    def _render(self, messages: list[Message], answer_follows: bool) -> str:
        name = "tool_use" if self.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise UserError(f"none of the model's chat templates, {list(self._templates)}, is its default. Give --raw.")
        if self.system:  # before the row's own, since some templates allow only one
            own = [message["content"] for message in messages[:1] if message["role"] == "system"]
            messages = [{"role": "system", "content": "\n\n".join([self.system, *own])}, *messages[len(own) :]]
        variables = {"documents": None, "strftime_now": self.today.strftime} | self._named_tokens | self.chat_arguments
        variables["messages"] = map_strings(messages, self._keep_as_text)
        variables["tools"] = map_strings(self.tools, self._keep_as_text)
        variables["add_generation_prompt"] = answer_follows
        return chat_template.fill(self._templates[name], variables)

    def _keep_as_text(self, text: str) -> str:
        """Mark the special tokens that a message spells out, so that only the template can end a turn."""
        for token in self.special_tokens_in(text):
            text = text.replace(token, token[0] + _STAYS_TEXT + token[1:])
        return text

    def special_tokens_in(self, text: str) -> list[str]:
        """Those that this text spells out. The tags around reasoning belong to a message, so they do not count."""
        return [token for token in dict.fromkeys(self._special.findall(text)) if token not in _THINK_TAGS]


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_answer(completion: str | Message) -> Message:
    return {"role": "assistant", "content": completion} if isinstance(completion, str) else completion


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested lists and dicts, with each string in it changed. Keys are strings too."""
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _as_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "".join(message["content"] + "\n\n" for message in prompt)


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
