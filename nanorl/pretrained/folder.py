"""A folder of weights, read and written one tensor at a time."""

import copy
import functools
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanorl.engine.placement import Weights, build
from nanorl.model import Transformer
from nanorl.pretrained import hub, layout
from nanorl.pretrained.tokenizer import Tokenizer
from nanorl.support.console import UserError
from nanorl.support.files import read_json, replacing, write_json, write_tensors

_SHARD_BYTES = 2 * 10**9
_COMPANIONS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_WRITTEN = ("model.safetensors", "model-0")  # how the names of our files of weights begin


class Pretrained:
    def __init__(self, name: str | Path, may_score: bool = False) -> None:
        """`name` is a hub name, a model folder or a run folder. With `may_score`, a reward model is accepted."""
        self.folder = hub.locate(str(name))
        self._configure(read_json(self.folder / "config.json"))
        if self.arch.scalar_head and not may_score:
            raise UserError(f"{name} is a reward model, which cannot write text. Give it to --reward.")
        if self.arch.tied and self._has_own_head():  # as in transformers, the weights win over the config
            self._configure(self._config | {"tie_word_embeddings": False})

    def _configure(self, config: dict[str, Any]) -> None:
        self._config = config
        self.raw = bool(config.get("raw_text"))  # a reward model that learned from text without the chat template
        try:
            self.arch = layout.architecture(self._config)
        except KeyError as missing:
            raise UserError(f"{self.folder / 'config.json'} lacks the setting {missing}.") from None
        with torch.device("meta"):
            self.shapes = {name: p.shape for name, p in Transformer(self.arch).named_parameters()}

    def _has_own_head(self) -> bool:
        """Whether an output matrix is stored that differs from the embedding."""
        if not any(self.folder.glob("model.safetensors*")):  # a new model, which is only a config so far
            return False
        (embedding,) = layout.their_names("embedding.weight", self.arch)
        (head,) = layout.their_names("head.weight", self.arch)
        return head in self._files and not torch.equal(self._read(head), self._read(embedding))

    def as_classifier(self, **settings: Any) -> "Pretrained":
        """The same folder, seen with a scalar head, and with more keys in its config. For saving a reward model."""
        twin = copy.copy(self)
        twin._configure(layout.as_classifier(self._config) | settings)
        return twin

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def load(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Transformer:
        return build(self.arch, self.weight, torch.device(device), dtype)

    @functools.cached_property
    def _files(self) -> dict[str, tuple[Path, str]]:
        """Their name of each tensor -> the file that holds it, and its name in there."""
        index = self.folder / "model.safetensors.index.json"
        if (self.folder / "model.safetensors").is_file():
            paths = {self.folder / "model.safetensors"}
        elif index.is_file():
            paths = {self.folder / name for name in read_json(index).get("weight_map", {}).values()}
        else:
            raise UserError(
                f"{self.folder} holds no model.safetensors. Pickled weights (.bin) are not read: "
                "load the model in transformers, and save it again with save_pretrained."
            )
        files: dict[str, tuple[Path, str]] = {}
        for path in sorted(paths):
            try:
                with safe_open(path, "pt") as file:
                    files |= {name: (path, name) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is missing or cut off ({error}). Download or copy it again.") from None
        for name, stand_in in layout.stand_ins(self.arch):
            if stand_in in files:
                files.setdefault(name, files[stand_in])
        return files

    def _read(self, theirs: str) -> Tensor:
        if theirs not in self._files:
            raise UserError(f"the weights in {self.folder} lack {theirs}. Is it a causal language model?")
        path, name = self._files[theirs]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def weight(self, name: str) -> Tensor:
        """The value of one of model.py's parameters."""
        parts = [self._read(theirs) for theirs in layout.their_names(name, self.arch)]
        weight = layout.to_ours(name, parts, self.arch)
        if weight.shape != self.shapes[name]:
            raise UserError(
                f"the weights in {self.folder} do not fit its config.json: {name} has the shape "
                f"{list(weight.shape)}, and should have {list(self.shapes[name])}."
            )
        return weight

    def fingerprint(self) -> int:
        """Cheap to compute, and changed by any training: a checksum of the last block's last matrix."""
        weight = self.weight(f"blocks.{self.arch.layers - 1}.mlp.down.weight")
        return zlib.crc32(weight.float().numpy().tobytes())

    def save(self, folder: Path, weights: Weights) -> None:
        """Write this model with other weights. In float32, because bf16 would round small updates away."""
        shards: list[list[str]] = [[]]
        for name in self.shapes:
            if 4 * sum(self.shapes[n].numel() for n in shards[-1]) > _SHARD_BYTES:
                shards.append([])
            shards[-1].append(name)
        with replacing(folder) as draft:
            draft.mkdir(parents=True)
            weight_map: dict[str, str] = {}
            for number, names in enumerate(shards, 1):
                file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
                tensors = {
                    theirs: part.to("cpu", torch.float32, copy=True)
                    for name in names
                    for theirs, part in layout.to_theirs(name, weights(name).detach(), self.arch).items()
                }
                write_tensors(draft / file, tensors)
                weight_map |= dict.fromkeys(tensors, file)
            if len(shards) > 1:
                size = 4 * sum(shape.numel() for shape in self.shapes.values())
                index = {"metadata": {"total_size": size}, "weight_map": weight_map}
                write_json(draft / "model.safetensors.index.json", index)
            # Unless the config says float32, transformers rounds the weights as it loads them.
            write_json(draft / "config.json", self._config | {"dtype": "float32", "torch_dtype": "float32"})
            for pattern in _COMPANIONS:
                for source in self.folder.glob(pattern):
                    target = draft / source.relative_to(self.folder)
                    target.parent.mkdir(exist_ok=True)
                    shutil.copyfile(source, target)
            for added in folder.glob("*"):  # such as a README that the user has put beside an earlier export
                if not added.name.startswith(_WRITTEN) and not (draft / added.name).exists():
                    keep = shutil.copytree if added.is_dir() else shutil.copyfile
                    keep(added, draft / added.name)
