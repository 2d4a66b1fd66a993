"""Is the policy learning, and is it learning the right thing? docs/report.md lists the thresholds."""

import math
from statistics import fmean, median

from nanorl.losses.built_in import BUILT_IN
from nanorl.report.evidence import (
    FEWEST_STEPS,
    Finding,
    Findings,
    Level,
    Trend,
    fifth,
    if_settled,
    lately,
    noise,
    number,
    share_tied,
    success,
    trend,
)
from nanorl.report.headline import Z, interval
from nanorl.report.logs import Log

AGAINST_TIES = "Try a larger --group-size, a stronger model, easier problems, or a reward with partial credit."
SOLVED = 0.8  # from this share of right answers on, ties and low entropy are what success looks like
FEWEST_PROBLEMS = 10  # for a finding that rests on their standard error


def progress(log: Log) -> Findings:
    count = sum(row["step"] > 0 for row in log.steps)
    reward, loss = trend(log.values("reward")), trend(log.values("loss"))
    if count < FEWEST_STEPS:
        said = f"{count} logged step{'s are' if count != 1 else ' is'} too few to judge a trend."
        evidence = f"{said} Nothing can be concluded about learning."
        yield Finding("too_few_steps", "note", evidence, f"Come back with {FEWEST_STEPS} or more.", "15_evaluation")
    elif reward:
        yield _reward_trend(log, reward)
    elif to_teacher := trend(log.values("teacher_kl")):
        beyond = "beyond" if to_teacher.rose or to_teacher.fell else "within"
        evidence = f"The KL to the teacher went {to_teacher}, {beyond} its noise."
        advice = "See whether the evaluation figures agree." if to_teacher.fell else "Try another --lr."
        yield Finding("teacher_kl", "note", evidence, advice, "17_lora_distillation")
    elif loss and not log.values("reward") and "drift/k2" not in log.names():  # SFT, DPO or a reward model
        evidence = f"The loss went {loss}, " + ("beyond" if loss.rose or loss.fell else "within") + " its noise."
        if log.source != "nanorl":
            evidence += " No reward was found, so this assumes supervised training. In RL, the loss shows no progress."
        advice = (
            "See whether the evaluation loss agrees." if loss.fell else _unless_no_gradient(log, "Try another --lr.")
        )
        yield Finding("loss", "note", evidence, advice, "01_policy")


