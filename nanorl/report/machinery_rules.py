"""Is the machinery sound, where does the time go, and what only looks wrong?"""

import itertools
import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from nanorl.report.evidence import Finding, Findings, Level, if_settled, lately, number, share_tied, span, when
from nanorl.report.logs import Log

# A phase's metric -> what to call it, and what to try if it is the slowest.
PHASES = {
    "time/sample": ("generation", "Sample more rows at once, or lower --max-new-tokens."),
    "time/score": ("scoring", "Make the reward function async, or cache its work."),
    "time/weigh": ("computing advantages", "With one update for each batch and no KL, it needs fewer forward passes."),
    "time/old_logp": ("the old policy's pass", "Use larger micro-batches."),
    "time/reference": ("the reference", "Use larger micro-batches, or no KL."),
    "time/values": ("the critic's pass", "Use larger micro-batches."),
    "time/update": ("the update", "Use larger micro-batches, if they fit."),
    "time/critic": ("the critic's update", "Use larger micro-batches."),
    "time/eval": ("evaluation", "Evaluate less often, or on fewer problems."),
    "time/save": ("saving", "Save less often."),
}


def only_overflowed(row: Mapping[str, Any]) -> bool:
    """In float16, that is how the loss scale is found, and no fault. Once the scale is down to 1, it is one."""
    return 0 < row.get("updates_overflowed", 0) == row["updates_skipped"] and row["loss_scale"] > 1


def skipped(log: Log) -> Findings:
    watched = ("grad_norm", "loss", "kl") + ("reward",) * (log.source != "nanorl")  # ours is null when unscored
    lost = {
        (row["step"], name): None
        for row in log.steps
        if not only_overflowed(row)
        for name in watched
        if (value := row.get(name, 0)) is None
        or not math.isfinite(value)
        or (name == "loss" and row.get("updates_skipped"))
    }
    if lost:
        steps, names = (dict.fromkeys(column) for column in zip(*lost, strict=True))
        fault = "not finite" if log.source == "nanorl" else "empty or not finite"
        evidence = f"{' or '.join(names)} was {fault} in {len(steps)} step(s), first in step {min(steps)}."
        evidence += " Those updates were skipped." if any(log.values("updates_skipped")) else ""
        advice = "Lower --lr. If it goes on, try float32, and look for a log or an exp without a clamp in the loss."
        yield Finding("skipped_steps", "alarm", evidence, advice, "11_dapo")


def frozen(log: Log) -> Findings:
    rates, kl = log.values("lr"), log.last("kl")
    if not rates or any(rates):
        return
    if log.source == "nanorl":
        evidence = "The learning rate is 0, so no weight moves."
        yield Finding("zero_rate", "alarm", evidence, "Raise --lr.", "03_reinforce")
        return
    evidence = "The learning rate is printed as 0.0, which may be rounding: to five decimals, so is 1e-6."
    if kl:
        evidence += f" The KL of {number(kl)} suggests that the weights have moved."
    advice = "Look up --lr in the run's settings."
    yield Finding("rate_rounded", "fine" if kl else "note", evidence, advice, "15_evaluation")


def no_gradient(log: Log) -> Findings:
    tied = share_tied(log)
    if lately(log, "grad_norm") != 0 or tied == 1:  # ties explain it, and have their own finding
        return
    evidence = "The gradient is 0"
    if tied is not None:
        evidence += f", though rewards differ within {1 - tied:.0%} of groups."
    elif lately(log, "advantage/max"):
        evidence += ", though some advantages are not."
    elif log.values("reward/std"):
        evidence += ", though rewards differ. The log does not say whether they differ within a group."
    else:
        evidence += "."
    evidence += f" This describes {when(log, 'grad_norm')}."
    advice = "See whether the weights are frozen, or all answers are cut off and masked."
    yield Finding("zero_gradient", if_settled(log, "grad_norm"), evidence, advice, "03_reinforce")


