"""What `nanorl train --help` and `--help-all` show: groups of flags, their defaults, and examples."""

from nanorl.losses.built_in import BUILT_IN
from nanorl.run import tiny
from nanorl.run.algorithms import unused_settings
from nanorl.run.config import Config
from nanorl.support.flags import HelpPage
from nanorl.support.settings import defaults_of

_MAIN_FLAGS = (
    *("algo", "model", "task", "data", "eval_data", "reward", "recipe", "steps", "seed", "prompts_per_step"),
    *("group_size", "max_new_tokens", "lr", "kl_coef", "lora_rank", "env", "tools", "out", "resume", "dry_run"),
)
# Each name starts a stretch of Config's fields. The stretch ends where another starts.
_GROUPS = {
    "What to train": ("algo", "critic", "start_accuracy"),
    "The size of a run and of a step": ("steps", "prompts_per_step"),
    "Reading the data, and building the prompt": ("encoding", "max_prompt_tokens"),
    "The optimizer and the loss": ("lr", "loss_mean", "kl_coef"),
    "Settings of particular algorithms": ("baseline",),
    "Rewards, environments and tools": ("reward_arg",),
    "Memory and devices": ("lora_rank", "micro_batch_tokens", "dtype"),
    "Saving, evaluating and logging": ("out",),
}
_EXAMPLES = """Examples ("python train.py" is the same as "nanorl train"):
  nanorl train --out runs/add                       # the tiny model learns sums
  nanorl train --out runs/add --resume --steps 300  # continue that run
  nanorl train --model HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 8 \\
      --data questions.csv --reward my_rewards.py:exact --dry-run"""


def help_page(every_flag: bool) -> HelpPage:
    stretches: dict[str, list[str]] = {start: [] for starts in _GROUPS.values() for start in starts}
    stretch: list[str] = []
    for name in defaults_of(Config):
        stretch = stretches.get(name, stretch)
        if every_flag or name in _MAIN_FLAGS:
            stretch.append(name)
    groups = {title: [name for start in starts for name in stretches[start]] for title, starts in _GROUPS.items()}
    defaults = {name: _shown_default(name, value) for name, value in defaults_of(Config).items()}
    return HelpPage(groups, defaults | {"micro_batch_tokens": "what fits the memory"}, _EXAMPLES)


def _shown_default(name: str, general: object) -> object:
    """The default algorithm's value. If that algorithm does not read the setting, the value of the first that does."""
    algo = next(algo for algo in [str(Config.algo), *BUILT_IN] if name not in unused_settings(algo))
    value = BUILT_IN[algo].defaults.get(name, general)
    if algo != Config.algo and value is not None:
        return f"{value} with --algo {algo}"
    for_tiny_model = tiny.defaults(BUILT_IN[algo], None).get(name, value)
    return value if for_tiny_model == value else f"{value}; tiny model: {for_tiny_model}"
