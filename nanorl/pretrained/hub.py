"""From a model's name to a folder on this machine."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanorl.pretrained import adapter
from nanorl.pretrained.layout import architecture
from nanorl.storage.run_folder import is_run
from nanorl.support.console import UserError
from nanorl.support.files import read_json, surviving

_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
# nanorl reads only tokenizer.json. Other programs, such as llama.cpp, read the vocabulary from these.
VOCABULARIES = (
    "tokenizer.model*",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.tiktoken",
)
_CONFIGS = ("config.json", adapter.CONFIG)  # a model's, or an adapter's
_WEIGHTS = [
    "model*.safetensors*",
    adapter.WEIGHTS,
    *(f"{adapter.BESIDE_ITS_BASE}/{file}" for file in (adapter.CONFIG, adapter.WEIGHTS)),
    *VOCABULARIES,
]
_SMALL_FILES = [*_CONFIGS, adapter.NOTES, "generation_config.json", *TOKENIZER_FILES]


def locate(name: str) -> Path:
    """`name` is a folder, a run folder, or a repository on the Hugging Face hub, with an optional @revision."""
    path = surviving(Path(name).expanduser())
    if path.is_file():
        raise UserError(f"{name} is a file. Give --model the folder that holds config.json and the weights.")
    if not path.is_dir():
        if not re.fullmatch(_HUB_NAME, name):
            raise UserError(f"there is no model folder {name}. Check the path, or give a hub name like owner/model.")
        path = _download(name, _SMALL_FILES + _WEIGHTS)
    if not any((path / file).is_file() for file in _CONFIGS):
        raise UserError(f"{name} holds no config.json, so it is neither a model folder nor a run folder.")
    if not is_run(path):
        return path
    if not surviving(path / "model").is_dir():
        raise UserError(
            f"the run in {name} has no model yet. Give --model one of its checkpoints, "
            f"or finish it: train.py --out {name} --resume"
        )
    return surviving(path / "model")


def tokenizer_ahead(name: str) -> Path | None:
    """The folder of a hub model's tokenizer, for a check that should come before its weights are fetched."""
    if Path(name).exists() or not re.fullmatch(_HUB_NAME, name):
        return None
    folder = _download(name, _SMALL_FILES)
    return folder if all((folder / file).is_file() for file in ("config.json", "tokenizer.json")) else None


def notes_ahead(name: str) -> dict[str, Any]:
    """The nanorl.json of a model or an adapter, without fetching any weights. Opening it reports any failure."""
    folder = surviving(Path(name).expanduser())
    if is_run(folder):
        folder = surviving(folder / "model")
    elif not folder.exists() and re.fullmatch(_HUB_NAME, name):
        with suppress(UserError):
            folder = _download(name, _SMALL_FILES)
    return adapter.read_notes(folder)


def origin(folder: Path) -> tuple[str, str | None]:
    """How another machine can find this model: its hub name and commit. A folder of the user's has only its path."""
    cached = re.search(r"/models--([^/]+)/snapshots/(\w+)$", folder.absolute().as_posix())
    return (cached[1].replace("--", "/"), cached[2]) if cached else (str(folder.resolve()), None)


def _download(name: str, files: list[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    which: dict[str, Any] = {"repo_id": repository, "revision": revision or None}
    try:
        with suppress(errors.EntryNotFoundError):  # an adapter has no config.json
            if not any(hub.try_to_load_from_cache(filename=file, **which) for file in _CONFIGS):
                # Ask once: a download would retry for half a minute.
                hub.get_hf_file_metadata(hub.hf_hub_url(filename="config.json", **which))
            # The config comes first, so that an unsupported model is refused before its weights are fetched.
            config = Path(hub.hf_hub_download(filename="config.json", **which))
            architecture(read_json(config))
            which["revision"] = config.parent.name  # its commit, so that the weights belong to this config
        return Path(hub.snapshot_download(allow_patterns=files, ignore_patterns=["model*/*"], **which))
    except UserError:
        raise
    except errors.GatedRepoError:
        problem = f"it is gated. Accept its licence at https://huggingface.co/{repository}, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        problem = f"{repository} has no branch, tag or commit called {revision}."
    except errors.RepositoryNotFoundError:
        problem = "there is no such folder, and no such model on the hub. If it is private, run `hf auth login`."
    except Exception as error:  # each release of the hub's client has its own family of network errors
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"it is no folder, and the hub could not be reached or would not serve it ({reason}). "
            "Check the name and the network, or give --model a folder that holds it."
        )
    raise UserError(f"cannot load the model {name}: {problem}")
