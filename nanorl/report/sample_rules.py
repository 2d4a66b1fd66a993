"""Do the samples still carry a signal? They may be tied, cut off, all alike, or far from where they began."""

from statistics import fmean, median

from nanorl.losses.built_in import BUILT_IN
from nanorl.report.evidence import (
    FEWEST_STEPS,
    Finding,
    Findings,
    Level,
    if_settled,
    lately,
    number,
    recent,
    share_tied,
    span,
    success,
    trend,
    when,
)
from nanorl.report.learning_rules import SOLVED, is_stalled, largest_gain
from nanorl.report.logs import Log

AGAINST_TIES = "Try a larger --group-size, a stronger model, easier problems, or a reward with partial credit."


def ties(log: Log) -> Findings:
    if lately(log, "unscored") == 1:
        evidence = f"In {when(log, 'unscored')}, every reward returned None for every row."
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

    evidence = f"In {when(log, 'tied_groups', 'reward/std', 'reward/max')}, {tied:.0%} of groups are tied"
    evidence += " and carry no signal."
    if log.source == "nanorl" and not algorithm:  # a report never imports a user's algorithm
        evidence += " This assumes that the algorithm compares the answers in a group."
    solved, moved = success(log), trend(log.points("reward"))
    level = "note" if moved and moved.late - moved.early > moved.error else _if_lasting(log, "reward", tied)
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


def _if_lasting(log: Log, metric: str, share: float) -> Level:
    """A model gets 20 steps to learn its way out of a bad start, unless no answer is left to learn from."""
    return if_settled(log, metric, steps=3 if share >= 0.99 else 20)


def truncation(log: Log) -> Findings:
    metric = "out_of_tokens" if log.values("out_of_tokens") else "truncated"  # an environment has its own limits
    shares, last = log.points(metric), lately(log, metric)
    if last is None or last < 0.1:
        return
    moved = trend(shares)
    if abs(fmean(shares.values()) - last) >= 0.02:  # the whole run's mean would mislead
        shares = recent(log, metric)
    share = fmean(shares.values())
    limit = log.settings.get("max_new_tokens") or max(log.values("length/max"), default=None)
    where = f"the {limit:,.0f}-token limit" if limit else "the limit"
    evidence = f"{share:.0%} of answers are cut off at {where} in {span(shares)}."
    if not log.values("reward") and log.values("teacher_kl"):
        advice = "The student then learns only how answers begin. To teach it the rest, raise --max-new-tokens."
        yield Finding("truncation", "note", evidence, advice, "11_dapo")
        return
    advice = "The limit is then part of the reward. Unless they should learn to be brief, raise --max-new-tokens"
    advice += " or --max-turns." if log.values("tools/used") else "."
    is_mild = share <= 0.5 or (moved and moved.early - moved.late > moved.error)
    yield Finding("truncation", "note" if is_mild else _if_lasting(log, metric, share), evidence, advice, "11_dapo")


