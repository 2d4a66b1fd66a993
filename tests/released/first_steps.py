"""The short runs whose metrics fixtures/release-1.json holds. They were recorded with release 0.1.0's code."""

from tests.support import FIRST_RL_ALGORITHMS, QUICK, REWARDS, ROOT, fitting

START = ROOT / "tests" / "fixtures" / "format-1" / "start"
COMMON = QUICK | {"model": START, "prompts_per_step": 5, "max_new_tokens": 6, "micro_batch_tokens": 45}
COMMON |= {"adam_eps": 1e-5}  # with 1e-8, Adam turns the rounding of a 0 into a whole step
TERMS = {"kl_coef": 0.1, "entropy_coef": 0.01}
CASES = {name: {"algo": name} | TERMS for name in (*FIRST_RL_ALGORITHMS, "rejection", "sft")}
# This model seldom stops by itself, and DAPO would mask every row.
CASES["dapo"] |= {"reward": f"{REWARDS}:starts_odd", "overlong_mask": False}
CASES["ppo"] |= {"kl_target": 0.1, "kl_horizon": 20}
CASES["one update"] = {"algo": "grpo", "reward": f"{REWARDS}:starts_odd", "mini_batches": 1, "temperature": 0.7}
CASES["gspo"] = {"algo": ROOT / "examples" / "gspo.py"}
CASES["reward"] = {"algo": "reward", "reward": (), "data": ROOT / "data" / "preferences.jsonl", "max_new_tokens": 60}


def jobs(folder):
    return [fitting(COMMON, case | {"out": folder / name}) for name, case in CASES.items()]
