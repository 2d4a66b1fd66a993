"""Student's t distribution: how far the mean of a few seeds may lie from the mean of all possible seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Estimate(NamedTuple):
    mean: float
    error: float  # its standard error, or NaN if there is only one value
    degrees: float  # of freedom

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval."""
        if math.isnan(self.error):
            return None
        angles, mass = _mass_within(self.degrees)
        reach = self.error * math.sqrt(self.degrees) * math.tan(np.interp(0.95, mass, angles))
        return self.mean - reach, self.mean + reach

    @property
    def p_value(self) -> float:
        """If the true mean were 0, the chance of a mean at least this far from it."""
        angle = math.atan2(abs(self.mean), self.error * math.sqrt(self.degrees))
        return 1 - float(np.interp(angle, *_mass_within(self.degrees)))


def mean_of(values: Sequence[float]) -> Estimate:
    error = math.sqrt(variance(values) / len(values)) if len(values) > 1 else math.nan
    return Estimate(fmean(values), error, len(values) - 1)


def unpaired_difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Welch's method, which lets the two have different variances."""
    a, b = mean_of(values), mean_of(baseline)
    error = math.hypot(a.error, b.error)
    degrees = error**4 / (a.error**4 / a.degrees + b.error**4 / b.degrees) if error > 0 else 1
    return Estimate(a.mean - b.mean, error, degrees)


def _mass_within(degrees: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """P(|T| < t), for t = sqrt(degrees) tan(angle). The angle's density is proportional to cos^(degrees - 1)."""
    angles = np.linspace(0, math.pi / 2, 4001)
    middles = (angles[:-1] + angles[1:]) / 2
    mass = np.append(0, np.cumsum(np.cos(middles) ** (degrees - 1)))
    return angles, mass / mass[-1]
