"""LoRA adapters in the layout of Hugging Face's PEFT library, where q, k, v, gate and up are separate modules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nanorl.families.family import Family
from nanorl.lora import LoRA
from nanorl.model import Architecture
from nanorl.pretrained import layout
from nanorl.support.console import UserError, brief
from nanorl.support.files import read_json, write_json, write_tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTES = "nanorl.json"  # what the config of a model or an adapter has no place for
BESIDE_ITS_BASE = "lora_adapter"  # verl saves the base model, with the adapter in this folder inside it

_PREFIX = "base_model.model."
_HEAD = "score.weight"
_NAMES_OF_HEADS = ("score", "classifier", "pre_classifier")  # PEFT lists them all for any reward model
# These options are read here, or they only say how the adapter was trained, or the tensors show what they did.
# Any other option that is switched on may change what the adapter computes, so it is refused.
_KNOWN_OPTIONS = {
    *("r", "lora_alpha", "use_rslora", "base_model_name_or_path", "revision"),
    *("peft_version", "auto_mapping", "inference_mode", "lora_dropout", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size"),  # they have values even when they are not in use
}
_KNOWN_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", "SEQ_CLS"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],  # PiSSA and others also change the base model
}


@dataclass(frozen=True)
class Adapter:
    rank: int
    scale: float
    factors: dict[str, tuple[Tensor, Tensor]]  # their name of a weight -> A [rank, inputs] and B [outputs, rank]
    head: Tensor | None = None  # a reward model's, which is trained whole

    @staticmethod
    def of(arch: Architecture, lora: LoRA, trained: Mapping[str, Tensor]) -> "Adapter":
        """From the parameters that lora.py adds to a model."""
        factors = {}
        for name, a in trained.items():
            if name.endswith(".lora_a"):
                layer = name.removesuffix(".lora_a")
                b_parts = layout.parts(f"{layer}.weight", trained[f"{layer}.lora_b"], arch)
                for (theirs, b_part), a_part in zip(b_parts.items(), a.split(lora.rank), strict=True):
                    factors[theirs] = a_part, b_part
        return Adapter(lora.rank, lora.scale, factors, trained.get("head.weight"))

    def merged(self, name: str, weight: Tensor, arch: Family) -> Tensor:
        """W + scale B A, in float32. `name` is their name of the weight W."""
        if name not in self.factors:
            return weight
        a, b = self.factors[name]
        return torch.addmm(weight.float(), *((a.T, b.T) if arch.transposed else (b, a)), alpha=self.scale)

    def after(self, earlier: "Adapter") -> "Adapter":
        """One adapter that does the work of both, since B₁A₁ + B₂A₂ = [B₁ B₂] [A₁; A₂]. The ranks add up."""
        factors = {}
        for name, (a, b) in self.factors.items():  # ours covers every layer, and the earlier one may not
            nothing = a.new_zeros(earlier.rank, a.shape[1]), b.new_zeros(len(b), earlier.rank)
            earlier_a, earlier_b = earlier.factors.get(name, nothing)
            factors[name] = torch.cat([earlier_a, a]), torch.cat([earlier.scale * earlier_b, self.scale * b], dim=1)
        return Adapter(earlier.rank + self.rank, 1.0, factors, self.head)

    def tensors(self) -> dict[str, Tensor]:
        """By PEFT's names."""
        tensors: dict[str, Tensor] = {}
        for name, (a, b) in self.factors.items():
            module = name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        return tensors if self.head is None else tensors | {_HEAD: self.head}

    def write(self, folder: Path, arch: Family, base: str, revision: str | None) -> None:
        tensors = {_PREFIX + layout.to_peft(name, arch): tensor.clone() for name, tensor in self.tensors().items()}
        write_tensors(folder / WEIGHTS, tensors)
        alpha = float(f"{self.scale * self.rank:.12g}")
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if self.head is None else "SEQ_CLS",
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": arch.transposed,
            "target_modules": sorted({name.split(".")[-2] for name in self.factors}),
            "modules_to_save": None if self.head is None else ["score"],
            "inference_mode": True,
        }
        write_json(folder / CONFIG, config)


def read_notes(folder: Path) -> dict[str, Any]:
    return read_json(folder / NOTES) if (folder / NOTES).is_file() else {}


def read_config(folder: Path) -> dict[str, Any]:
    """Whatever lora.py would compute differently is refused by name."""
    config = read_json(folder / CONFIG)
    unknown = [f"{name} = {brief(value)}" for name, value in config.items() if not _is_supported(name, value)]
    if unknown:
        raise UserError(
            f"the adapter in {folder} has {', '.join(unknown)}, which nanorl does not support. "
            "Merge it with PEFT's merge_and_unload(), save that model, and give --model its folder."
        )
    kinds: dict[str, Any] = {"r": int, "lora_alpha": int | float}
    if folder.name != BESIDE_ITS_BASE:
        kinds["base_model_name_or_path"] = str
    for name, kind in kinds.items():
        if not (isinstance(config.get(name), kind) and config[name]):
            raise UserError(f"{folder / CONFIG} needs a proper {name}, and has {brief(config.get(name))}.")
    return config


def _is_supported(name: str, value: Any) -> bool:
    if not value or name in _KNOWN_OPTIONS:
        return True
    if name == "modules_to_save":
        return isinstance(value, list) and all(module in _NAMES_OF_HEADS for module in value)
    return value in _KNOWN_VALUES.get(name, [])


def read(folder: Path, config: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> Adapter:
    """`shapes` has the matrices of the base model's blocks, by their names. Every stored tensor must find its place."""
    tensors = {name.removeprefix(_PREFIX): tensor.float() for name, tensor in _read_tensors(folder).items()}
    for name, tensor in tensors.items():
        check_finite(tensor, name, folder)
    tensors = layout.from_peft(tensors)
    rank, head, factors = config["r"], tensors.pop(_HEAD, None), {}
    for name, (outputs, inputs) in shapes.items():
        module = name.removesuffix(".weight")
        a, b = tensors.pop(f"{module}.lora_A.weight", None), tensors.pop(f"{module}.lora_B.weight", None)
        if a is None and b is None:
            continue
        if a is None or b is None or (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
            raise UserError(
                f"the adapter in {folder} does not fit its base model: {module} needs an A of shape {[rank, inputs]} "
                f"and a B of shape {[outputs, rank]}. Check base_model_name_or_path and r in its {CONFIG}."
            )
        factors[name] = a, b
    if tensors or not factors:
        raise UserError(
            f"the adapter in {folder} holds {min(tensors, default='no matrices')}, and nanorl only adapts the linear "
            "layers of its base model's blocks. Merge it with PEFT's merge_and_unload(), and give --model the result."
        )
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Adapter(rank, scale, factors, head)


def check_finite(weight: Tensor, name: str, folder: Path) -> None:
    if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():  # faster than testing each number
        raise UserError(
            f"{name} in {folder} holds a number that is not finite (NaN or infinity). The file is damaged, or its "
            "training diverged. Copy it again, or use an earlier checkpoint."
        )


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read {folder / WEIGHTS} ({error}). Copy it again. Pickled weights (.bin) are not read: "
            "load the adapter in PEFT, and save it again with save_pretrained."
        ) from None
