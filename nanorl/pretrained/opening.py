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
from nanorl.storage import checkpoints, run_folder
from nanorl.support.console import UserError, warn
from nanorl.support.files import read_json


def open_model(name: str, may_score: bool = False) -> Pretrained:
    """With `may_score`, a reward model is accepted."""
    path = Path(name).expanduser()
    if checkpoints.is_checkpoint(path):
        model = _open_checkpoint(path.resolve())
    else:
        folder = hub.locate(name)
        model = _open_adapter(folder.resolve()) if _is_adapter(folder) else Pretrained(folder, may_score=True)
    if not may_score:
        model.must_write_text(name)
    return model


def _is_adapter(folder: Path) -> bool:
    if not (folder / adapter.CONFIG).is_file():
        return False
    if any(folder.glob("model*.safetensors")):  # these often have the adapter merged in already
        warn(f"{folder} holds both a whole model and an adapter. Only the model is used.")
        return False
    return True


def _open_adapter(folder: Path) -> Pretrained:
    config = adapter.read_config(folder)
    notes = read_json(folder / adapter.NOTES) if (folder / adapter.NOTES).is_file() else {}
    name = config["base_model_name_or_path"]
    if notes and (folder.parent / "start").is_dir():  # a run's own copy, which has moved along with it
        name = str(folder.parent / "start")
    elif config.get("revision") and not Path(name).is_dir():
        name += f"@{config['revision']}"
    try:
        base = Pretrained(name, may_score=True)
    except UserError as error:
        raise UserError(f"{error}\nThat is the base model that {folder / adapter.CONFIG} names.") from None
    if notes:
        _check_same_base(base, notes.get("base_fingerprint"), name, folder)

    adapted = adapter.read(folder, config, base.block_matrices())
    if adapted.head is not None:
        base = base.as_classifier(**notes.get("config", {}))
    return base.with_adapter(adapted, tokenizer_folder=folder if (folder / "tokenizer.json").is_file() else None)


def _open_checkpoint(folder: Path) -> Pretrained:
    """A checkpoint holds only what trains. The rest, such as the tokenizer, comes from the run that it belongs to."""
    run = folder.parent.parent
    if not (run / "config.json").is_file() or "settings" not in read_json(run / "config.json"):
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
    has_adapters = record["settings"]["lora_rank"]
    for copy in ["start"] if has_adapters else ["model", "start"]:
        if (run / copy).is_dir():
            return Pretrained(run / copy, may_score=True)
    name = record["settings"]["model"] or str(run / "start")
    try:
        base = open_model(name, may_score=True)
    except UserError as error:
        raise UserError(f"{error}\nThe run in {run} began with that model, and its checkpoints need it.") from None
    if has_adapters:
        _check_same_base(base, record["fingerprints"]["model"], name, run)
    return base


def _check_same_base(base: Pretrained, fingerprint: int | None, name: str, trained: Path) -> None:
    if base.fingerprint() != fingerprint:
        raise UserError(
            f"{name} has changed since the adapters in {trained} were trained on it, so they no longer fit. "
            "Put it back, or use the run's merged model/."
        )