def gap(log: Log) -> Findings:
    recent = lately(log, "gap/mean")
    if recent is None or recent < 0.005:
        return
    gaps, top = log.points("gap/mean"), max(log.values("gap/weight_max"), default=0.0)
    sizes = f"{min(gaps.values()):.3f} to {max(gaps.values()):.3f}"
    evidence = f"In {span(gaps)}, the sampler's and the trainer's log-probs differ by {sizes} nats a token."
    if top > 1 and top == log.settings.get("importance_cap", round(top * 2) / 2):
        evidence += f" The importance weights that correct for this reach their cap of {top:g}"
        evidence += "." if log.settings else ", assuming that so round a number is a cap."
    if recent <= 0.06:
        yield Finding("sampler_gap", "fine", f"{evidence} Rounding in bf16 would explain it.", "Nothing.", "06_ppo")
    else:
        level: Level = if_settled(log, "gap/mean") if recent > 0.15 else "note"
        advice = "bf16 explains about 0.05. Give both the same precision, temperature and weights."
        yield Finding("sampler_gap", level, evidence, advice, "06_ppo")


def _clipped(log: Log, prefix: str = "") -> float | None:
    total, low, high = (lately(log, prefix + name) for name in ("clip", "clip/low", "clip/high"))
    return total if total is not None or low is None else low + (high or 0)


def drift(log: Log) -> Findings:
    clipped, k1, k2 = _clipped(log), lately(log, "drift"), lately(log, "drift/k2")
    if clipped is None and k1 is None and k2 is None:
        return
    steps = when(log, "clip", "clip/low", "drift/k2", "drift")
    clips_much = (clipped or 0) > 0.3 and (k2 is None or k2 > 0.03)  # GSPO's narrow range clips much in small moves
    if clips_much or (k2 or k1 or 0) > 0.5:
        signs = [] if clipped is None else [f"{clipped:.0%} of tokens are clipped"]
        if k2 or k1:
            signs.append(f"the drift is {number(k2 or k1 or 0)} nats")
        evidence = f"In {steps}, the policy moves far within one batch: {', and '.join(signs)}."
        yield Finding("large_updates", if_settled(log, "loss"), evidence, "Lower --lr or --epochs.", "06_ppo")
    elif clipped == 0 and not k1 and not k2:
        evidence = f"The clip ratios are 0. That is expected with one update per batch. This describes {steps}."
        evidence += " With several updates, it may be rounding." * (log.source == "verl")
        yield Finding("no_clipping", "fine", evidence, "Nothing.", "06_ppo")
    elif log.source == "verl" and k1 is not None and abs(k1) < 1e-3:
        evidence = (
            f"ppo_kl is {k1:.0e}. It is the drift within one batch, and not the distance from the start, so this "
            f"does not show a frozen model. This describes {steps}."
        )
        evidence += f" The gradient's norm is {number(norm)}." if (norm := lately(log, "grad_norm")) else ""
        yield Finding("small_drift", "fine", evidence, "Judge progress by reward and validation.", "06_ppo")


def epochs(log: Log) -> Findings:
    prefixes = itertools.takewhile(lambda p: log.values(f"{p}drift/k2"), (f"epoch_{n}/" for n in itertools.count(1)))
    rows = [(lately(log, f"{prefix}drift/k2") or 0.0, _clipped(log, prefix) or 0.0) for prefix in prefixes]
    if len(rows) < 2:
        return
    drifts, clips = zip(*rows, strict=True)
    grows = all(a[0] < b[0] and a[1] <= b[1] for a, b in itertools.pairwise(rows))
    evidence = "The first epoch is on-policy. " if drifts[0] < 1e-5 and not clips[0] else ""
    evidence += "Drift and clipping grow with each epoch, as they should: " if grows else "By epoch: "
    evidence += f"drift {', '.join(f'{x:.4f}' for x in drifts)}; clipped {', '.join(f'{x:.1%}' for x in clips)}."
    evidence += f" This describes {when(log, 'epoch_1/drift/k2')}."
    advice = "If the last epoch clips a quarter of the tokens, or drifts by 0.1, use fewer --epochs."
    yield Finding("epochs", "fine" if clips[-1] <= 0.25 and drifts[-1] < 0.1 else "note", evidence, advice, "06_ppo")