def entropy(log: Log) -> Findings:
    values, solved = log.values("entropy"), success(log)
    if not values or not log.values("reward"):
        return
    start, end = fmean(values[:3]), lately(log, "entropy") or 0.0
    last = when(log, "entropy")
    advice = "Lower --lr, or keep exploring with --entropy-coef."
    if len(values) >= FEWEST_STEPS and end < start / 4:
        first = span(list(log.points("entropy"))[:3])
        evidence = f"Entropy fell from {number(start)} ({first}) to {number(end)} nats a token ({last})."
        evidence += f" Meanwhile, {solved.words}." if solved else ""
        rewards = list(log.points("reward").items())
        moved = trend(dict(rewards[len(rewards) // 2 :]))
        if solved and solved.share >= SOLVED:
            yield Finding("entropy_fell", "fine", f"{evidence} That is usual for a solved task.", "Nothing.", "11_dapo")
        elif solved and len(values) >= 30 and end <= start / 10 and moved and is_stalled(log, moved):
            evidence += f" Reward went {moved}. {largest_gain(moved)}"
            yield Finding("entropy_collapse", "alarm", evidence, advice, "11_dapo")
        else:
            advice = "If reward stalls before the task is solved, lower --lr, or keep exploring with --entropy-coef."
            yield Finding("entropy_fell", "note", evidence, advice, "11_dapo")
    elif end < 0.1:
        evidence = f"Entropy is {number(end)} nats a token in {last}."
        yield Finding("entropy_low", "note", evidence, "See whether the answers in a group still differ.", "11_dapo")


def kl(log: Log) -> Findings:
    metric = "kl" if log.values("kl") else "kl/sequence"
    values, steps = log.values(metric), list(log.points(metric))
    if not values or log.ranks_pairs():  # pairs are not sampled from the policy, so their figure is no KL
        return
    peak, step = max(zip(values[-3:], steps[-3:], strict=True))
    reached = f"{number(peak)} nats {'a token' if metric == 'kl' else 'an answer'} in step {step}"
    evidence = f"The KL to the starting model is {reached}, from {number(values[0])} in step {steps[0]}."
    if metric == "kl":
        # One rare token can make k3 huge. The sum over an answer is k1, which is steadier, and must agree.
        lengths = log.points("length")
        k1 = [total / lengths[step] for step, total in log.points("kl/sequence").items() if lengths.get(step)]
        is_large = _has_blown_up(values) and _has_blown_up(k1 or values)
    else:
        is_large = median(values[-3:]) > 50
        evidence += f" That is over 1 nat a token, assuming that answers are under {peak:,.0f} tokens long."
    if is_large:
        advice = "Read some answers. Raise --kl-coef, or lower --lr."
        yield Finding("kl_blow_up", if_settled(log, metric), evidence, advice, "07_kl")


def _has_blown_up(per_token: list[float]) -> bool:
    now = median(per_token[-3:])
    return now > 1 or (len(per_token) > 23 and now > max(0.2, 10 * median(per_token[-23:-3])))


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
            evidence += " It is never earned in those steps."
            assumed.append("it is not a penalty")
        if mean < -0.5:
            assumed.append("a value below 0 is not its best")
        if not known and any(log.values(f"{name}/std")):
            assumed.append("its weight is 1")
        if assumed:
            evidence += f" This assumes that {', and that '.join(assumed)}."
        level: Level = "alarm" if never_earned or mean < -0.5 else "note"
        advice = "Unless that is its best value, test it on an answer that should earn it, and give partial credit."
        yield Finding("reward_stuck", level, evidence, advice, "10_grpo", subject=name)


def _stuck(log: Log, name: str, weight: float) -> str | None:
    """The evidence, if this reward neither moves nor differs between answers."""
    means, spreads = log.values(name), log.values(f"{name}/std")
    moved = trend(log.points(name))
    if not moved or not weight:
        return None
    if min(means) == max(means) and not any(spreads):  # older TRL logs no spread for a single reward
        return f"{name} is {number(means[0])} in each of {span(moved.steps)}."
    if not spreads or abs(moved.late - moved.early) > 0.25 * fmean(spreads):
        return None
    spread, whole = abs(weight) * fmean(spreads), fmean(log.values("reward/std") or [0.0])
    if spread > 0.1 * whole:
        return None
    return (
        f"{name} is stuck near {number(fmean(means))} in {span(moved.steps)}. Its weighted spread between answers is "
        f"{number(spread)}, against {number(whole)} for the whole reward, so it hardly reaches the advantages."
    )


def length(log: Log) -> Findings:
    grown, cut = trend(log.points("length")), trend(log.points("truncated"))
    if not grown or not grown.rose or grown.late <= 1.3 * fmean(log.values("length")[:3]):
        return
    if not log.values("reward") and log.values("teacher_kl"):  # the length is the teacher's choice
        return
    hits_limit = cut and cut.rose and cut.late > 0.2
    evidence = f"The mean length, in tokens, grew {grown}."
    if cut and hits_limit:
        evidence += f" The share of answers that are cut off grew from {cut.early:.0%} to {cut.late:.0%}."
    advice = "Read the long ones: reasoning is welcome, and padding is not. See whether a reward pays for length."
    yield Finding("length_growth", "alarm" if hits_limit else "note", evidence, advice, "10_grpo")


RULES = (ties, truncation, entropy, kl, components, length)
