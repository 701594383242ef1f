"""Figures with 95% intervals, by resampling whole windows of text. Tokens in one window aren't independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orcasaq.artifact.evaluation import Interval

RESAMPLES = 1000
FEWEST_WINDOWS = 5  # A bootstrap of fewer says nothing.


@dataclass(frozen=True, eq=False)
class Estimate:
    """A figure, and what it comes to in each resample of the text.

    The draws depend only on the number of windows, so estimates from the same text are paired, and can be subtracted.
    """

    value: float
    resampled: np.ndarray  # [RESAMPLES]
    windows: int

    @property
    def interval(self) -> Interval:
        """None if the windows are too few, or all give the same figure. That is no proof that others would."""
        if self.windows < FEWEST_WINDOWS:
            return None
        low, high = np.percentile(self.resampled, [2.5, 97.5])
        if math.isclose(low, high, rel_tol=1e-6):
            return None
        return [float(low), float(high)]

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.resampled - other.resampled, self.windows)

    def __mul__(self, factor: float) -> Estimate:
        return Estimate(self.value * factor, self.resampled * factor, self.windows)

    def __truediv__(self, divisor: float) -> Estimate:
        return Estimate(self.value / divisor, self.resampled / divisor, self.windows)


def estimate_mean(windows: Sequence[np.ndarray]) -> Estimate:
    """The mean over tokens, from one array of values for each window."""
    sums = np.array([window.sum(dtype=np.float64) for window in windows])
    lengths = np.array([len(window) for window in windows])
    draws = _draws(len(windows))
    resampled = sums[draws].sum(1) / np.maximum(1, lengths[draws].sum(1))
    value = np.concatenate(windows).mean(dtype=np.float64)
    return Estimate(float(value), resampled, len(windows))


def estimate_percentile(windows: Sequence[np.ndarray], percent: float) -> Estimate:
    """A percentile over tokens, from one array of values for each window."""
    resampled = []
    for draw in _draws(len(windows)):
        tokens = np.concatenate([windows[number] for number in draw])
        resampled.append(np.percentile(tokens, percent))
    value = np.percentile(np.concatenate(windows), percent)
    return Estimate(float(value), np.array(resampled), len(windows))


def _draws(windows: int) -> np.ndarray:
    """Which windows each resample takes: [RESAMPLES, windows]."""
    return np.random.default_rng(0).integers(0, windows, (RESAMPLES, windows))
