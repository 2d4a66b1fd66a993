"""Is the policy learning, and is it learning the right thing?"""

import math
from statistics import fmean

from nanorl.report.evidence import (
    FEWEST_STEPS,
    Finding,
    Findings,
    Trend,
    fifth,
    lately,
    noise,
    number,
    span,
    success,
    told_apart,
    trend,
)
from nanorl.report.headline import Z, interval
from nanorl.report.logs import Log

SOLVED = 0.8  # from this share of right answers on, ties and low entropy are what success looks like
FEWEST_PROBLEMS = 10  # for a finding that rests on their standard error


def progress(log: Log) -> Findings:
    count = sum(row["step"] > 0 for row in log.steps)
    reward, loss = trend(log.points("reward")), trend(log.points("loss"))
    if count < FEWEST_STEPS:
        said = f"{count} logged step{'s are' if count != 1 else ' is'} too few to judge a trend."
        evidence = f"{said} Nothing can be concluded about learning."
        yield Finding("too_few_steps", "note", evidence, f"Come back with {FEWEST_STEPS} or more.", "15_evaluation")
    elif reward:
        yield _reward_trend(log, reward)
    elif to_teacher := trend(log.points("teacher_kl")):
        evidence = f"The KL to the teacher went {to_teacher}. {to_teacher.verdict()}"
        advice = "See whether the evaluation figures agree." if to_teacher.fell else "Try another --lr."
        yield Finding("teacher_kl", "note", evidence, advice, "17_lora_distillation")
    elif loss and not log.values("reward") and "drift/k2" not in log.names():  # SFT, DPO or a reward model
        evidence = f"The loss went {loss}. {loss.verdict()}"
        if log.source != "nanorl":
            evidence += " No reward was found, so this assumes supervised training. In RL, the loss shows no progress."
        advice = (
            "See whether the evaluation loss agrees." if loss.fell else _unless_no_gradient(log, "Try another --lr.")
        )
        yield Finding("loss", "note", evidence, advice, "01_policy")