def advantages(log: Log) -> Findings:
    """One winner among n gets A = (n - 1) / sqrt(n). Solve that for n, and see whether n is whole."""
    top = max(map(abs, log.values("advantage/max") + log.values("advantage/min")), default=0.0)
    if not 1 < top < 32 or log.values("value/loss"):
        return
    n = round(((top + math.sqrt(top**2 + 4)) / 2) ** 2)
    if abs(top - (n - 1) / math.sqrt(n)) < 6e-4 and n == log.settings.get("group_size", n):
        evidence = (
            f"The largest advantage, {top:.2f}, is (n - 1) / sqrt(n) for n = {n}: what one winner or one loser in a "
            f"group of {n} gives. Nothing is clipped there"
        )
        evidence += "." if log.settings else f", assuming that these are groups of {n}."
        yield Finding("largest_advantage", "fine", evidence, "Nothing.", "10_grpo")


def resampled(log: Log) -> Findings:
    if sizes := [int(name.partition("@")[2]) for name in log.names() if re.fullmatch(r"eval/resampled_best@\d+", name)]:
        k = max(sizes)
        evidence = (
            f"best@{k} is {number(log.last(f'eval/resampled_best@{k}') or 0)} in the last evaluation. verl resamples "
            f"the answers with replacement, so it understates pass@{k}: one success in {k} counts as "
            f"{1 - (1 - 1 / k) ** k:.2f}, not 1."
        )
        advice = f"For pass@{k}, count the problems with any right answer."
        yield Finding("resampled_best", "note", evidence, advice, "15_evaluation")


def phase_seconds(log: Log) -> dict[str, float]:
    """Totals over the run. `other` is the rest of the steps' time."""
    seconds = {metric: total for metric in PHASES if (total := sum(log.values(metric))) > 0}
    within = sum(total for metric, total in seconds.items() if metric != "time/eval" or log.source != "nanorl")
    return seconds | {"other": max(0.0, sum(log.values("time/step")) - within)} if seconds else {}


def speed(log: Log) -> Findings:
    if log.values("time/step") and (seconds := phase_seconds(log)):
        first, *rest = sorted(seconds.keys() - {"other"}, key=lambda metric: -seconds[metric])
        shares = [f"{PHASES[name][0]} takes {seconds[name] / sum(seconds.values()):.0%}" for name in [first, *rest[:2]]]
        evidence = f"Of the time in {span(log.points('time/step'))}, {', '.join(shares)}."
        yield Finding("slowest_phase", "note", evidence, PHASES[first][1], "02_sampling")
    if mfu := lately(log, "speed/mfu"):
        advice = "Use larger micro-batches." if mfu < 0.25 else "Nothing."
        evidence = f"MFU is {mfu:.1%} in {when(log, 'speed/mfu')}: the update's share of the cards' peak arithmetic."
        yield Finding("mfu", "note" if mfu < 0.25 else "fine", evidence, advice, "14_fsdp")
    rate, tokens, taken = (
        log.last(name) for name in ("speed/tokens_per_second_per_device", "tokens/step", "time/step")
    )
    if rate and tokens and taken:
        evidence = (
            f"The throughput of {rate:,.0f} tokens/s is per GPU, and counts prompts too. "
            f"With {tokens / taken / rate:.0f} GPU(s), the whole job makes {tokens / taken:,.0f} in the last step."
        )
        yield Finding("throughput", "fine", evidence, "Compare it with other figures per GPU.", "14_fsdp")


def balance(log: Log) -> Findings:
    def excess(when: str) -> float | None:
        least, most = (fmean(log.values(f"balance/{when}_{end}") or [0]) for end in ("min", "max"))
        return 1 - least / most if most else None

    if (after := excess("after")) is None:
        return
    evidence = f"The least loaded rank has {after:.0%} fewer tokens than the most loaded one"
    evidence += f" in {span(log.points('balance/after_max'))}"
    if after > 0.2:
        advice = "Give each rank more rows: more --prompts-per-step, fewer mini-batches, or fewer ranks."
        level = if_settled(log, "balance/after_max") if after > 0.4 else "note"
        yield Finding("rank_imbalance", level, f"{evidence}.", advice, "14_fsdp")
    elif (before := excess("before") or 0) > 0.05:
        evidence += f". It would have {before:.0%} fewer without balancing."
        yield Finding("rank_imbalance", "fine", evidence, "Nothing.", "14_fsdp")


RULES = (skipped, frozen, no_gradient, gap, drift, epochs, advantages, resampled, speed, balance)
