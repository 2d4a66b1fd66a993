"""A folder of weights, read and written one tensor at a time."""

import copy
import functools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanorl.engine.placement import Weights, build
from nanorl.families.family import skeleton
from nanorl.model import Transformer
from nanorl.pretrained import hub, layout
from nanorl.pretrained.adapter import NOTES, Adapter, check_finite
from nanorl.pretrained.chat import Chat
from nanorl.support.console import UserError
from nanorl.support.files import digest, link, read_json, replacing, tensor_checksum, write_json, write_tensors

SHARD_BYTES = 2 * 10**9
_WEIGHT_FILES = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"


class Pretrained:
    def __init__(self, name: str | Path) -> None:
        """The whole model in a folder, a run folder or on the hub. `open_model` takes all that --model does."""
        self.folder = hub.locate(str(name))
        self.adapter: Adapter | None = None  # it is merged into the folder's weights as they are read
        self.other_weights: Weights | None = None  # they take the place of the folder's
        self.tokenizer_folder = self.folder
        self.settings: dict[str, Any] = {}  # how it is prompted and evaluated, which `save` writes to nanorl.json
        self._configure(read_json(self.folder / "config.json"))
        if self.arch.tied and self._has_own_head():  # as in transformers, the weights win over the config
            self._configure(self._config | {"tie_word_embeddings": False})

    def _configure(self, config: dict[str, Any]) -> None:
        self._config = config
        self.raw = bool(config.get("raw_text"))  # a reward model that learned from text without the chat template
        # Whether a reward model learned from the tokens that SFT gives. None for one that nanorl has not trained.
        self.sft_tokens: bool | None = config.get("sft_tokens", False if "raw_text" in config else None)
        try:
            self.arch = layout.architecture(self._config)
            self.shapes = {name: p.shape for name, p in skeleton(self.arch).named_parameters()}
        except KeyError as missing:
            raise UserError(f"{self.folder / 'config.json'} lacks the setting {missing}.") from None
        except (TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as error:
            raise UserError(f"{self.folder / 'config.json'} has a setting that makes no model: {error}") from None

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

    def with_weights(self, weights: Weights) -> "Pretrained":
        twin = copy.copy(self)
        twin.other_weights, twin.adapter = weights, None
        return twin

    def with_adapter(self, adapter: Adapter, tokenizer_folder: Path | None = None) -> "Pretrained":
        """An adapter may bring its own tokenizer, such as one with another chat template."""
        assert not self.other_weights, "an adapter's base model must be a folder"
        twin = copy.copy(self)
        twin.adapter = adapter.after(self.adapter) if self.adapter else adapter
        twin.tokenizer_folder = tokenizer_folder or self.tokenizer_folder
        return twin

    def with_settings(self, settings: dict[str, Any]) -> "Pretrained":
        twin = copy.copy(self)
        twin.settings = settings
        return twin

    def block_matrices(self) -> dict[str, torch.Size]:
        """The shapes of the weights that can have an adapter, by their names."""
        shapes: dict[str, torch.Size] = {}
        for name, shape in self.shapes.items():
            if name.startswith("blocks.") and len(shape) == 2:
                parts = layout.parts(name, torch.empty(shape, device="meta"), self.arch)
                shapes |= {theirs: part.shape for theirs, part in parts.items()}
        return shapes

    @functools.cached_property
    def tokenizer(self) -> Chat:
        return Chat.read(self.tokenizer_folder, model_folder=self.folder)

    def load(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Transformer:
        return build(self.arch, self.weight, torch.device(device), dtype)

    @functools.cached_property
    def _files(self) -> dict[str, tuple[Path, str, Any]]:
        """Their name of each tensor -> the file that holds it, its name in there, and the index of its part."""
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
        files: dict[str, tuple[Path, str, Any]] = {}
        for path in sorted(paths):
            try:
                with safe_open(path, "pt") as file:
                    files |= {name: (path, name, ...) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is missing or cut off ({error}). Download or copy it again.") from None
        for name, stand_in in layout.stand_ins(self.arch):
            if stand_in in files:
                files.setdefault(name, files[stand_in])
        for name, whole, part in self.arch.parts_of_stacks():
            if whole in files:
                files.setdefault(name, (*files[whole][:2], part))
        return files

    def _read(self, theirs: str) -> Tensor:
        if theirs not in self._files:
            raise UserError(f"the weights in {self.folder} lack {theirs}. Is it a causal language model?")
        path, name, part = self._files[theirs]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)[part]

    def weight(self, name: str) -> Tensor:
        """The value of one of model.py's parameters."""
        if self.other_weights:
            weight = self.other_weights(name)
        elif self.adapter and self.adapter.head is not None and name == "head.weight":
            weight = self.adapter.head
        else:
            parts = {theirs: self._read(theirs) for theirs in layout.their_names(name, self.arch)}
            if self.adapter:
                parts = {theirs: self.adapter.merged(theirs, part, self.arch) for theirs, part in parts.items()}
            weight = layout.to_ours(name, list(parts.values()), self.arch)
        if weight.shape != self.shapes[name]:
            raise UserError(
                f"the weights in {self.folder} do not fit its config.json: {name} has the shape "
                f"{list(weight.shape)}, and should have {list(self.shapes[name])}."
            )
        check_finite(weight, name, self.folder)
        return weight

    def fingerprint(self) -> str:
        """A checksum of every tensor. It does not depend on where they lie, or on how they are split into files.

        An adapter counts beside its base model: merging it in would round differently on another machine.
        """
        with ThreadPoolExecutor(4) as threads:
            checksums: list[Any] = list(threads.map(self._checksums_of, self.shapes))
        if self.adapter:
            tensors = sorted(self.adapter.tensors().items())
            checksums += [f"{self.adapter.scale:.9g}", *((name, tensor_checksum(tensor)) for name, tensor in tensors)]
        return digest(checksums)

    def _checksums_of(self, name: str) -> list[int]:
        if self.other_weights:  # as `save` would store them
            parts = layout.to_theirs(name, self.weight(name), self.arch)
            return [tensor_checksum(part.float()) for part in parts.values()]
        if self.adapter and self.adapter.head is not None and name == "head.weight":
            return []
        return [tensor_checksum(self._read(theirs)) for theirs in layout.their_names(name, self.arch)]

    def save(self, folder: Path, weights: Weights, dtype: torch.dtype = torch.float32) -> None:
        """Write this model with other weights. The default is float32, because bf16 rounds small updates away."""
        shards: list[list[str]] = [[]]
        for name in self.shapes:
            if dtype.itemsize * sum(self.shapes[n].numel() for n in shards[-1]) > SHARD_BYTES:
                shards.append([])
            shards[-1].append(name)
        with replacing(folder, outdated=_WEIGHT_FILES) as draft:
            draft.mkdir(parents=True)
            weight_map: dict[str, str] = {}
            for number, names in enumerate(shards, 1):
                file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
                tensors = {
                    theirs: part.to("cpu", dtype, copy=True)
                    for name in names
                    for theirs, part in layout.to_theirs(name, weights(name).detach(), self.arch).items()
                }
                write_tensors(draft / file, tensors)
                weight_map |= dict.fromkeys(tensors, file)
            if len(shards) > 1:
                size = dtype.itemsize * sum(shape.numel() for shape in self.shapes.values())
                index = {"metadata": {"total_size": size}, "weight_map": weight_map}
                write_json(draft / "model.safetensors.index.json", index)
            # Unless the config names their dtype, transformers rounds float32 weights as it loads them.
            dtype_name = str(dtype).removeprefix("torch.")
            config = layout.text_config(self._config)
            write_json(draft / "config.json", config | {"dtype": dtype_name, "torch_dtype": dtype_name})
            self._write_companions(draft, {})

    def save_adapter(self, folder: Path) -> None:
        assert self.adapter
        notes: dict[str, Any] = {"base_fingerprint": Pretrained(self.folder).fingerprint()}
        if self.arch.scalar_head:
            notes["config"] = {"score_shift": self.arch.score_shift, "raw_text": self.raw}
            notes["config"]["sft_tokens"] = self.sft_tokens
        with replacing(folder) as draft:
            draft.mkdir(parents=True)
            self.adapter.write(draft, self.arch, *hub.origin(self.folder))
            self._write_companions(draft, notes)

    def keep(self, folder: Path) -> None:
        """A copy that outlives the original. A whole model's weights are hard links, which take no space."""
        if self.adapter:
            self.save_adapter(folder)
        elif self.other_weights:
            self.save(folder, self.weight)
        else:
            with replacing(folder, outdated=_WEIGHT_FILES) as draft:
                draft.mkdir(parents=True)
                for path in self.folder.iterdir():
                    if re.fullmatch(_WEIGHT_FILES, path.name):
                        link(path, draft / path.name)
                shutil.copyfile(self.folder / "config.json", draft / "config.json")
                self._write_companions(draft, {})

    def _write_companions(self, draft: Path, notes: dict[str, Any]) -> None:
        sources = [(self.folder, pattern) for pattern in ("generation_config.json", *hub.VOCABULARIES)]
        sources += [(self.tokenizer_folder, pattern) for pattern in (*hub.TOKENIZER_FILES, *hub.VOCABULARIES)]
        for origin, pattern in sources:
            for source in origin.glob(pattern):
                target = draft / source.relative_to(origin)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(source, target)
        write_json(draft / NOTES, notes | {"settings": self.settings})