def _reward_trend(log: Log, moved: Trend) -> Finding:
    rewards, size = log.values("reward"), fifth(moved.steps)
    periods = [slice(start, start + size) for start in range(0, len(rewards) - size + 1, size // 2)]
    means = [fmean(rewards[period]) for period in periods]
    best = periods[means.index(max(means))]
    if fmean(rewards[:3]) - 3 * noise(rewards) > max(means):  # a fall may be over before the first fifth is
        best = slice(3)
    peak = fmean(rewards[best])
    # Neighbouring steps wander together, so a fall must also be large beside the spread of single answers.
    if peak - moved.late > max(5 * moved.error, 0.3 * fmean(log.values("reward/std") or [abs(peak) / 2]), 1e-9):
        high, low = told_apart(peak, moved.late)
        evidence = f"Reward fell from {high} ({span(moved.steps[best])}) to {low} ({span(moved.steps[-size:])})."
        advice = "Go back to a checkpoint from before the fall, with a lower --lr."
        return Finding("reward_fell", "alarm", f"{evidence} That is far beyond its noise.", advice, "06_ppo")
    if moved.rose or moved.fell:
        kind = "rose" if moved.rose else "slipped"
        advice = "Read some answers, and see whether the evaluation figures agree."
        return Finding(f"reward_{kind}", "note", f"Reward {kind} {moved}. {moved.verdict()}", advice, "15_evaluation")

    solved = success(log)
    if len(rewards) >= 50 and solved and solved.share < SOLVED and is_stalled(log, moved):
        evidence = f"Reward went {moved}. {largest_gain(moved)} There is room for more: {solved.words}."
        advice = _unless_no_gradient(log, "If no other alarm explains this, try a larger --lr or --prompts-per-step.")
        return Finding("reward_flat", "alarm", evidence, advice, "04_baselines")
    advice = _unless_no_gradient(log, "See the evaluation figures. More steps or --prompts-per-step lower the noise.")
    return Finding("reward_flat", "note", f"Reward went {moved}. {moved.verdict()}", advice, "04_baselines")


def is_stalled(log: Log, reward: Trend) -> bool:
    """Whether any gain is shown to be small, beside the spread of single answers. A noisy log cannot show that."""
    gain, spread = reward.late - reward.early, max(log.values("reward/std"), default=0.0)
    return not reward.rose and gain + 3 * reward.error <= 0.25 * spread + 1e-9


def largest_gain(reward: Trend) -> str:
    return f"Its noise could hide a gain of {number(max(0.0, reward.late - reward.early + 3 * reward.error))} at most."


def _unless_no_gradient(log: Log, advice: str) -> str:
    return "The gradient is 0, so no learning rate would help." if lately(log, "grad_norm") == 0 else advice


def held_out(log: Log) -> Findings:
    """Training improves and evaluation does not: the policy memorises its prompts, or games its reward."""
    if (log.last("eval/problems") or math.inf) < FEWEST_PROBLEMS:
        return
    if not log.values("reward"):
        trained, metrics = "loss", ["eval/loss"]
    elif log.accuracy_is_the_measure():
        trained, metrics = "reward", ["eval/accuracy", "eval/reward"]
    else:
        trained, metrics = "reward", ["eval/reward"]
    for metric in metrics:
        evidence = _lags_behind(log, metric, trained)
        if evidence:
            advice = "Read answers that score well: the reward may be gamed. If not, add data, or lower --lr."
            if trained == "loss":
                advice = "The model may be overfitting. Add data, or lower --steps or --lr."
            yield Finding("not_generalising", "alarm", evidence, advice, "09_rlhf")
            return


def _lags_behind(log: Log, metric: str, trained: str) -> str | None:
    """The evidence, if the held-out `metric` fell or stayed flat while the `trained` one improved."""
    sign = -1 if trained == "loss" else 1
    points = log.points(metric)
    if len(points) < (2 if log.values(f"{metric}/se") else 4):
        return None
    first, last, best = min(points), max(points), max(points, key=lambda step: sign * points[step])
    for start in (best, first):
        between = {step: sign * x for step, x in log.points(trained).items() if start <= step <= last}
        gain = trend(between)
        if not gain or not gain.rose or between[max(between)] <= gain.early:  # no proven gain, or a dip in training too
            continue
        change = sign * (points[last] - points[start])
        error = math.hypot(_standard_error(log, metric, start), _standard_error(log, metric, last))
        # Only accuracy has a known best value. Another figure has room to improve if training's is better.
        has_room = points[last] < 0.9 if metric == "eval/accuracy" else sign * points[last] < gain.late
        # Flat counts only where a gain like training's would have shown.
        flat = start == first and has_room and change <= 2 * error < (gain.late - gain.early) / 2
        if change < -3 * error or flat:
            training = gain._replace(early=sign * gain.early, late=sign * gain.late)
            before, after = told_apart(points[start], points[last])
            return (
                f"Training {trained} went {training}. But {metric} went from {before} (step {start}) to {after} "
                f"(step {last})"
            ) + (f", with a standard error of {number(error)}." if error else ".")
    return None


def _standard_error(log: Log, metric: str, step: int) -> float:
    bounds = interval(log.row(step), metric)
    if bounds:  # the logged error is 0 at 0% and at 100%
        return (bounds[1] - bounds[0]) / (2 * Z)
    errors = log.points(f"{metric}/se")
    return errors[step] if step in errors else noise(log.values(metric))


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
            f"training prompts{passes}. The second is on other problems, and greedy by default in verl. "
            f"Both are from step {row['step']}."
        )
        advice = "Quote the validation figure. Its own curve, and not this gap, shows whether more training helps."
        yield Finding("train_above_eval", "note", evidence, advice, "15_evaluation")


RULES = (progress, held_out, above_validation)
