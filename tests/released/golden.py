"""The short runs whose results fixtures/golden.json holds. They were recorded with the code of commit 61e64ae."""

import torch

from tests.support import QUICK, REWARDS, RL_ALGORITHMS, ROOT, fitting, metrics, samples, weights

FIXTURES = ROOT / "tests" / "fixtures"
STOPPED = FIXTURES / "format-1-lora"  # its base model adds small numbers, with the calculator about half of the time
GAMES = ROOT / "tests" / "games.py"
COMMON = QUICK | {"model": STOPPED / "base", "data": STOPPED / "sums.csv", "steps": 2, "max_new_tokens": 14}
COMMON |= {"adam_eps": 1e-5}  # with 1e-8, Adam turns the rounding of a 0 into a whole step
PAIRS = {"reward": (), "data": ROOT / "data" / "preferences.jsonl", "max_new_tokens": 60}
TINY = {"model": None, "data": None, "reward": (), "start_steps": 2, "max_new_tokens": 6}
EARNED = {"cut_off_reward": "earned"}  # that commit's only behaviour

CASES = {name: {"algo": name, "kl_coef": 0.1} for name in (*RL_ALGORITHMS, "rejection", "sft")} | {
    "reward": PAIRS | {"algo": "reward"},
    "dpo": PAIRS | {"algo": "dpo"},
    "distill": {"algo": "distill", "teacher": FIXTURES / "format-1" / "start", "reward": ()},
    "refills": {"algo": "dapo", "reward": "answer", "eval_samples": 4, "eval_greedy": True},
    "token budget": {"steps": 9, "token_budget": 150, "lr_decay": "cosine"},
    "lora": {"algo": "ppo", "lora_rank": 2, "kl_coef": 0.1},
    "calculator": {"tools": "calculator", "reward": ["answer", "length@0.5"]},
    "calculator, sft": {"algo": "sft", "tools": "calculator", "data": None, "task": "calculator", "max_new_tokens": 40},
    "tools with state": {"tools": f"{GAMES}:Tally", "tool_format": "inline"},
    "chats": {"algo": "sft", "data": ROOT / "data" / "conversations.jsonl", "all_turns": True, "max_new_tokens": 200},
    "game": {"algo": "reinforce", "env": f"{GAMES}:Parity", "data": None, "max_new_tokens": 40} | EARNED,
    "tiny": TINY | {"task": "sorting", "reward": f"{REWARDS}:odd_share"},
    "tiny, guess": TINY | {"env": "guess", "reward": f"{REWARDS}:odd_share"},
}


def jobs(folder):
    return [fitting(COMMON, case | {"out": folder / name}) for name, case in CASES.items()]


def results(out):
    """The texts, the figures, and each trained tensor as one number: its product with a fixed vector."""
    trained = [tensor.double().flatten() for _, tensor in sorted(weights(out).items())]
    return {
        "texts": [line["completion"] for line in samples(out)],
        "metrics": metrics(out),
        "weights": [float(x @ torch.arange(len(x)).double().sin()) for x in trained],
    }
