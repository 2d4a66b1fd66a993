"""From --algo and --loss-mean to an Algorithm."""

from dataclasses import replace
from pathlib import Path

from nanorl.console import UserError
from nanorl.losses import Algorithm, dapo, grpo, ppo, reinforce, rejection, sft
from nanorl.user_code import import_file

BUILT_IN = {
    "sft": sft.SFT,
    "reinforce": reinforce.REINFORCE,
    "rloo": reinforce.RLOO,
    "remax": reinforce.REMAX,
    "ppo": ppo.PPO,
    "grpo": grpo.GRPO,
    "dr-grpo": grpo.DR_GRPO,
    "dapo": dapo.DAPO,
    "rejection": rejection.REJECTION,
    # No policy is trained, so only these defaults are used. Its step is loop.fit_pairs.
    "reward": replace(sft.SFT, defaults={"lr": 5e-5, "prompts_per_step": 16, "lr_decay": "linear", "warmup_steps": 5}),
}
_LOSS_MEANS = {
    "sum": reinforce.sequence_sum,
    "token": ppo.token_mean,
    "sequence": grpo.sequence_mean,
    "constant": grpo.constant_mean,
}


def load_algorithm(name: str, loss_mean: str | None = None) -> Algorithm:
    if name in BUILT_IN:
        algorithm = BUILT_IN[name]
    elif name.endswith(".py"):
        found = getattr(import_file(Path(name)), "ALGORITHM", None)
        if not isinstance(found, Algorithm):
            raise UserError(
                f"--algo {name}: the file must set ALGORITHM to a nanorl.Algorithm, as examples/gspo.py does."
            )
        algorithm = found
    else:
        raise UserError(f"--algo {name} is unknown. Choose {', '.join(BUILT_IN)}, or give your own .py file.")
    return replace(algorithm, weights=_LOSS_MEANS[loss_mean]) if loss_mean else algorithm
