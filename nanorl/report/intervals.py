"""t-tests: how far the mean of a few seeds may lie from the mean of all possible seeds."""

import math
import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # the 95% confidence interval, which needs two values or more
    p_value: float  # if the true mean were 0, the chance of a mean at least this far from it


def mean_of(values: Sequence[float], minus: Sequence[float] = ()) -> Estimate:
    """By Student's test. With `minus`, it is the difference between two unpaired means, by Welch's test."""
    from scipy import stats  # type: ignore[import-untyped]  # only here: it is slow to import, and training needs none

    with warnings.catch_warnings(action="ignore"):  # scipy warns if all values are equal, as when every seed gets 100%
        test = stats.ttest_ind(values, minus, equal_var=False) if minus else stats.ttest_1samp(values, 0)
        low, high = test.confidence_interval()
    interval = None if math.isnan(low) else (float(low), float(high))
    p_value = 1.0 if math.isnan(test.pvalue) else float(test.pvalue)
    return Estimate(fmean(values) - fmean(minus or [0]), interval, p_value)
