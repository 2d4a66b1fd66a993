"""Which held-out figure is the user's measure, and how sure a figure is.

Every answer is checked against its gold answer, and the result is logged as accuracy. But a task with its own reward
may mean something else by "right". So that check leads only where it is one of the rewards.
"""

import math
import re
from collections.abc import Mapping, Sequence

NOT_A_REWARD = "built-in answer check (not your reward)"
Z = 1.96  # standard errors on each side of a 95% interval


def source_and_weight(spec: object) -> tuple[str, float]:
    """Of a reward, as a Config or config.json holds it. Its file may be gone, so this looks at nothing but the text."""
    source, _, weight = str(spec).rpartition("@")
    try:
        return source, float(weight)
    except ValueError:
        return str(spec), 1.0


def check_is_a_reward(specs: Sequence[object]) -> bool:
    """It is the default. A user's function is never named by a bare word, even if it is called `answer`."""
    for spec in specs:
        source, weight = source_and_weight(spec)
        if source in ("answer", "retool") and weight > 0:
            return True
    return not specs


def wilson(share: float, count: float, error: float | None = None) -> tuple[float, float]:
    """Wilson's 95% interval. Unlike share ± 1.96 errors, it stays within 0 and 1, and has a width at both ends.

    The standard `error` narrows it where single problems lie between 0 and 1, as with several samples of each.
    """
    squared_deviations = count * share * (1 - share) if error is None else error**2 * count * (count - 1)
    centre = (count * share + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(squared_deviations + Z**2 / 4) / (count + Z**2)
    return max(0.0, min(centre - reach, share)), min(1.0, max(centre + reach, share))


def interval(figures: Mapping[str, float], name: str) -> tuple[float, float] | None:
    """For a share of right answers in one of our evaluations. A reward has no known range, and so gets none."""
    is_share = re.fullmatch(r"((?:eval/)?(?:tasks/[^/]+/)?)(\w*accuracy|(mean|pass|maj|worst)@\d+)", name)
    prefix = is_share[1] if is_share else ""
    problems = figures.get(f"{prefix}accuracy/problems", figures.get(f"{prefix}problems"))
    if not problems or not is_share or not 0 <= figures[name] <= 1:
        return None
    return wilson(figures[name], problems, figures.get(f"{name}/se"))


def uncertainty(figures: Mapping[str, float], name: str) -> str:
    """What to print after a figure. An error of 0 is left out: it only says that these problems all scored alike."""
    bounds = interval(figures, name)
    if bounds:
        return f" (95%: {bounds[0]:.1%} to {bounds[1]:.1%})"
    error = figures.get(f"{name}/se") or 0.0
    return f" (standard error {error:.2g})" if error > 1e-9 else ""
