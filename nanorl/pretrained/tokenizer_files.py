"""A tokenizer's files, read as transformers reads them. tokenizer.json alone may lack some of the tokens."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from nanorl.support.console import UserError
from nanorl.support.files import read_json

_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_IN_ORDER = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def read_settings(folder: Path) -> dict[str, Any]:
    config = _optional(folder / "tokenizer_config.json")
    special_tokens = _optional(folder / "special_tokens_map.json")
    return special_tokens | config if "added_tokens_decoder" in config else config | special_tokens


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as eos_token. A chat template may use each of them."""
    named = {name: settings.get(name) for name in [*_IN_ORDER, *settings] if name.endswith("_token")}
    return {name: _content(token) for name, token in named.items() if isinstance(token, str | dict)}


def read_tokenizer(folder: Path, settings: dict[str, Any], follow_config: bool) -> Any:
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(
            f"cannot read tokenizer.json in {folder}: {error}. "
            "transformers writes that file with tokenizer.save_pretrained."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if follow_config:
        _follow_config(tokenizer, settings)
    _add_tokens(tokenizer, folder, settings)
    return tokenizer


def _follow_config(tokenizer: Any, settings: dict[str, Any]) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree on how to split a text, the config wins."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    wants_space = settings.get("add_prefix_space")
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if kind == "LlamaTokenizer" and tokenizer.token_to_id("▁") is not None:
        with_space = "always" if settings.get("legacy") else "first"  # also after a special token, or only at the start
        scheme = "never" if wants_space is False else with_space
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif kind in ("GPT2Tokenizer", "GPTNeoXTokenizer") and wants_space:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "Qwen2Tokenizer" and wants_space and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer[0], to_bytes])


def _add_tokens(tokenizer: Any, folder: Path, settings: dict[str, Any]) -> None:
    """A new token gets the next free id, so their order matters."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special = [*named_tokens(settings).values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)]
    if "added_tokens_decoder" in settings:
        listed = settings["added_tokens_decoder"]
        for number in sorted(listed, key=int):
            options = {name: value for name, value in listed[number].items() if name in _TOKEN_OPTIONS}
            tokenizer.add_tokens([tokenizers.AddedToken(**options)])
        older = []
    else:
        ids = _optional(folder / "added_tokens.json")
        older = sorted(ids, key=ids.__getitem__)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for content in dict.fromkeys([*older, *special]):
        if content and content not in known:
            tokenizer.add_tokens([tokenizers.AddedToken(content, special=content in special)])


def read_stop_ids(folder: Path, own: int | None) -> list[int]:
    """The tokenizer's `own` EOS token comes first. SFT teaches that one, unless a chat template writes another."""
    stops = [own]
    for name in ("generation_config.json", "config.json"):
        config = _optional(folder / name)
        ids = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))  # beside a vision tower
        stops += ids if isinstance(ids, list) else [ids]
    return list(dict.fromkeys(stop for stop in stops if stop is not None))


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
