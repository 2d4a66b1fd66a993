"""Whatever --model names: a whole model, an adapter on its base model, or a checkpoint of a run."""

import functools
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from nanorl.lora import LoRA
from nanorl.pretrained import adapter, hub
from nanorl.pretrained.adapter import Adapter
from nanorl.pretrained.folder import Pretrained
from nanorl.storage import checkpoints, run_folder, upgrade
from nanorl.support.console import UserError
from nanorl.support.files import surviving


def open_model(name: str, may_score: bool = False) -> Pretrained:
    """With `may_score`, a reward model is accepted."""
    path = surviving(Path(name).expanduser())
    model = _open_checkpoint(path.resolve()) if checkpoints.is_checkpoint(path) else _open_folder(hub.locate(name))
    if model.arch.scalar_head and not may_score:
        raise UserError(f"{name} is a reward model, which cannot write text. Give it to --reward.")
    return model


def _open_folder(folder: Path) -> Pretrained:
    if (folder / adapter.BESIDE_ITS_BASE / adapter.CONFIG).is_file():
        return _open_adapter(folder.resolve() / adapter.BESIDE_ITS_BASE)
    if not (folder / adapter.CONFIG).is_file():
        return Pretrained(folder)
    if any(folder.glob("model*.safetensors")):
        raise UserError(
            f"{folder} holds both a whole model and an adapter, and does not say whether the adapter is merged in. "
            f"If it is, remove {adapter.CONFIG}. If not, move that file and {adapter.WEIGHTS} into a new folder "
            f"{adapter.BESIDE_ITS_BASE}/ in there."
        )
    return _open_adapter(folder.resolve())


def _open_adapter(folder: Path) -> Pretrained:
    config, notes = adapter.read_config(folder), adapter.read_notes(folder)
    name = config.get("base_model_name_or_path") or str(folder.parent)
    if folder.name == adapter.BESIDE_ITS_BASE and any(folder.parent.glob("model*.safetensors")):
        name = str(folder.parent)
    elif notes and (folder.parent / "start").is_dir():  # a run's own copy, which has moved along with it
        name = str(folder.parent / "start")
    elif config.get("revision") and not Path(name).is_dir():
        name += f"@{config['revision']}"
    try:
        base = Pretrained(name)
    except UserError as error:
        raise UserError(
            f"{error}\nThat is the base model that {folder / adapter.CONFIG} names. To use another, set "
            "base_model_name_or_path in that file. For a 4-bit or 8-bit base (QLoRA), name its 16-bit original."
        ) from None
    if "base_fingerprint" in notes:
        _check_same_base(base, notes["base_fingerprint"], name, folder)

    adapted = adapter.read(folder, config, base.block_matrices())
    if adapted.head is not None:
        base = base.as_classifier(**notes.get("config", {}))
    return base.with_adapter(adapted, tokenizer_folder=folder if (folder / "tokenizer.json").is_file() else None)


def _open_checkpoint(folder: Path) -> Pretrained:
    """A checkpoint holds only what trains. The rest, such as the tokenizer, comes from the run that it belongs to."""
    run = folder.parent.parent
    if not run_folder.is_run(run):
        raise UserError(f"{folder} is a checkpoint, and needs the run folder that it was saved in. Put it back there.")
    damage = checkpoints.damage(folder)
    if damage:
        raise UserError(f"the checkpoint {folder} is damaged: {damage}. Use another, or restore it from a copy.")
    record = run_folder.saved_config(run)
    settings = record["settings"]
    names = [name.removeprefix("policy/") for name in checkpoints.names(folder) if re.fullmatch("policy/[^/]+", name)]
    weight = functools.partial(_policy_weight, folder, checkpoints.read_state(folder))

    base = _base_of(run, record)
    if "head.weight" in names and len(weight("head.weight")) == 1:  # a reward model
        if record["raw_text"] is None and not base.arch.scalar_head:  # only reading the data again can tell
            raise UserError(f"an older nanorl began {run}. Finish it with --resume, and then its checkpoints open.")
        # The mean score is only measured at the end of a run, so a checkpoint's scores are not shifted.
        raw = base.raw if record["raw_text"] is None else record["raw_text"]
        base = base.as_classifier(score_shift=0.0, raw_text=raw, sft_tokens=record["sft_tokens"])
    if not settings["lora_rank"]:
        return base.with_weights(weight)
    lora = LoRA(settings["lora_rank"], settings["lora_alpha"])
    return base.with_adapter(Adapter.of(base.arch, lora, {name: weight(name) for name in names}))


def _policy_weight(checkpoint: Path, state: dict[str, Any], name: str) -> Tensor:
    """A run that is still going may replace checkpoints/best between two of our reads."""
    weight = checkpoints.whole(checkpoint, f"policy/{name}")
    if checkpoints.read_state(checkpoint)["step"] != state["step"]:
        raise UserError(f"{checkpoint} was replaced while it was being read. Try again.")
    return weight


def _base_of(run: Path, record: dict[str, Any]) -> Pretrained:
    """Adapters need the very model that the run began with. Whole weights only need its config and its tokenizer."""
    has_adapters, kept = record["settings"]["lora_rank"], run_folder.kept_copy(run, "model")
    if not has_adapters and (run / "model").is_dir():
        return Pretrained(run / "model")
    name = str(kept) if kept.is_dir() else record["settings"]["model"] or str(kept)
    try:
        base = open_model(name, may_score=True)
    except UserError as error:
        raise UserError(f"{error}\nThe run in {run} began with that model, and its checkpoints need it.") from None
    if has_adapters and record["fingerprints"]["model"]:  # the tiny model has none
        _check_same_base(base, record["fingerprints"]["model"], name, run)
    return base


def _check_same_base(base: Pretrained, saved: str | int, name: str, trained: Path) -> None:
    if not upgrade.has_old_fingerprint([base], saved) and base.fingerprint() != saved:
        raise UserError(
            f"{name} has changed since the adapters in {trained} were trained on it, so they no longer fit. "
            "Put it back, or use the run's merged model/."
        )
