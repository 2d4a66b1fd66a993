"""The algorithms that --algo knows by name."""

from nanorl.losses import bradley_terry, cispo, dapo, distill, dpo, grpo, gspo, ppo, reinforce, rejection, sft

BUILT_IN = {
    "sft": sft.SFT,
    "reinforce": reinforce.REINFORCE,
    "rloo": reinforce.RLOO,
    "remax": reinforce.REMAX,
    "ppo": ppo.PPO,
    "grpo": grpo.GRPO,
    "dr-grpo": grpo.DR_GRPO,
    "dapo": dapo.DAPO,
    "gspo": gspo.GSPO,
    "cispo": cispo.CISPO,
    "distill": distill.DISTILL,
    "rejection": rejection.REJECTION,
    "reward": bradley_terry.REWARD_MODEL,
    "dpo": dpo.DPO,
}
