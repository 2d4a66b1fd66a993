"""What an earlier release saved, in today's form. No other file knows of earlier releases.

Nothing is rewritten on disk: these functions are applied as the files are read.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

# Each setting that a release lacked, with the value under which its runs go on as they began. That is not always
# today's default. A setting that is removed or renamed must be dropped or renamed here too.
_ADDED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["prompt_column", "answer_column", "completion_column", "label_column", "prompt_template"]),
    **dict.fromkeys(["system_prompt", "env", "max_turns", "teacher", "start_steps"]),
    **dict.fromkeys(["chat_arg", "reward_arg", "tools", "logger"], []),
    **dict.fromkeys(["all_turns", "unsandboxed_python", "keep_best", "save_all_rollouts"], False),
    **dict.fromkeys(["system_column", "tools_column", "history_column"], "none"),
    "trust_template": True,
    "importance_level": "token",
    "importance_mode": "truncate",
    "dpo_beta": 0.1,
    "set": {},
    "reward_input": "auto",
    "env_seconds": 300.0,
    "env_workers": 256,
    "tool_format": "auto",
    "tool_seconds": 10.0,
    "tool_tokens": 256,
    "tool_workers": 8,
    "lora_rank": 0,
    "lora_alpha": 32.0,
    "export_dtype": "float32",
}


def config(saved: dict[str, Any], logged_steps: Iterable[int] | None = None) -> dict[str, Any]:
    """config.json. `logged_steps` are those of metrics.jsonl, if the run has a model/."""
    settings = saved["settings"]
    added: dict[str, Any] = {"checksums": {}, "given": None, "python_objects": [], "raw_text": None}
    added["sft_tokens"] = False
    if logged_steps is not None and "model_step" not in saved:
        added["model_step"] = max(logged_steps, default=settings["steps"])
    missing = {name: value for name, value in _ADDED_SETTINGS.items() if name not in settings}
    if "max_answer_tokens" not in settings:  # one limit served for sampled answers and for given ones
        missing["max_answer_tokens"] = settings["max_new_tokens"]
    return added | saved | {"settings": settings | missing}


def state(saved: dict[str, Any]) -> dict[str, Any]:
    """The state in a checkpoint's manifest.json."""
    return {"loss_scales": {}, "source_steps": saved["step"], "trainer_steps": saved["step"]} | saved


def looks_sound(path: Path) -> bool:
    """The best that we can do for a checkpoint that has no checksums."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return all(file.get_tensor(name).isfinite().all() for name in names)
    except SafetensorError:
        return False
