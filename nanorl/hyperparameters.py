"""The settings that the losses and the loop read. Each is also a flag: `kl_coef` is `--kl-coef`."""

from dataclasses import dataclass
from typing import Any, Literal

from nanorl.support.given import RemembersGiven
from nanorl.support.settings import setting


@dataclass(frozen=True, kw_only=True)
class Hyperparameters(RemembersGiven):
    """An algorithm has its own defaults for some of these. They apply to every setting that you do not give."""

    # Sampling
    prompts_per_step: int = setting(8, "prompts in each step's batch, over all ranks", least=1)
    group_size: int = setting(8, "completions sampled for each prompt", least=1)
    max_new_tokens: int = setting(256, "the most tokens in a completion", least=1)
    temperature: float = setting(1.0, "divides the logits of sampler, trainer and reference alike", above=0)

    # Updating
    epochs: int = setting(1, "passes over each batch", least=1)
    mini_batches: int = setting(1, "optimizer steps in each pass", least=1)
    micro_batch_tokens: int = setting(2048, "the most tokens in one forward and backward pass", least=1)

    # Terms that any algorithm may add
    kl_coef: float = setting(0.0, "weight of the KL divergence from the starting model; 0 is off", least=0)
    kl_in: Literal["reward", "loss"] = setting("reward", "where the KL term goes")
    kl_estimator: Literal["k1", "k2", "k3"] = setting("k1", "how the KL is estimated from sampled tokens")
    kl_target: float = setting(0.0, "adjust --kl-coef until the KL per completion is this; 0 is off", least=0)
    kl_horizon: int = setting(10_000, "completions over which --kl-target steers", least=1)
    entropy_coef: float = setting(0.0, "weight of the entropy bonus")
    importance_cap: float = setting(2.0, "cap on the sampler/trainer importance weight; 0 is off", least=0)
    importance_level: Literal["token", "sequence"] = setting("token", "a weight for each token, or each completion")
    importance_mode: Literal["truncate", "mask"] = setting("truncate", "a weight over the cap becomes the cap, or 0")

    # REINFORCE
    baseline: Literal["none", "batch-mean"] = setting("none", "what REINFORCE subtracts from the return")
    gamma: float = setting(1.0, "discount per token", least=0, most=1)

    # PPO
    clip_low: float = setting(0.2, "the ratio is clipped at 1 minus this", least=0, most=1)
    clip_high: float = setting(0.2, "the ratio is clipped at 1 plus this", least=0)
    dual_clip: float = setting(0.0, "cap on the ratio where the advantage is negative; 0 is off", least=0)
    gae_lambda: float = setting(0.95, "0 trusts the critic, 1 trusts the sampled rewards", least=0, most=1)
    value_clip: float = setting(0.2, "how far a value may move within one batch", above=0)
    value_coef: float = setting(1.0, "weight of the value loss", above=0)
    whiten_advantages: bool = setting(False, "give the batch's advantages mean 0 and variance 1")
    whiten_rewards: bool = setting(False, "give the batch's token rewards variance 1")

    # Rejection sampling
    best_k: int = setting(1, "the most completions of a group that rejection sampling keeps", least=1)

    # DAPO
    dynamic_sampling: bool = setting(False, "replace the groups whose scores are all equal")
    max_refills: int = setting(9, "extra rounds that dynamic sampling may take in a step", least=0)
    overlong_mask: bool = setting(False, "leave truncated completions out of the loss")
    overlong_buffer: float = setting(
        0.0, "the last fraction of --max-new-tokens, in which length is penalised; 0 is off", least=0, most=1
    )
    overlong_penalty: float = setting(1.0, "the size of the length penalty at --max-new-tokens", least=0)

    # DPO
    dpo_beta: float = setting(0.1, "DPO's KL coefficient: higher stays closer to the starting model", above=0)

    # A user's algorithm
    set: dict[str, Any] = setting({}, "NAME=VALUE for a setting that your own algorithm declares; repeatable")
