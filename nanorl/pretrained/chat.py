"""Prompts and conversations as token ids, with the model's own chat template."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from nanorl.pretrained import chat_template
from nanorl.pretrained.tokenizer import Tokenizer
from nanorl.pretrained.turns import split_turn
from nanorl.support.console import UserError

Message = dict[str, Any]
Prompt = str | list[Message]  # text, or chat messages

# Unicode keeps these for a program's own use, so no real text holds them.
_STAYS_TEXT = "\ufdd0"  # stands inside a special token that a message spells out
_END = "\ufdd1"  # stands where a begun answer ends
CALL_SHAPE = '{"name": ..., "arguments": {...}}'


@dataclass(frozen=True, kw_only=True, eq=False)
class Chat(Tokenizer):
    """A tokenizer, with what every prompt is to have. `dataclasses.replace` gives one for other prompts."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None  # their schemas
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    raw: bool = False  # use no template, even if the model has one
    trust_template: bool = False  # if it has no place for tools or their calls, leave them out
    today: datetime = field(default_factory=datetime.now)  # a template may print it, so it must stay put for a run

    @property
    def uses_template(self) -> bool:
        return bool(self.templates) and not self.raw

    def template_mentions(self, name: str) -> bool:
        return any(re.search(rf"\b{re.escape(name)}\b", source) for source in self.templates.values())

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """With a template, text becomes a user's message. A last message of the assistant's is a begun answer."""
        return self._encode_texts([self._prompt_text(prompt)])[0]

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """`encode_prompt` of each. It uses every core, and encodes a repeated prompt once."""
        keys = [json.dumps(prompt, default=str) for prompt in prompts]
        distinct = list(dict(zip(keys, prompts, strict=True)).items())
        ids: dict[str, list[int]] = {}
        for start in range(0, len(distinct), 1024):
            some = dict(distinct[start : start + 1024])
            ids.update(zip(some, self._encode_texts([self._prompt_text(each) for each in some.values()]), strict=True))
        return [ids[key] for key in keys]

    def encode_chat(self, messages: list[Message], answer_follows: bool) -> list[int]:
        return self.encode_prompt(messages) if answer_follows else self._encode_rendered(self._render(messages, False))

    def encode_turn(
        self, history: Prompt, answer: Message, *, is_begun: bool = False, to_the_end: bool = False
    ) -> tuple[list[int], list[int]]:
        """What the model reads, and what it should then write: the `answer` as the template renders it, up to an EOS.

        If it `is_begun`, it goes on with the history's last message. `to_the_end` keeps what the template puts last.
        """
        prompt_text, text = self._split(history, answer, is_begun)
        ends_as_rendered = to_the_end and self.uses_template
        if self.uses_template and not ends_as_rendered:
            text = text.rstrip()  # a template may put a line break after its stop token
        prompt, whole = self._encode_texts([prompt_text, prompt_text + text])
        # The model gets the prompt's own tokens, so no token may reach across its end.
        turn = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encode_following(text)
        if ends_as_rendered:
            return prompt, turn
        stops = self._stop_positions(turn)
        return prompt, turn[: stops[0] + 1] if stops and self.uses_template else self.with_stop(turn)

    def encode_between(self, messages: list[Message], answer: Message) -> list[int]:
        """What the model reads after one of its turns, if these `messages` follow and then this `answer`."""
        prompt_text, _ = self._split([*as_messages("?"), as_answer(_END), *messages], answer, is_begun=False)
        return self._after_the_answer(prompt_text.replace(_END + self._ending().rstrip(), _END))

    def encode_observation(self, text: str) -> list[int]:
        """What comes between the model's stop token and its next turn. In a chat, that is a user's message."""
        if not self.uses_template:
            return self.encode_part(text)
        return self._after_the_answer(self._prompt_text([*as_messages("?"), as_answer(_END), *as_messages(text)]))

    def encode_part(self, text: str) -> list[int]:
        """Text from within a message. The tokens that frame a turn stay characters."""
        return self._encode_following(self._keep_as_text(text))

    def text(self, completion: Sequence[int], told: Collection[int] = ()) -> str:
        """Without a template it goes on from the prompt, so it keeps a first space that decoding alone would drop."""
        if self.uses_template or not completion:
            return super().text(completion, told)
        before = self.encode("a")
        both = super().text([*before, *completion], {len(before) + position for position in told})
        return both.removeprefix(self.decode(before))

    def with_stop(self, ids: list[int]) -> list[int]:
        """Text that a chat template has already rendered ends with its own stop token, and gets no second one."""
        stops = self._stop_positions(ids)
        if stops and not self.decode(ids[stops[-1] + 1 :], special=True).strip():
            return ids[: stops[-1] + 1]
        return ids + self.stop_ids[:1]

    def _stop_positions(self, ids: list[int]) -> list[int]:
        special_stops = set(self.stop_ids) & set(self.special_ids.values())
        return [position for position, token in enumerate(ids) if token in special_stops]

    def _after_the_answer(self, text: str) -> list[int]:
        _, found, rest = text.partition(_END)
        if not found:
            raise UserError("the model's chat template leaves out earlier answers, so it has no turns. Give --raw.")
        ids = self._encode_following(rest)
        stops = self._stop_positions(ids)
        ends_the_answer = stops and not self.decode(ids[: stops[0]], special=True).strip()
        return ids[stops[0] + 1 :] if ends_the_answer else ids  # the model has written that stop token itself

    def _split(self, history: Prompt, answer: Message, is_begun: bool) -> tuple[str, str]:
        """The texts of the prompt and of the turn."""
        split = split_turn(self._render, as_messages(history), answer) if self.uses_template and not is_begun else None
        return split or (self._prompt_text(history), self._plain_text([answer], after_each="") + self._ending())

    def _ending(self) -> str:
        """What the template puts after an answer."""
        if not self.uses_template:
            return ""
        return self._render([*as_messages("?"), as_answer(_END)], answer_follows=False).partition(_END)[2]

    def _prompt_text(self, prompt: Prompt) -> str:
        if not self.uses_template:
            system = self._plain_text(as_messages(self._system_text())) if self._system_text() else ""
            return system + self._plain_text(as_messages(prompt), "" if isinstance(prompt, str) else "\n\n")
        *earlier, last = as_messages(prompt)
        if last["role"] != "assistant":
            return self._render([*earlier, last], answer_follows=True)
        begun = last | {"content": last["content"] + _END}  # the model is to go on with this answer
        return self._render([*earlier, begun], answer_follows=False).partition(_END)[0]

    def _plain_text(self, messages: list[Message], after_each: str = "\n\n") -> str:
        """Raw text may have been through a chat template already, so its special tokens are all real."""
        text = "".join(self._with_calls_shown(message)["content"] + after_each for message in messages)
        return text if self.raw else self._keep_as_text(text)

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Each from its very start, so with a BOS. A template writes its own."""
        bos, encoded = self.named_tokens.get("bos_token"), []
        for text, encoding in zip(texts, self.backend.encode_batch_fast(texts, add_special_tokens=False), strict=True):
            has_start = self.uses_template or (bos and text.startswith(bos))
            ids = self._encode_rendered(text) if _STAYS_TEXT in text else encoding.ids
            encoded.append(ids if has_start else self.start_ids + ids)
        return encoded

    def _encode_following(self, text: str) -> list[int]:
        """Some tokenizers put a space before every text. This text follows another, and must not get one."""
        for before in ("\n", "~"):  # the first that does not merge with it
            start, both = self._encode_rendered(before), self._encode_rendered(before + text)
            if both[: len(start)] == start:
                return both[len(start) :]
        return self._encode_rendered(text)

    def _encode_rendered(self, text: str) -> list[int]:
        """Special tokens are real, unless they are marked."""
        if _STAYS_TEXT not in text:
            return self.backend.encode(text, add_special_tokens=False).ids
        ids: list[int] = []
        for index, part in enumerate(self.special.split(text)):  # the odd parts are the special tokens
            ids += [self.special_ids[part]] if index % 2 else self.encode(part.replace(_STAYS_TEXT, ""))
        return ids

    def _render(self, messages: list[Message], answer_follows: bool) -> str:
        if self._system_text():  # joined with the conversation's own, since some templates allow only one
            own = [message["content"] for message in messages[:1] if message["role"] == "system"]
            messages = [{"role": "system", "content": self._system_text(*own)}, *messages[len(own) :]]
        variables = {"documents": None, "strftime_now": self.today.strftime} | self.named_tokens | dict(self.arguments)
        variables["messages"] = map_strings(list(map(self._with_calls_shown, messages)), self._keep_as_text)
        variables["tools"] = map_strings(self.tools, self._keep_as_text)
        variables["add_generation_prompt"] = answer_follows
        return chat_template.fill(self._template(), variables)

    def _template(self) -> str:
        name = "tool_use" if self.tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise UserError(f"none of the model's chat templates, {list(self.templates)}, is its default. Give --raw.")
        return self.templates[name]

    def _needs_tags(self, part: Literal["tools", "tool_calls"]) -> bool:
        """Whether we must write this part into the messages ourselves."""
        return not (self.trust_template or (self.uses_template and chat_template.shows(self._template(), part)))

    def _system_text(self, *own: str) -> str:
        offer = offer_of(self.tools) if self.tools and self._needs_tags("tools") else None
        return paragraphs(self.system, *own, offer)

    def _with_calls_shown(self, message: Message) -> Message:
        if not (message.get("tool_calls") and self._needs_tags("tool_calls")):
            return message
        calls = "".join(tagged(call.get("function", call)) for call in message["tool_calls"])
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": (message.get("content") or "") + calls}

    def _keep_as_text(self, text: str) -> str:
        """Mark the framing tokens that a message spells out, so that only the template can end a turn."""
        for token in self.framing_in(text):
            text = text.replace(token, token[0] + _STAYS_TEXT + token[1:])
        return text

    def framing_in(self, text: str) -> list[str]:
        return [token for token in dict.fromkeys(self.special.findall(text)) if token in self.framing]


def offer_of(schemas: list[dict[str, Any]]) -> str:
    """The tools, for a model whose chat template has no place for them."""
    listed = "\n".join(json.dumps(schema.get("function", schema)) for schema in schemas)
    return f"To use one of these tools, write <tool_call>{CALL_SHAPE}</tool_call>.\n{listed}"


def tagged(call: dict[str, Any]) -> str:
    return f"<tool_call>{json.dumps(call)}</tool_call>"


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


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
