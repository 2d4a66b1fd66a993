"""Text to token ids and back. chat.py adds prompts and conversations."""

import copy
import functools
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from nanorl.pretrained import chat_template, tokenizer_files

_BROKEN = "\ufffd"  # what bytes decode to, if they are not yet a whole character
_LONGEST_WAIT = 64  # tokens, for a character to become whole. A broken model may never finish one.
_OF_A_TURN = re.compile(r"\W*(system|user|assistant|tool|im_start|im_end)\W*", re.IGNORECASE)
THINK_TAGS = frozenset({"<think>", "</think>"})
_WITHIN_A_MESSAGE = THINK_TAGS | {"<tool_call>", "</tool_call>"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokenizer:
    stop_ids: list[int]  # the EOS tokens
    start_ids: list[int]  # what the tokenizer puts before a text, such as a BOS
    special_ids: dict[str, int]
    special: re.Pattern[str]  # it matches any special token
    framing: frozenset[str]  # the special tokens that begin or end a text or a turn, which no message may hold
    named_tokens: dict[str, str]  # such as eos_token
    templates: dict[str, str]  # the chat templates, by name
    backend: Any  # a tokenizers.Tokenizer

    @classmethod
    def read(cls, folder: Path, model_folder: Path | None = None, follow_config: bool = True) -> Self:
        """The model's config names stop tokens too. It is in `folder`, unless that is an adapter's."""
        settings = tokenizer_files.read_settings(folder)
        backend = tokenizer_files.read_tokenizer(folder, settings, follow_config)
        named_tokens = tokenizer_files.named_tokens(settings)
        eos = backend.token_to_id(named_tokens.get("eos_token", ""))
        added = backend.get_added_tokens_decoder()
        special_ids = {token.content: number for number, token in added.items() if token.special}
        longest_first = [] if backend.encode_special_tokens else sorted(special_ids, key=len, reverse=True)
        stop_ids = tokenizer_files.read_stop_ids(model_folder or folder, eos)
        templates = chat_template.read_templates(folder, settings)
        framing = set(named_tokens.values())
        for token, number in special_ids.items():
            is_in_a_template = any(token in source for source in templates.values())
            if number in stop_ids or is_in_a_template or _OF_A_TURN.fullmatch(token):
                framing.add(token)
        sample = backend.encode("a")
        return cls(
            stop_ids=stop_ids,
            start_ids=sample.ids[: (sample.special_tokens_mask + [0]).index(0)],
            special_ids=special_ids,
            special=re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})"),
            framing=frozenset(framing - _WITHIN_A_MESSAGE),
            named_tokens=named_tokens,
            templates=templates,
            backend=backend,
        )

    def encode(self, text: str) -> list[int]:
        """Just this text: no BOS and no template, and "<|im_end|>" in it is only characters."""
        return self.backend_for(text).encode(text, add_special_tokens=False).ids

    def backend_for(self, text: str) -> Any:
        return _literal(self.backend) if self.special.search(text) else self.backend

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Ids beyond the vocabulary, which a padded output matrix can give, decode to nothing."""
        return self.backend.decode(list(ids), skip_special_tokens=not special)

    def text(self, completion: Sequence[int], told: Collection[int] = ()) -> str:
        """Every token that the model wrote, but for the EOS of each turn. An id that has no token reads as U+FFFD.

        The positions in `told` hold observations, which lose their special tokens.
        """
        if completion and completion[-1] in self.stop_ids:
            completion = completion[:-1]
        special, size = self._special_numbers, self._size
        ids, broken = [], self.encode(_BROKEN)
        for position, token in enumerate(completion):
            if token >= size:
                ids += broken
            elif not (token in special and (position in told or token in self.stop_ids)):
                ids.append(token)
        return self.decode(ids, special=True)

    @functools.cached_property
    def _special_numbers(self) -> set[int]:
        return set(self.special_ids.values())

    @functools.cached_property
    def _size(self) -> int:
        return max(self.vocabulary().values()) + 1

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
        return self.backend.get_vocab()


@functools.lru_cache(maxsize=4)
def _literal(backend: Any) -> Any:
    """A twin that spells special tokens out."""
    twin = copy.deepcopy(backend)
    twin.encode_special_tokens = True
    return twin
