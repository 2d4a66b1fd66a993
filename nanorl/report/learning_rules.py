"""Is the policy learning, and is it learning the right thing? docs/report.md lists the thresholds."""

import math
import re
from statistics import fmean, median

from nanorl.report.evidence import (
    FEWEST_STEPS,
    Finding,
    Findings,
    Level,
    fifth,
    if_settled,
    lately,
    noise,
    number,
    success,
    trend,
)
from nanorl.report.logs import Log
from nanorl.run.algorithms import BUILT_IN

AGAINST_TIES = "Try a larger --group-size, a stronger model, easier problems, or a reward with partial credit."
SOLVED = 0.8  # from this share of right answers on, ties and low entropy are what success looks like


def progress(log: Log) -> Findings:
    rewards, losses = log.values("reward"), log.values("loss")
    if (count := sum(row["step"] > 0 for row in log.steps)) < FEWEST_STEPS:
        said = f"{count} logged step{'s are' if count != 1 else ' is'} too few to judge a trend."
        evidence = f"{said} Nothing can be concluded about learning."
        yield Finding("too_few_steps", "note", evidence, f"Come back with {FEWEST_STEPS} or more.", "15_evaluation")
    elif moved := trend(rewards):
        size, margin = fifth(rewards), f"{number(3 * moved.error)}, three standard errors"
        peak = max(fmean(rewards[start : start + size]) for start in range(0, len(rewards) - size + 1, size // 2))
        if fmean(rewards[:3]) - 3 * noise(rewards) > peak:  # a fall may be over before the first fifth is
            peak = fmean(rewards[:3])
        # Neighbouring steps wander together, so a fall must also be large beside the spread of single answers.
        if peak - moved.late > max(5 * moved.error, 0.3 * fmean(log.values("reward/std") or [abs(peak) / 2]), 1e-9):
            evidence = f"Reward fell from {number(peak)} to {number(moved.late)}, far beyond its noise."
            advice = "Go back to a checkpoint from before the fall, with a lower --lr."
            yield Finding("reward_fell", "alarm", evidence, advice, "06_ppo")
        elif moved.rose or moved.fell:
            kind = "rose" if moved.rose else "slipped"
            evidence = f"Reward {kind} {moved}, by more than its noise ({margin})."
            advice = "Read some answers, and see whether the held-out figures agree."
            yield Finding(f"reward_{kind}", "note", evidence, advice, "15_evaluation")
        else:
            stalled = len(rewards) >= 50 and (right := success(log)) is not None and right < SOLVED
            evidence = f"Reward went {moved}, which is within its noise ({margin}). No learning is shown."
            advice = "If it is not solved, and no alarm explains this, try a larger --lr or --prompts-per-step."
            yield Finding("reward_flat", "alarm" if stalled else "note", evidence, advice, "04_baselines")
    elif not rewards and "drift/k2" not in log.names() and (moved := trend(losses)):  # SFT or a reward model
        evidence = f"The loss went {moved}, " + ("beyond" if moved.rose or moved.fell else "within") + " its noise."
        advice = "See whether the held-out loss agrees." if moved.fell else "Try another --lr."
        yield Finding("loss", "note", evidence, advice, "01_policy")


def held_out(log: Log) -> Findings:
    """Training improves and evaluation does not: the policy memorises its prompts, or games its reward."""
    rl = bool(log.values("reward"))
    trained, sign = ("reward", 1) if rl else ("loss", -1)
    for metric in ("eval/accuracy", "eval/reward") if rl else ("eval/loss",):
        points, errors = log.points(metric), log.points(f"{metric}/se")
        if len(points) < (2 if errors else 4):
            continue
        first, last, best = min(points), max(points), max(points, key=lambda step: sign * points[step])
        for start in (best, first):
            between = [sign * x for step, x in log.points(trained).items() if start <= step <= last]
            spread = [errors.get(step, 0.0) if errors else noise(list(points.values())) for step in (start, last)]
            change, error = sign * (points[last] - points[start]), math.hypot(*spread)
            if not ((gain := trend(between)) and gain.rose and between[-1] > gain.early):  # or training has dipped too
                continue
            # Flat counts only where a gain like training's would have shown.
            flat = start == first and change <= 2 * error < (gain.late - gain.early) / 2 and points[last] < 0.9
            if change < -3 * error or flat:
                evidence = (
                    f"From step {start} to {last}, training {trained} went from {number(sign * gain.early)} to "
                    f"{number(sign * gain.late)}, but {metric} from {number(points[start])} to {number(points[last])} "
                    f"(standard error {number(error)})."
                )
                advice = "Read answers that score well: the reward may be gamed. If not, add data, or lower --lr."
                yield Finding("not_generalising", "alarm", evidence, advice, "09_rlhf")
                return


def above_validation(log: Log) -> Findings:
    """In verl's logs the two figures look alike, and are not measured alike."""
    row = next(
        (row for row in reversed(log.steps) if {"reward", "eval/reward", "reward/max", "reward/min"} <= row.keys()),
        None,
    )
    if row and (train := row["reward"]) - (test := row["eval/reward"]) > 0.15 * (row["reward/max"] - row["reward/min"]):
        passes = f", which it has been through {seen:.0f} times" if (seen := log.last("data_passes") or 0) > 1 else ""
        evidence = (
            f"Training reward is {number(train)}, and validation {number(test)}. The first is sampled, on the "
            f"training prompts{passes}. The second is on other problems, and greedy by default in verl."
        )
        advice = "Quote the validation figure. Its own curve, and not this gap, shows whether more training helps."
        yield Finding("train_above_eval", "note", evidence, advice, "15_evaluation")


def _has_its_own_baseline(log: Log) -> bool:
    """Then a tied group still teaches. A report never imports a user's algorithm, so that is taken to compare."""
    algorithm = BUILT_IN.get(log.settings.get("algo", ""))
    return log.settings.get("group_size") == 1 or bool(algorithm and not algorithm.compares_in_group)


def ties(log: Log) -> Findings:
    tied, right = lately(log, "tied_groups"), success(log)
    if tied is None and log.values("reward/max") and lately(log, "reward/max") == lately(log, "reward/min"):
        tied = 1.0  # verl does not count ties, but here every score is the same
    if lately(log, "unscored") == 1:
        evidence = "Every reward returned None for every row, so nothing is learned."
        yield Finding("unscored", "alarm", evidence, "Check --reward.", "15_evaluation")
    elif tied is not None and tied >= 0.7 and not _has_its_own_baseline(log):
        evidence = f"{tied:.0%} of groups are tied and carry no signal."
        moved = trend(log.values("reward"))
        if right is not None and right >= 0.5:
            evidence += f" That comes with success: {right:.0%} of answers are right."
            yield Finding("tied_groups", "fine", evidence, "To go further, use harder problems.", "11_dapo")
        else:
            level = "note" if moved and moved.rose else if_settled(log, "reward")
            evidence += " The log does not say whether they are all right or all wrong." * (right is None)
            yield Finding("tied_groups", level, evidence, AGAINST_TIES, "10_grpo")


def truncation(log: Log) -> Findings:
    if (recent := lately(log, "truncated")) is None or recent < 0.1:
        return
    shares = log.values("truncated")
    share = fmean(shares) if abs(fmean(shares) - recent) < 0.02 else recent
    limit = log.settings.get("max_new_tokens") or max(log.values("length/max"), default=None)
    evidence = f"{share:.0%} of answers are cut off at the " + (f"{limit:,.0f}-token limit." if limit else "limit.")
    advice = "The limit is then part of the reward. Unless they should learn to be brief, raise --max-new-tokens"
    advice += " or --max-turns." if log.values("tools/used") else "."
    yield Finding("truncation", if_settled(log, "truncated") if share > 0.5 else "note", evidence, advice, "11_dapo")


def entropy(log: Log) -> Findings:
    values, right = log.values("entropy"), success(log)
    if not values or not log.values("reward"):
        return
    start, end = fmean(values[:3]), lately(log, "entropy") or 0.0
    advice = "Lower --lr, or keep exploring with --entropy-coef."
    if len(values) >= FEWEST_STEPS and end < start / 4:
        evidence = f"Entropy fell from {number(start)} to {number(end)} nats a token"
        rewards = log.values("reward")
        recent = trend(rewards[len(rewards) // 2 :])
        if right is not None and right >= SOLVED:
            evidence += f", while {right:.0%} of answers are right. The policy is sure because it knows."
            yield Finding("entropy_fell", "fine", evidence, "Nothing.", "11_dapo")
        elif right is None or not recent or recent.rose or len(values) < 30 or end > start / 10:
            evidence += ". That is natural if it is solving the task, and a collapse if it stalls short of that."
            yield Finding("entropy_fell", "note", evidence, advice, "11_dapo")
        else:
            evidence += ", and reward has stopped rising. The policy no longer tries other answers."
            yield Finding("entropy_collapse", "alarm", evidence, advice, "11_dapo")
    elif end < 0.1:
        evidence = f"Entropy is {end:.2f} nats a token, so the answers in a group are much alike."
        yield Finding("entropy_low", "note", evidence, "That is a worry only if reward has stopped rising.", "11_dapo")


def kl(log: Log) -> Findings:
    if not (values := log.values("kl")):
        return
    now, before = median(values[-3:]), median(values[-23:-3] or values)
    if now > 1 or (len(values) > 23 and now > max(0.2, 10 * before)):
        evidence = f"The KL to the starting model has reached {number(now)} nats a token, from {number(values[0])}."
        advice = "Read some answers. Raise --kl-coef, or lower --lr."
        yield Finding("kl_blow_up", if_settled(log, "kl"), evidence, advice, "07_kl")


def components(log: Log) -> Findings:
    """A reward that hardly differs between answers adds hardly anything to their advantages."""
    parts = [name for name in log.names() if re.fullmatch(r"rewards/(?!.*/std$).+", name)]
    whole = fmean(log.values("reward/std") or [0.0])
    for name in parts if len(parts) > 1 else ():
        means, spreads = log.values(name), log.values(f"{name}/std")
        if len(means) < FEWEST_STEPS or not spreads:
            continue
        mean, spread = fmean(means), fmean(spreads)
        if (moved := trend(means)) and spread <= 0.1 * whole and abs(moved.late - moved.early) <= 0.25 * spread:
            evidence = (
                f"{name} is stuck near {number(mean)}. Its spread between answers is {number(spread)}, against "
                f"{number(whole)} for the whole reward, so it hardly reaches the advantages."
            )
            never_earned = abs(mean) < 0.05 and re.search("answer|accura|correct|format", name) and "penal" not in name
            level: Level = "alarm" if mean < -0.5 or never_earned else "note"
            advice = "Unless that is its best value, test it on an answer that should earn it, and give partial credit."
            yield Finding("reward_stuck", level, evidence, advice, "10_grpo")


def length(log: Log) -> Findings:
    grown, paid = trend(log.values("length")), trend(log.values("reward"))
    if grown and grown.rose and grown.late > 1.3 * fmean(log.values("length")[:3]):
        cut = trend(log.values("truncated"))
        hits_limit = bool(cut and cut.rose and cut.late > 0.2)
        evidence = f"Answers grew {grown} tokens" + (", and ever more are cut off." if hits_limit else ".")
        evidence += "" if paid and paid.rose else " Reward did not rise with them."
        level: Level = "alarm" if hits_limit or not (paid and paid.rose) else "note"
        advice = "Read the long ones: reasoning is welcome, and padding is not. See whether a reward pays for length."
        yield Finding("length_growth", level, evidence, advice, "10_grpo")


RULES = (progress, held_out, above_validation, ties, truncation, entropy, kl, components, length)
