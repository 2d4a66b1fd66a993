"""From a model's name to a folder on this machine."""

import re
from pathlib import Path

from nanorl.pretrained.layout import architecture
from nanorl.support.console import UserError
from nanorl.support.files import read_json

_NEEDED_FILES = [
    *("config.json", "generation_config.json", "model*.safetensors*"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
]


def locate(name: str) -> Path:
    """`name` is a model folder, a run folder, or a repository on the Hugging Face hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UserError(f"{name} holds no config.json, so it is neither a model folder nor a run folder.")
        if "format_version" not in read_json(path / "config.json"):
            return path
        if not (path / "model").is_dir():
            raise UserError(f"the run in {name} has no model yet. Finish it: train.py --out {name} --resume")
        return path / "model"
    if path.is_file():
        raise UserError(f"{name} is a file. Give --model the folder that holds config.json and the weights.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"there is no model folder {name}. Check the path, or give a hub name like owner/model.")
    return _download(name)


def _download(name: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        if not hub.try_to_load_from_cache(name, "config.json"):  # ask once: a download would retry for half a minute
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))
        # The config comes first, so that an unsupported model is refused before its weights are fetched.
        architecture(read_json(Path(hub.hf_hub_download(name, "config.json"))))
        return Path(hub.snapshot_download(name, allow_patterns=_NEEDED_FILES, ignore_patterns=["model*/*"]))
    except UserError:
        raise
    except errors.GatedRepoError:
        problem = f"it is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
    except errors.RepositoryNotFoundError:
        problem = "there is no such folder, and no such model on the hub. If it is private, run `hf auth login`."
    except Exception as error:  # each release of the hub's client has its own family of network errors
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"it is no folder, and the hub could not be reached or would not serve it ({reason}). "
            "Check the name and the network, or give --model a folder that holds it."
        )
    raise UserError(f"cannot load the model {name}: {problem}")
