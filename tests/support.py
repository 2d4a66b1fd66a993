"""What many tests need: small models and batches, and ways to run the command."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest import mock

import torch
from safetensors.torch import load_file

import nanorl
from nanorl.packing import Packing
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Episode, Rollouts
from nanorl.run import tiny
from nanorl.run.algorithms import load_algorithm
from nanorl.storage import run_folder
from nanorl.support.files import read_json, write_json

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
REWARDS = ROOT / "tests" / "rewards.py"
CASES = ROOT / "tests" / "cases"  # small inputs that are easy to get wrong
SMOLLM, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"
FIRST_RL_ALGORITHMS = ["reinforce", "rloo", "remax", "ppo", "grpo", "dr-grpo", "dapo"]  # those of the first release
RL_ALGORITHMS = [*FIRST_RL_ALGORITHMS, "gspo", "cispo"]
EXAMPLES = [str(ROOT / "examples" / name) for name in ("gspo.py", "high_entropy_tokens.py")]
# One byte in eight stops a completion, so that even a random model's answers vary in length.
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "eos_token_id": list(range(0, 257, 8)),
}
# A few seconds of training in which a random model has something to learn from.
QUICK = {
    "reward": f"{REWARDS}:odd_share",
    "steps": 3,
    "prompts_per_step": 4,
    "group_size": 3,
    "max_new_tokens": 12,
    "lr": 1e-3,
    "eval_problems": 5,
    "dtype": "float32",
    "device": "cpu",
    "quiet": True,
}


def random_model(path, seed=0, weight_std=0.2, **config):
    """A model folder with the byte tokenizer. `config` overrides keys of its config.json."""
    path.mkdir(parents=True)
    tiny.create(path)
    write_json(path / "config.json", read_json(path / "config.json") | SMALL | config)
    blank, generator = Pretrained(path), torch.Generator().manual_seed(seed)

    def weight(name):
        return name.endswith("norm.weight") + weight_std * torch.randn(blank.shapes[name], generator=generator)

    blank.save(path, weight)
    return path


def batch_of(mask, dtype=torch.float32, **fields):
    """A batch with no tokens to speak of, for the losses. All its rows are one group."""
    mask = torch.as_tensor(mask).bool()
    episodes = [Episode([], 0, [0] * len(row), [0.0] * len(row), finished=True) for row in mask]
    blank = Rollouts.of(episodes, CPU, dtype)
    blank = replace(blank, ref_logp=blank.reward, old_value=blank.reward, greedy_score=blank.score)  # zeros
    given = {name: torch.as_tensor(x, dtype=vars(blank).get(name, blank.score).dtype) for name, x in fields.items()}
    return replace(blank, acted=mask, **given)


def train_without_curves(**settings):
    """Drawing them takes longer than a quick run."""
    with mock.patch("nanorl.report.curves.draw"):
        return nanorl.train(nanorl.Config(**settings))


def fitting(quick, settings):
    """`settings` over `quick`, which loses its group size if the algorithm does not sample."""
    algo = (quick | settings).get("algo", "grpo")
    samples = callable(algo) or load_algorithm(str(algo) if isinstance(algo, Path) else algo).source == "samples"
    return {name: value for name, value in quick.items() if samples or name != "group_size"} | settings


def train(model, out, **settings):
    return train_without_curves(**fitting(QUICK, {"model": model, "out": out} | settings))


def resume(out, **settings):
    return train_without_curves(out=out, resume=True, **settings)


def flags(**settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [
                word for each in (value if isinstance(value, list) else [value]) for word in (f"--{name}", str(each))
            ]
    return words


def torchrun(ranks=1, own_launcher=sys.platform != "linux"):
    if own_launcher:
        return [sys.executable, "-m", "tests.ranks.launch", str(ranks)]
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]


def run(*command, env=None, cwd=ROOT, status=0, timeout=300):
    result = subprocess.run(
        list(map(str, command)), env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def train_all(jobs, ranks):
    """Each of a list of settings, in this process or in one launch of several ranks."""
    if ranks == 1:
        for settings in jobs:
            train_without_curves(**settings)
    else:
        run(*torchrun(ranks), "-m", "tests.ranks.jobs", json.dumps(jobs, default=str))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def vowel_pairs(path):
    """Two pairs for each of 300 prompts. Of two answers of one length, the one with vowels is preferred."""
    random, rows = Random(0), []
    for number in range(600):
        chosen, rejected = ("".join(random.choices(letters, k=2 + number % 5)) for letters in ("aeioubcd", "bcdfghjk"))
        rows.append({"prompt": f"{number // 2}=", "chosen": chosen, "rejected": rejected})
    return write_rows(path, rows)


def metrics(out):
    """Without the figures that depend on the machine's speed or on the number of ranks."""
    rows = run_folder.read_log(Path(out) / "metrics.jsonl")
    return [{k: v for k, v in row.items() if not k.startswith(("time/", "speed/", "balance/"))} for row in rows]


def samples(out):
    return list(run_folder.read_log(Path(out) / "samples.jsonl"))


def weights(out):
    return load_file(Path(out) / "model" / "model.safetensors")


def assert_identical_runs(a, b):
    assert metrics(a) == metrics(b)
    assert samples(a) == samples(b)
    torch.testing.assert_close(weights(a), weights(b), atol=0, rtol=0)


def assert_same_run_up_to_rounding(a, b):
    for ours, theirs in zip(samples(a), samples(b), strict=True):
        assert abs((ours.pop("reward") or 0) - (theirs.pop("reward") or 0)) < 1e-4  # a reward model rounds too
        assert abs((ours.pop("advantage", 0) or 0) - (theirs.pop("advantage", 0) or 0)) < 2e-3
        assert abs(ours.pop("shaping", 0) - theirs.pop("shaping", 0)) < 2e-3
        our_tokens, their_tokens = ours.pop("tokens", {}), theirs.pop("tokens", {})
        assert our_tokens.pop("text", None) == their_tokens.pop("text", None)
        torch.testing.assert_close(our_tokens, their_tokens, atol=2e-2, rtol=0)
        assert ours | {"rewards": None} == theirs | {"rewards": None}
    torch.testing.assert_close(*(_without_nulls(metrics(out)) for out in (a, b)), atol=2e-5, rtol=1e-3)
    torch.testing.assert_close(weights(a), weights(b), atol=2e-4, rtol=0)


def _without_nulls(rows):
    return [{name: float(value) for name, value in row.items() if value is not None} for row in rows]


@torch.no_grad()
def logits(model, ids):  # -> [time, vocab]
    """One text through the model, with no cache."""
    batch = Rollouts.of([Episode(ids)], CPU)
    packing = Packing(batch, batch.length)
    return model(packing.tokens, packing.positions, packing.attend)
