"""Figures that verl, TRL and the TL;DR PPO reproduction computed, against the library's own functions.

Each case in vectors.json names its source. `--vectors FILE` runs another file of that format. A case that
covers something we do not offer is skipped, and `pytest -rs` lists those with their reasons.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from nanorl import Hyperparameters
from nanorl.loop import Update, weighted_loss, with_advantages
from nanorl.losses import cispo, dapo, grpo, kl, ppo, reinforce
from nanorl.report.metrics import of_policy
from nanorl.rollouts import on_last_action
from nanorl.run.algorithms import load_algorithm
from nanorl.tasks.built_in_rewards import BUILT_IN
from tests.support import batch_of

# Diagnostics that we do not log. Every other output of a case is compared.
NOT_LOGGED = {"vf_clipfrac"}


def pytest_generate_tests(metafunc):
    path = metafunc.config.getoption("--vectors") or Path(__file__).with_name("vectors.json")
    cases = json.loads(path.read_bytes())["cases"]
    metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


def why_left_out(case):
    kind, params, inputs = case["kind"], case["params"], case["inputs"]
    groups, empty_row = inputs.get("group_ids", []), any(not any(row) for row in inputs.get("mask", []))
    lone = any(groups.count(group) == 1 for group in groups)
    reasons = {
        "we refuse a group of one; verl gives it mean 0 and std 1": kind == "group_advantage" and lone,
        "we take the std within the group, as the paper does": params.get("std") == "batch",
        "our returns step over masked tokens; verl's restart there": kind == "reinforce_pp" and case.get("quirk"),
        "we leave fully masked rows out of a mean over rows": params.get("count_empty_rows") and empty_row,
        "our k3 is the paper's, not multiplied by the ratio": params.get("kl_times_ratio"),
        "only k1, k2 and k3 are offered": kind == "kl" and params["estimator"] not in kl.ESTIMATORS,
        "we mask everything after the stop token": params.get("version") == "logged",
        "our pass@k is the unbiased one, not a bootstrap": kind == "bootstrap_at_k",
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def test_case(case):
    if reason := why_left_out(case):
        pytest.skip(f"{case['name']}: {reason}")
    inputs = {
        name: x if name == "texts" else torch.tensor(x, dtype=torch.float64) for name, x in case["inputs"].items()
    }
    inputs |= {name: x.bool() for name, x in inputs.items() if name.endswith("mask")}
    compute = estimate_kl if case["kind"] == "kl" else globals()[case["kind"]]
    ours = compute(case["params"], **inputs)
    for name in case["outputs"].keys() - NOT_LOGGED:
        if ours[name] is not None:  # None marks a diagnostic that we define differently, with the reason beside it
            actual, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (ours[name], case["outputs"][name]))
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, msg=lambda m, n=name: f"{n}: {m}")


def retool_reward(params, texts, num_turns):
    """verl counts the prompt and each reply as turns too."""
    return {"score": BUILT_IN["retool"](texts, [params["answer"]] * len(texts), (num_turns // 2).tolist())}


def batch(mask, **fields):
    return batch_of(mask, torch.float64, **{name: x for name, x in fields.items() if x is not None})


def in_groups(function, values, group_ids):
    """Our groups are equal rows of a matrix, so smaller ones are filled up with "no score"."""
    members = [(group_ids == group).nonzero()[:, 0] for group in group_ids.unique()]
    matrix = torch.nn.utils.rnn.pad_sequence([values[rows] for rows in members], True, torch.nan)
    result = torch.zeros_like(values)
    for rows, row in zip(members, function(matrix), strict=True):
        result[rows] = row[: len(rows)]
    return result


def loss_weights(params, rows):
    mean = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum": "sum"}
    limit = params.get("denominator", 1) / max(1, int(rows.mask.any(-1).sum()))  # ours is rows x the length limit
    weights = load_algorithm("grpo", mean.get(params["agg"], "constant")).weights
    return weights(rows, Hyperparameters(max_new_tokens=limit))


def gradient(of, x):
    return torch.autograd.grad(of.sum(), x, retain_graph=True)[0]


# One function for each kind of case: (params, inputs) -> outputs.


def group_advantage(params, rewards, group_ids, mask=None):
    if params["std"]:
        advantages = in_groups(lambda r: grpo.group_advantages(r, params["eps"]), rewards, group_ids)
    else:
        function = reinforce.leave_one_out if params["baseline"] == "leave-one-out" else reinforce.centred
        advantages = in_groups(function, rewards, group_ids)
    return {"advantages": advantages, "token_advantages": mask is not None and batch(mask).per_token(advantages)}


def reinforce_pp_baseline(params, rewards, group_ids, mask):
    centred = batch(mask).per_token(in_groups(reinforce.centred, rewards, group_ids))
    return {"advantages": ppo.whiten(centred, mask, correction=1)}


def remax(params, token_rewards, greedy_rewards, mask):
    rows = batch(mask, reward=token_rewards, greedy_score=greedy_rewards)
    advantages = reinforce.REMAX.advantages(rows, Hyperparameters())
    return {"advantages": advantages, "returns": reinforce.reward_to_go(token_rewards, mask)}


def reinforce_pp(params, token_rewards, mask):
    hp = Hyperparameters(gamma=params["gamma"], baseline="none")
    returns = reinforce.REINFORCE.advantages(batch(mask, reward=token_rewards), hp)
    return {"returns": returns, "advantages": ppo.whiten(returns, mask, correction=1)}


def gae(params, token_rewards, values, mask):
    rows = batch(mask, reward=token_rewards, old_value=values)
    hp = Hyperparameters(gamma=params["gamma"], gae_lambda=params["lam"])
    whitened = ppo.whiten(ppo.PPO.advantages(rows, hp), mask, correction=1)
    return {"returns": ppo.value_targets(rows, hp), "whitened_advantages": whitened}


def whiten(params, x, mask):
    return {"y": ppo.whiten(x, mask, keep_mean=not params["shift_mean"], correction=int(params["unbiased"]))}


def aggregate(params, x, mask):
    return {"value": (loss_weights(params, batch(mask)) * x).sum()}


def policy_loss(params, logp, advantages, mask, old_logp=None, sampler_logp=None, ref_logp=None):
    is_cispo = params["loss"] == "cispo"
    if is_cispo:  # its limits are given as weights
        params = params | {"eps_low": 1 - (params["weight_min"] or 0), "eps_high": params["weight_max"] - 1}
    hp = Hyperparameters(
        clip_low=params.get("eps_low"),
        clip_high=params.get("eps_high"),
        dual_clip=params.get("dual_clip") or 0,
        importance_cap=params.get("is_cap") or 0,
        importance_level=params.get("is_level") or "token",
        importance_mode=params.get("is_mode") or "truncate",
        kl_coef=params.get("kl_coef") or 0,
        kl_in="loss",
        kl_estimator="k3",
    )
    algorithm = load_algorithm("grpo" if params["loss"] == "clip" else params["loss"])
    rows = batch(mask, old_logp=old_logp, sampler_logp=sampler_logp, ref_logp=ref_logp)
    spread = advantages if advantages.ndim == 2 else rows.per_token(advantages)
    rows = replace(rows, advantage=spread, weight=loss_weights(params, rows))
    loss = weighted_loss(algorithm, logp.requires_grad_(), torch.zeros_like(logp), rows, hp)
    logged = of_policy(rows, [[Update(rows, logp.detach(), torch.zeros_like(logp), 0.0, 0.0)]], algorithm, hp)
    region = logged["clip/low"] + logged["clip/high"]
    clips = {"clip_low": logged["clip/low"], "clip_high": logged["clip/high"], "clip_region": region}
    is_weights = ppo.sampler_correction(rows, hp) * mask
    # TRL averages a sequence's weight over sequences. We average over tokens at both levels.
    by_sequence = hp.importance_level == "sequence"
    return {
        "loss": loss.sum(),
        "grad_logp": gradient(loss, logp),
        "pg_clipfrac": weights_clipped(logp, rows, hp, mask) if is_cispo else region,
        "cispo_clip_ratio": is_cispo and weights_clipped(logp, rows, hp, mask & (spread > 0)),  # TRL counts only A > 0
        "pg_clipfrac_lower": logged.get("clip/dual", 0),
        # verl clamps this diagnostic's terms to +-20, and we report the drift as it is.
        "ppo_kl": logged["drift"] if (logp - rows.old_logp)[mask].abs().max() <= 20 else None,
        **(dict.fromkeys(clips) if params["loss"] == "gspo" else clips),  # there TRL counts sequences, we tokens
        "is_weights": is_weights,
        "is_weight_mean": is_weights.amax(-1).mean() if by_sequence else logged["gap/weight_mean"],
        "abs_logp_gap_mean": logged["gap/mean"],
        "kl": kl.k3(logp, rows.ref_logp)[mask].mean(),
    }


def weights_clipped(logp, rows, hp, counted):
    share = cispo.cispo_metrics(logp, replace(rows, acted=counted), hp)["weights_clipped"]
    return share * counted.sum() / rows.acted.sum()


def value_loss(params, values, old_values, returns, mask):
    rows, hp = batch(mask, old_value=old_values, value_target=returns), Hyperparameters(value_clip=params["clip"])
    loss = loss_weights(params, rows) * ppo.value_loss(values.requires_grad_(), rows, hp)
    return {"loss": loss.sum(), "grad_values": gradient(loss, values)}


def estimate_kl(params, logp, ref_logp):
    estimate = kl.ESTIMATORS[params["estimator"]](logp.requires_grad_(), ref_logp)
    if limit := params.get("output_clamp"):  # verl's last step, which drops the gradient where it is needed most
        estimate = estimate.clamp(-limit, limit)
    return {"kl": estimate, "grad_logp": gradient(estimate, logp)}


def kl_in_reward(params, scores, old_logp, ref_logp, mask):
    rows = batch(mask, score=scores, old_logp=old_logp, ref_logp=ref_logp)
    reward = with_advantages(ppo.PPO, rows, Hyperparameters(kl_coef=params["kl_coef"])).reward
    observed = (grpo.sequence_mean(rows, Hyperparameters()) * kl.k1(old_logp, ref_logp)).sum()
    return {"token_rewards": reward, "observed_kl": observed}


def adaptive_kl(params, observed_kl):
    hp = Hyperparameters(kl_coef=params["initial_coef"], kl_target=params["target"], kl_horizon=params["horizon"])
    history = []
    for observed in observed_kl.tolist():
        hp = replace(hp, kl_coef=ppo.adapted_kl_coef(observed, params["samples_per_update"], hp))
        history.append(hp.kl_coef)
    return {"coef_after": history}


def tldr_rollout(params, tokens, scores, old_logp, ref_logp, values):
    """Their layout pays the score one slot after the stop token. Given that mask, our functions do the rest."""
    stops = tokens == params["eos_id"]
    mask = stops.cumsum(-1) - stops.long() == 0
    live = torch.cat([mask[:, :1], mask[:, :-1]], dim=1)
    scores = scores.where(stops.any(-1), params["no_eos_score"])
    hp = Hyperparameters(
        kl_coef=params["kl_coef"],
        whiten_rewards=params["whiten_rewards"],
        gamma=params["gamma"],
        gae_lambda=params["lam"],
    )
    penalty = ppo.kl_penalty(batch(mask, old_logp=old_logp, ref_logp=ref_logp), hp)
    rows = batch(live, reward=on_last_action(scores, live) - penalty, old_value=values)
    return {
        "scores": scores,
        "token_rewards": ppo.whiten(rows.reward, live, keep_mean=True) if hp.whiten_rewards else rows.reward,
        "returns": ppo.value_targets(rows, hp),
        "whitened_advantages": ppo.whiten(ppo.PPO.advantages(rows, hp), mask),
    }


def tldr_loss(params, logp, old_logp, advantages, mask, values, old_values, returns, value_mask):
    clip = {"loss": "clip", "agg": "token-mean", "eps_low": params["eps"], "eps_high": params["eps"]}
    policy = policy_loss(clip, logp, advantages, mask, old_logp)
    value = value_loss({"clip": params["value_clip"], "agg": "token-mean"}, values, old_values, returns, value_mask)
    return {
        "loss": policy["loss"] + params["vf_coef"] * value["loss"],
        "pg_loss": policy["loss"],
        "vf_loss": value["loss"],
        "grad_logp": policy["grad_logp"],
        "grad_values": params["vf_coef"] * value["grad_values"],
        **dict.fromkeys(["pg_clipfrac", "approxkl", "ratio"]),  # they average these over padding too
    }


def overlong(params, lengths):
    limit = params["max_len"]
    hp = Hyperparameters(
        max_new_tokens=limit, overlong_buffer=params["buffer"] / limit, overlong_penalty=params["factor"]
    )
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    return {"penalty": dapo.handle_overlong(batch(mask), hp).reward.sum(-1)}


def dynamic_sampling(params, metric, group_ids):
    def keep(matrix):
        rows = batch(torch.ones(matrix.numel(), 1), score=matrix.flatten())
        rows = replace(rows, group=torch.arange(len(matrix)).repeat_interleave(matrix.shape[1]))
        return dapo.informative(rows, Hyperparameters(dynamic_sampling=True))[:, None].expand_as(matrix).double()

    lone = (group_ids[:, None] == group_ids).sum(-1) == 1  # verl keeps a group of one, which we refuse to sample
    return {"kept_rows": (in_groups(keep, metric, group_ids).bool() | lone).nonzero()[:, 0]}