def _reward_trend(log: Log, moved: Trend) -> Finding:
    rewards = log.values("reward")
    size, margin = fifth(rewards), f"{number(3 * moved.error)}, three standard errors"
    peak = max(fmean(rewards[start : start + size]) for start in range(0, len(rewards) - size + 1, size // 2))
    if fmean(rewards[:3]) - 3 * noise(rewards) > peak:  # a fall may be over before the first fifth is
        peak = fmean(rewards[:3])
    # Neighbouring steps wander together, so a fall must also be large beside the spread of single answers.
    if peak - moved.late > max(5 * moved.error, 0.3 * fmean(log.values("reward/std") or [abs(peak) / 2]), 1e-9):
        evidence = f"Reward fell from {number(peak)} to {number(moved.late)}, far beyond its noise."
        advice = "Go back to a checkpoint from before the fall, with a lower --lr."
        return Finding("reward_fell", "alarm", evidence, advice, "06_ppo")
    if moved.rose or moved.fell:
        kind = "rose" if moved.rose else "slipped"
        evidence = f"Reward {kind} {moved}, by more than its noise ({margin})."
        advice = "Read some answers, and see whether the evaluation figures agree."
        return Finding(f"reward_{kind}", "note", evidence, advice, "15_evaluation")

    evidence = f"Reward went {moved}, which is within its noise ({margin}). No learning is shown."
    advice = "If it is not solved, and no alarm explains this, try a larger --lr or --prompts-per-step."
    level: Level = "note"
    solved = success(log)
    if len(rewards) >= 50 and solved and solved.share < SOLVED:
        level = "alarm"
        evidence += f" There is room for it: {solved.words}."
    return Finding("reward_flat", level, evidence, _unless_no_gradient(log, advice), "04_baselines")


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
                advice = "The model is overfitting. Add data, or lower --steps or --lr."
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
        between = [sign * x for step, x in log.points(trained).items() if start <= step <= last]
        gain = trend(between)
        if not gain or not gain.rose or between[-1] <= gain.early:  # training has not gained, or has dipped too
            continue
        change = sign * (points[last] - points[start])
        error = math.hypot(_standard_error(log, metric, start), _standard_error(log, metric, last))
        # Only accuracy has a known best value. Another figure has room to improve if training's is better.
        has_room = points[last] < 0.9 if metric == "eval/accuracy" else sign * points[last] < gain.late
        # Flat counts only where a gain like training's would have shown.
        flat = start == first and has_room and change <= 2 * error < (gain.late - gain.early) / 2
        if change < -3 * error or flat:
            return (
                f"From step {start} to {last}, training {trained} went from {number(sign * gain.early)} to "
                f"{number(sign * gain.late)}, but {metric} from {number(points[start])} to {number(points[last])}"
            ) + (f" (standard error {number(error)})." if error else ".")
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
            f"training prompts{passes}. The second is on other problems, and greedy by default in verl."
        )
        advice = "Quote the validation figure. Its own curve, and not this gap, shows whether more training helps."
        yield Finding("train_above_eval", "note", evidence, advice, "15_evaluation")


def ties(log: Log) -> Findings:
    if lately(log, "unscored") == 1:
        evidence = "Every reward returned None for every row, so nothing is learned."
        yield Finding("unscored", "alarm", evidence, "Check --reward.", "15_evaluation")
        return
    tied, algorithm = share_tied(log), BUILT_IN.get(log.settings.get("algo", ""))
    if tied is None or tied < 0.7:
        return
    if (
        log.settings.get("group_size") == 1
        or log.values("value/loss")
        or (algorithm and not algorithm.compares_in_group)
    ):
        return  # it has a baseline of its own, so a tied group still teaches

    evidence = f"{tied:.0%} of groups are tied and carry no signal."
    if log.source == "nanorl" and not algorithm:  # a report never imports a user's algorithm
        evidence += " This assumes that the algorithm compares the answers in a group."
    solved, moved = success(log), trend(log.values("reward"))
    level = "note" if moved and moved.rose else if_settled(log, "reward")
    if not solved:
        evidence += " The log does not say whether they are all right or all wrong."
        advice = f"{AGAINST_TIES} But if they are all right, use harder problems."
        yield Finding("tied_groups", level, evidence, advice, "10_grpo")
    elif solved.share < 0.5:
        yield Finding(
            "tied_groups", level, f"{evidence} That comes with failure: {solved.words}.", AGAINST_TIES, "10_grpo"
        )
    else:
        evidence += f" That comes with success: {solved.words}."
        yield Finding("tied_groups", "fine", evidence, "To go further, use harder problems.", "11_dapo")


def truncation(log: Log) -> Findings:
    metric = "out_of_tokens" if log.values("out_of_tokens") else "truncated"  # an environment has its own limits
    recent = lately(log, metric)
    if recent is None or recent < 0.1:
        return
    shares = log.values(metric)
    share = fmean(shares) if abs(fmean(shares) - recent) < 0.02 else recent
    limit = log.settings.get("max_new_tokens") or max(log.values("length/max"), default=None)
    evidence = f"{share:.0%} of answers are cut off at the " + (f"{limit:,.0f}-token limit." if limit else "limit.")
    if not log.values("reward") and log.values("teacher_kl"):
        advice = "The student then learns only how answers begin. To teach it the rest, raise --max-new-tokens."
        yield Finding("truncation", "note", evidence, advice, "11_dapo")
        return
    advice = "The limit is then part of the reward. Unless they should learn to be brief, raise --max-new-tokens"
    advice += " or --max-turns." if log.values("tools/used") else "."
    yield Finding("truncation", if_settled(log, metric) if share > 0.5 else "note", evidence, advice, "11_dapo")


def entropy(log: Log) -> Findings:
    values, solved = log.values("entropy"), success(log)
    if not values or not log.values("reward"):
        return
    start, end = fmean(values[:3]), lately(log, "entropy") or 0.0
    advice = "Lower --lr, or keep exploring with --entropy-coef."
    if len(values) >= FEWEST_STEPS and end < start / 4:
        evidence = f"Entropy fell from {number(start)} to {number(end)} nats a token"
        rewards = log.values("reward")
        recent = trend(rewards[len(rewards) // 2 :])
        if solved and solved.share >= SOLVED:
            evidence += f", while {solved.words}. The policy is sure because it knows."
            yield Finding("entropy_fell", "fine", evidence, "Nothing.", "11_dapo")
        elif not solved or not recent or recent.rose or len(values) < 30 or end > start / 10:
            evidence += ". That is natural if it is solving the task, and a collapse if it stalls short of that."
            yield Finding("entropy_fell", "note", evidence, advice, "11_dapo")
        else:
            evidence += f", and reward has stopped rising while {solved.words}. The policy tries no other answers."
            yield Finding("entropy_collapse", "alarm", evidence, advice, "11_dapo")
    elif end < 0.1:
        evidence = f"Entropy is {end:.2f} nats a token, so the answers in a group are probably much alike."
        yield Finding("entropy_low", "note", evidence, "That is a worry only if reward has stopped rising.", "11_dapo")


def kl(log: Log) -> Findings:
    advice = "Read some answers. Raise --kl-coef, or lower --lr."
    values, sums = log.values("kl"), log.values("kl/sequence")
    if values:
        now, before = median(values[-3:]), median(values[-23:-3] or values)
        if now > 1 or (len(values) > 23 and now > max(0.2, 10 * before)):
            first, peak = number(values[0]), number(max(values[-3:]))
            evidence = f"The KL to the starting model has reached {peak} nats a token, from {first}."
            yield Finding("kl_blow_up", if_settled(log, "kl"), evidence, advice, "07_kl")
    elif sums and median(sums[-3:]) > 50:
        now = max(sums[-3:])
        evidence = (
            f"The KL to the starting model, summed over an answer, has reached {number(now)} nats, from "
            f"{number(sums[0])}. That is over 1 nat a token, assuming that answers are under {now:,.0f} tokens long."
        )
        yield Finding("kl_blow_up", if_settled(log, "kl/sequence"), evidence, advice, "07_kl")


def components(log: Log) -> Findings:
    """A reward that hardly differs between answers adds hardly anything to their advantages."""
    rewards = log.rewards()
    if len(rewards) < 2 or not log.values("reward"):  # TRL's DPO logs other things under rewards/
        return
    for name, known in rewards.items():
        source, weight = known or ("", 1.0)
        evidence = _stuck(log, name, weight)
        if not evidence:
            continue
        mean = fmean(log.values(name))
        never_earned = mean == 0 and source != "repetition" and "penal" not in name
        assumed = []
        if never_earned:
            evidence += " It is never earned."
            assumed.append("it is not a penalty")
        if mean < -0.5:
            assumed.append("a value below 0 is not its best")
        if not known and any(log.values(f"{name}/std")):
            assumed.append("its weight is 1")
        if assumed:
            evidence += f" This assumes that {', and that '.join(assumed)}."
        level: Level = "alarm" if never_earned or mean < -0.5 else "note"
        advice = "Unless that is its best value, test it on an answer that should earn it, and give partial credit."
        yield Finding("reward_stuck", level, evidence, advice, "10_grpo")


def _stuck(log: Log, name: str, weight: float) -> str | None:
    """The evidence, if this reward neither moves nor differs between answers."""
    means, spreads = log.values(name), log.values(f"{name}/std")
    moved = trend(means)
    if not moved or not weight:
        return None
    if min(means) == max(means) and not any(spreads):  # older TRL logs no spread for a single reward
        return f"{name} is {number(means[0])} in every step, so it teaches nothing."
    if not spreads or abs(moved.late - moved.early) > 0.25 * fmean(spreads):
        return None
    spread, whole = abs(weight) * fmean(spreads), fmean(log.values("reward/std") or [0.0])
    if spread > 0.1 * whole:
        return None
    return (
        f"{name} is stuck near {number(fmean(means))}. Its weighted spread between answers is {number(spread)}, "
        f"against {number(whole)} for the whole reward, so it hardly reaches the advantages."
    )


def length(log: Log) -> Findings:
    grown, cut = trend(log.values("length")), trend(log.values("truncated"))
    if not grown or not grown.rose or grown.late <= 1.3 * fmean(log.values("length")[:3]):
        return
    if not log.values("reward") and log.values("teacher_kl"):  # the length is the teacher's choice
        return
    hits_limit = cut and cut.rose and cut.late > 0.2
    evidence = f"The mean length grew {grown}" + (", and ever more answers are cut off." if hits_limit else ".")
    advice = "Read the long ones: reasoning is welcome, and padding is not. See whether a reward pays for length."
    yield Finding("length_growth", "alarm" if hits_limit else "note", evidence, advice, "10_grpo")


RULES = (progress, held_out, above_validation, ties, truncation, entropy, kl, components, length)
