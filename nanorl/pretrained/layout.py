"""What Hugging Face's config keys and tensor names mean in terms of model.py. The details are in families/."""

import re
from dataclasses import replace

from torch import Tensor

from nanorl.families.built_in import FAMILIES, TEXT_PARTS
from nanorl.families.family import Config, Family, refusal, skeleton
from nanorl.model import Architecture
from nanorl.support.console import UserError

_MOST_PARTS = 1024  # layers, or experts in a layer


def architecture(config: Config) -> Family:
    """Read a config.json. Whatever we would compute differently is refused by name."""
    has_vision, config = str(config.get("model_type")) in TEXT_PARTS, text_config(config)
    kind = str(config.get("model_type"))
    if kind not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *TEXT_PARTS]))
        raise UserError(f"the architecture {kind!r} is not supported. Use a model whose model_type is one of {known}.")
    family = FAMILIES[kind]
    if config.get("quantization_config"):
        raise refusal(config, "quantized weights")
    for key, value in family.fixed.items():
        if config.get(key) not in (None, value):
            raise refusal(config, f"{key} = {config[key]!r}")
    for key in ("num_hidden_layers", "n_layer", "num_experts", "num_local_experts"):
        if (config.get(key) or 0) > _MOST_PARTS:
            raise refusal(config, f"{key} over the limit of {_MOST_PARTS:,}")
    fields = family.read({**family.defaults, **config})
    arch = family(**fields, has_vision=has_vision, score_shift=config.get("score_shift", 0.0))
    return replace(arch, scalar_head=True, tied=False) if _is_classifier(config) else arch


def text_config(config: Config) -> Config:
    """Of the text model alone. That is what we read, and what we export, of a model with a vision tower."""
    if str(config.get("model_type")) not in TEXT_PARTS:
        return config
    kind = TEXT_PARTS[config["model_type"]]
    outer = {key: value for key, value in config.items() if key not in ("text_config", "vision_config")}
    text = config["text_config"] | outer | {"model_type": kind}
    return as_classifier(text) if _is_classifier(config) else text | {"architectures": [FAMILIES[kind].their_class]}


def _is_classifier(config: Config) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])


def as_classifier(config: Config) -> Config:
    """The config of this model's body under a scalar head, as transformers knows it."""
    family = FAMILIES[TEXT_PARTS.get(config["model_type"]) or config["model_type"]]
    return config | {
        "architectures": [family.their_classifier or family.their_class.replace("CausalLM", "SequenceClassification")],
        "id2label": {"0": "reward"},
        "label2id": {"reward": 0},
        "tie_word_embeddings": False,
        "pad_token_id": None,  # transformers scores the last token that is no pad, and the pad is often the stop token
    }


def _family(arch: Architecture) -> Family:
    assert isinstance(arch, Family), "only a model that was read from a config.json has a layout"
    return arch


def their_names(name: str, arch: Architecture) -> list[str]:
    return ["score.weight"] if arch.scalar_head and name == "head.weight" else _family(arch).their_names(name)


def stand_ins(arch: Architecture) -> list[tuple[str, str]]:
    """Pairs of their names, in order. If the first is not stored, transformers reads the second in its place."""
    pairs = []
    for usual, other in _family(arch).other_prefixes:
        ours = [*dict(skeleton(arch).named_parameters()), "head.weight"]
        names = [theirs for name in ours for theirs in their_names(name, arch) if theirs.startswith(usual)]
        pairs += [(name, other + name.removeprefix(usual)) for name in names]
    if arch.tied:
        pairs.append((their_names("embedding.weight", arch)[0], their_names("head.weight", arch)[0]))
    return pairs


def to_ours(name: str, theirs: list[Tensor], arch: Architecture) -> Tensor:
    return _family(arch).join(name, [_turned(name, part, arch) for part in theirs])


def to_theirs(name: str, ours: Tensor, arch: Architecture) -> dict[str, Tensor]:
    return {theirs: _turned(name, part, arch) for theirs, part in parts(name, ours, arch).items()}


def parts(name: str, ours: Tensor, arch: Architecture) -> dict[str, Tensor]:
    """`to_theirs`, except that each matrix stays [outputs, inputs]. That is how an adapter sees it."""
    return dict(zip(their_names(name, arch), _family(arch).split(name, ours), strict=True))


def to_peft(name: str, arch: Family) -> str:
    """An adapter names the modules of the base model as transformers builds it, which may be with its vision tower."""
    is_inside = arch.has_vision and (arch.scalar_head or arch.loads_with_vision)
    return re.sub(r"^model\.", "model.language_model.", name) if is_inside else name


def from_peft(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors under the text model's names. Those of a vision tower are left out, as the tower is."""
    return {
        re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", name): tensor
        for name, tensor in tensors.items()
        if not re.match(r"(model\.)?(vision_tower|visual)\.", name)
    }


def _turned(name: str, x: Tensor, arch: Architecture) -> Tensor:
    return x.T.contiguous() if _family(arch).transposed and name.startswith("blocks.") and x.ndim == 2 else x
