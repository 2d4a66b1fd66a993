"""Text to token ids and back, with the checkpoint's own chat template."""

import functools
import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from nanorl.support.console import UserError
from nanorl.support.files import read_json

Prompt = str | list[dict[str, Any]]  # text, or chat messages

_MARK, _END = "\ufdd0", "\ufdd1"  # Unicode keeps these for a program's own use, so no real text holds them


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer = self._load()
        self.today = datetime.now()  # a template may print the date, which must stay put for a whole run
        # What a run adds to every prompt.
        self.system: str | None = None
        self.tools: list[dict[str, Any]] | None = None
        self.chat_arguments: dict[str, Any] = {}

        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).is_file() else {}

        settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
        self._named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        # The tokenizer's own end token comes first, because it is the one that SFT teaches.
        stops = [self._tokenizer.token_to_id(self._named_tokens.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            ids = optional(name).get("eos_token_id")
            stops += ids if isinstance(ids, list) else [ids]
        self.stop_ids: list[int] = list(dict.fromkeys(stop for stop in stops if stop is not None))

        template = settings.get("chat_template")
        if (folder / "chat_template.jinja").is_file():
            template = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
        elif isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        self._template_text: str | None = template
        special = [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")

    def _load(self) -> Any:
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise UserError(
                f"cannot read tokenizer.json in {self._folder}: {error}. "
                "transformers writes that file with tokenizer.save_pretrained."
            ) from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _literal(self) -> Any:
        """A twin that spells special tokens out."""
        tokenizer = self._load()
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

    @property
    def has_template(self) -> bool:
        return bool(self._template_text)

    def encode_prompt(self, prompt: Prompt, raw: bool = False) -> list[int]:
        """Text becomes a user's message, unless it is `raw` or the model has no chat template."""
        if raw or not self._template_text:
            return self._tokenizer.encode(self._as_raw(prompt)).ids
        return self.encode_chat(as_messages(prompt), answer_follows=True)

    def encode_prompts(self, prompts: Sequence[tuple[Prompt, bool]]) -> list[list[int]]:
        """`encode_prompt` of each (prompt, raw). It uses every core, and encodes a repeated prompt once."""
        keys = [(raw or not self._template_text, json.dumps(prompt)) for prompt, raw in prompts]
        distinct, ids = dict(zip(keys, (prompt for prompt, _ in prompts), strict=True)), {}
        for raw in (False, True):
            mine = [key for key in distinct if key[0] == raw]
            for start in range(0, len(mine), 1024):
                some = [distinct[key] for key in mine[start : start + 1024]]
                texts = [self._as_raw(p) if raw else self._render(as_messages(p), True) for p in some]
                encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=raw)
                for key, text, each in zip(mine[start : start + 1024], texts, encoded, strict=True):
                    ids[key] = self.encode_prompt(distinct[key], raw) if _MARK in text else each.ids
        return [ids[key] for key in keys]

    def _as_raw(self, prompt: Prompt) -> str:
        return (f"{self.system}\n\n" if self.system else "") + _as_text(prompt)

    def encode_dialogue(self, prompt: Prompt, completion: str, raw: bool = False) -> list[int]:
        """What a reward model reads: the whole chat, or else the prompt, the completion and the stop token."""
        if raw or not self._template_text:
            tokenizer = self._literal if self._special.search(completion) else self._tokenizer
            return tokenizer.encode(_as_text(prompt) + completion).ids + self.stop_ids[:1]
        answer = {"role": "assistant", "content": completion}
        return self.encode_chat([*as_messages(prompt), answer], answer_follows=False)

    def template_mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self._template_text or ""))

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def encode_chat(self, messages: list[dict[str, Any]], answer_follows: bool) -> list[int]:
        rendered = self._render(messages, answer_follows)
        if _MARK not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False).ids  # the template writes the BOS
        ids: list[int] = []
        for index, part in enumerate(self._special.split(rendered)):
            ids += [self._tokenizer.token_to_id(part)] if index % 2 else self.encode(part.replace(_MARK, ""))
        return ids

    def _marked(self, content: Any) -> Any:
        if not isinstance(content, str):
            return content
        return self._special.sub(lambda match: match[0][0] + _MARK + match[0][1:], content)

    def _render(self, messages: list[dict[str, Any]], answer_follows: bool) -> str:
        if self.system:  # before the row's own, since some templates allow only one
            own = [m["content"] for m in messages[:1] if m["role"] == "system"]
            messages = [{"role": "system", "content": "\n\n".join([self.system, *own])}, *messages[len(own) :]]
        # Special tokens that a message spells are marked, so that only the template can end a turn.
        messages = [m | {"content": self._marked(m["content"])} if "content" in m else m for m in messages]
        if answer_follows and messages[-1]["role"] == "assistant":  # an answer that is begun, for the model to go on
            begun = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _END}]
            return self._filled(begun, False).partition(_END)[0]
        return self._filled(messages, answer_follows)

    def _filled(self, messages: list[dict[str, Any]], answer_follows: bool) -> str:
        given = {"messages": messages, "tools": self.tools, "add_generation_prompt": answer_follows}
        try:
            return self._template.render({"documents": None} | self._named_tokens | self.chat_arguments | given)
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"the model's chat template failed: {error}. --raw goes without it.") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        def raise_exception(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        # A template is a stranger's code, so it runs in a sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": raise_exception, "strftime_now": self.today.strftime}
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
        # {% generation %} only labels the assistant's text for transformers, so it becomes a plain block.
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", self._template_text or "")
        return environment.from_string(source)


def _as_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "".join(message["content"] + "\n\n" for message in prompt)


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
