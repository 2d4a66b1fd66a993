"""Three estimators of the KL: first as measurements, then as penalties."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab
from lessons.worlds import Words
from nanorl import Algorithm, Hyperparameters, Rollouts, Transformer, token_logprobs
from nanorl.losses.kl import ESTIMATORS, k1
from nanorl.losses.reinforce import RLOO

BETA = 1 / 3


def loss_with_k1(logp: Tensor, batch: Rollouts, hp: Hyperparameters) -> Tensor:
    """This is broken, so nanorl's settings refuse it. To try it, we need an algorithm of our own."""
    return RLOO.token_loss(logp, batch, hp) + BETA * k1(logp, batch.ref_logp)


ARMS: dict[str, tuple[Algorithm, dict[str, Any]]] = {
    "no penalty": (RLOO, {}),
    "k1 in the loss": (replace(RLOO, token_loss=loss_with_k1, reference=True), {}),
    "k1 in the reward": (RLOO, {"kl_coef": BETA, "kl_in": "reward", "kl_estimator": "k1"}),
    "k2 in the loss": (RLOO, {"kl_coef": BETA, "kl_in": "loss", "kl_estimator": "k2"}),
    "k3 in the loss": (RLOO, {"kl_coef": BETA, "kl_in": "loss", "kl_estimator": "k3"}),
}


def exact_kl(logp: Tensor, ref_logp: Tensor) -> float:  # both over every outcome
    return float(logp.exp() @ (logp - ref_logp))


def main(options: lab.Options) -> None:
    seed = options.seed
    results: dict[str, float] = {}
    bias, noise, training = lab.panels(
        ("k1 and k3 are right on average", "true KL (nats)", "mean estimate / true KL"),
        ("k1 is noisy when the KL is small", "true KL (nats)", "standard deviation / true KL"),
        ("k1 in the loss acts like no penalty", "step", "KL from the reference (nats per completion)"),
    )
    # One choice among 50 tokens. The policy's logits move further and further from the reference's.
    ref_logp, direction = torch.randn(50).log_softmax(-1), torch.randn(50)
    policies = [(ref_logp + distance * direction).log_softmax(-1) for distance in torch.logspace(-1.3, 0.3, 12)]
    true = torch.tensor([exact_kl(logp, ref_logp) for logp in policies])
    for (name, k), style in zip(ESTIMATORS.items(), ["o-", ".-", ".--"], strict=True):
        mean = torch.stack([logp.exp() @ k(logp, ref_logp) for logp in policies])
        square = torch.stack([logp.exp() @ k(logp, ref_logp) ** 2 for logp in policies])
        spread = (square - mean**2).sqrt() / true
        bias.semilogx(true, mean / true, style, label=name)
        noise.loglog(true, spread, style, label=name)
        results[f"{name}, relative noise"] = float(spread[0])

    world = Words(seed)
    texts = world.every_text()

    @torch.no_grad()
    def text_logp(model: Transformer) -> Tensor:  # [81]
        return token_logprobs(model, texts)[0].sum(-1)

    start = text_logp(world.start)
    for number, (name, (algorithm, settings)) in enumerate(ARMS.items()):
        rows = lab.train(
            world,
            algorithm,
            steps=options.count(200),
            lr=1e-3,
            decay=True,
            seed=seed,
            measure=lambda policy: {"kl": exact_kl(text_logp(policy), start)},
            **settings,
        )
        lab.plot(
            training,
            rows,
            "kl",
            name,
            color=["lightgrey", "C3", "C0", "C1", "C2"][number],
            linewidth=1.5 if number else 6,
        )
        results[f"{name}, final KL"] = rows[-1]["kl"]
    best = results["the optimum, final KL"] = exact_kl((start + texts.score / BETA).log_softmax(-1), start)
    training.axhline(best, linestyle=":", color="grey", label="the optimum")
    training.legend(fontsize="small", ncols=2, loc="lower right")
    lab.finish(options, bias, results)


if __name__ == "__main__":
    main(lab.options())
