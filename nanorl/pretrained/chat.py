"""Prompts and conversations as token ids, with the model's own chat template."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from nanorl.pretrained import chat_template
from nanorl.pretrained.tokenizer import Tokenizer
from nanorl.pretrained.turns import split_turn
from nanorl.support.console import UserError

Message = dict[str, Any]
Prompt = str | list[Message]  # text, or chat messages

# Unicode keeps these for a program's own use, so no real text holds them.
_STAYS_TEXT = "\ufdd0"  # stands inside a special token that a message spells out
_END = "\ufdd1"  # stands where a begun answer ends
_THINK_TAGS = ("<think>", "</think>")


@dataclass(frozen=True, kw_only=True, eq=False)
class Chat(Tokenizer):
    """A tokenizer, with what every prompt is to have. `dataclasses.replace` gives one for other prompts."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None  # their schemas
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    raw: bool = False  # use no template, even if the model has one
    today: datetime = field(default_factory=datetime.now)  # a template may print it, so it must stay put for a run

    @property
    def uses_template(self) -> bool:
        return bool(self.templates) and not self.raw

    def template_mentions(self, name: str) -> bool:
        return any(re.search(rf"\b{re.escape(name)}\b", source) for source in self.templates.values())

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """With a template, text becomes a user's message."""
        return self._encode_all([self._prompt_text(prompt)])[0]

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """`encode_prompt` of each. It uses every core, and encodes a repeated prompt once."""
        keys = [json.dumps(prompt, default=str) for prompt in prompts]
        distinct = list(dict(zip(keys, prompts, strict=True)).items())
        ids: dict[str, list[int]] = {}
        for start in range(0, len(distinct), 1024):
            some = dict(distinct[start : start + 1024])
            ids.update(zip(some, self._encode_all([self._prompt_text(each) for each in some.values()]), strict=True))
        return [ids[key] for key in keys]

    def encode_chat(self, messages: list[Message], answer_follows: bool) -> list[int]:
        return self.encode_prompt(messages) if answer_follows else self._encode_rendered(self._render(messages, False))

    def encode_dialogue(self, prompt: Prompt, completion: str | Message) -> list[int]:
        """What a reward model reads: the whole chat, or else the prompt, the completion and the stop token."""
        answer = as_answer(completion)
        if not self.uses_template:
            backend = self._backend_for(answer["content"])
            return backend.encode(_as_text(prompt) + answer["content"]).ids + self.stop_ids[:1]
        return self.encode_chat([*as_messages(prompt), answer], answer_follows=False)

    def encode_turn(self, history: Prompt, answer: Message) -> tuple[list[int], list[int]]:
        """What the model reads, and what it should then write: the `answer` as the template renders it."""
        split = split_turn(self._render, as_messages(history), answer) if self.uses_template else None
        if split is None:
            return self.encode_prompt(history), self.encode_completion(answer["content"])
        prompt_text, text = split
        text = text.rstrip()  # a template may put a line break after its stop token
        prompt, whole = self._encode_all([(prompt_text, False), (prompt_text + text, False)])
        # The model gets the prompt's own tokens, so no token may reach across its end.
        turn = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encode_rendered(text)
        stops = self._stop_positions(turn)
        return prompt, turn[: stops[0] + 1] if stops else turn + self.stop_ids[:1]

    def encode_observation(self, text: str) -> list[int]:
        """What comes between the model's stop token and its next turn. In a chat, that is a user's message."""
        if not self.uses_template:
            return self.encode(text)
        chat = [*as_messages("?"), as_answer(_END), *as_messages(text)]
        _, found, rest = self._render(chat, answer_follows=True).partition(_END)
        if not found:
            raise UserError("the model's chat template leaves out earlier answers, so it has no turns. Give --raw.")
        ids = self._encode_rendered(rest)
        stops = self._stop_positions(ids)
        ends_the_answer = stops and not self.decode(ids[: stops[0]], special=True).strip()
        return ids[stops[0] + 1 :] if ends_the_answer else ids  # the model has written that stop token itself

    def encode_completion(self, text: str) -> list[int]:
        """The text and a stop token. Raw text may hold special tokens, as a raw prompt may."""
        return self.with_stop(self._encode_rendered(text) if self.raw else self.encode(text))

    def with_stop(self, ids: list[int]) -> list[int]:
        """Text that a chat template has already rendered ends with its own stop token, and gets no second one."""
        stops = self._stop_positions(ids)
        if stops and not self.decode(ids[stops[-1] + 1 :], special=True).strip():
            return ids[: stops[-1] + 1]
        return ids + self.stop_ids[:1]

    def _stop_positions(self, ids: list[int]) -> list[int]:
        special_stops = set(self.stop_ids) & set(self.special_ids.values())
        return [position for position, token in enumerate(ids) if token in special_stops]

    def _prompt_text(self, prompt: Prompt) -> tuple[str, bool]:
        """The text, and whether the tokenizer is to add its BOS. A template writes its own."""
        if not self.uses_template:
            text = (f"{self.system}\n\n" if self.system else "") + _as_text(prompt)
            bos = self.named_tokens.get("bos_token")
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
            encodings = self.backend.encode_batch_fast([texts[row][0] for row in rows], add_special_tokens=add_bos)
            for row, encoding in zip(rows, encodings, strict=True):
                text = texts[row][0]
                ids[row] = self._encode_rendered(text) if _STAYS_TEXT in text else encoding.ids
        return ids

    def _encode_rendered(self, text: str) -> list[int]:
        if _STAYS_TEXT not in text:
            return self.backend.encode(text, add_special_tokens=False).ids
        ids: list[int] = []
        for index, part in enumerate(self.special.split(text)):  # the odd parts are the special tokens
            ids += [self.special_ids[part]] if index % 2 else self.encode(part.replace(_STAYS_TEXT, ""))
        return ids

    def _render(self, messages: list[Message], answer_follows: bool) -> str:
        name = "tool_use" if self.tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise UserError(f"none of the model's chat templates, {list(self.templates)}, is its default. Give --raw.")
        if self.system:  # before the row's own, since some templates allow only one
            own = [message["content"] for message in messages[:1] if message["role"] == "system"]
            messages = [{"role": "system", "content": "\n\n".join([self.system, *own])}, *messages[len(own) :]]
        variables = {"documents": None, "strftime_now": self.today.strftime} | self.named_tokens | dict(self.arguments)
        variables["messages"] = map_strings(messages, self._keep_as_text)
        variables["tools"] = map_strings(self.tools, self._keep_as_text)
        variables["add_generation_prompt"] = answer_follows
        return chat_template.fill(self.templates[name], variables)

    def _keep_as_text(self, text: str) -> str:
        """Mark the special tokens that a message spells out, so that only the template can end a turn."""
        for token in self.special_tokens_in(text):
            text = text.replace(token, token[0] + _STAYS_TEXT + token[1:])
        return text

    def special_tokens_in(self, text: str) -> list[str]:
        """Those that this text spells out. The tags around reasoning belong to a message, so they do not count."""
        return [token for token in dict.fromkeys(self.special.findall(text)) if token not in _THINK_TAGS]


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
