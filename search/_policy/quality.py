"""Predicts one optimizer's score at other batches and lengths, and says what a score is worth.

Scores are on the scale of `Ranking.scaled`, where 0.01 is a small difference.
"""

import math
from collections.abc import Mapping
from itertools import product
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from search._policy.verdict import DEVIATION_OF_DIFFERENCE, USUAL_DEVIATION

# A score falls with fewer images, as 1/√length, and with fewer updates, as batch/length. On HIT-UAV the two weights are
# about 0.1 and 0.005. Each pair of these is equally likely at first, so a recipe may as well lose nothing by either.
_WEIGHTS = np.array(list(product(np.geomspace(0.003, 0.3, 16), np.geomspace(0.0002, 0.03, 16))))
# The first look at the reruns confirms a finalist about half of the time if it passes by two deviations, and the later
# looks cost several runs of the baseline. So this is centred between barely passing and that.
_HOLDS_UP = NormalDist(USUAL_DEVIATION, DEVIATION_OF_DIFFERENCE)
# If a finalist fails, the next one keeps most of a large gain. So at most this factor of the gain is at risk.
_MOST_AT_RISK = 4
_NOISE = np.array([NormalDist().inv_cdf((index + 0.5) / 15) for index in range(15)])
_MARGINS = np.linspace(0, 6 * USUAL_DEVIATION, 25)

Point = tuple[float, float]
"""A trial's batch and its length, each as a multiple of the baseline's."""


def worth(gain: float, margin: float) -> float:
    """Returns the logarithm of a trial's gain, less what is expected to be lost if its reruns do not bear it out.

    `margin` is how far its score in the search lay above the needed one.
    """
    at_risk = math.log(min(max(gain, 1), _MOST_AT_RISK))
    return math.log(gain) - at_risk * (1 - _HOLDS_UP.cdf(margin))


class QualityModel:
    """Holds a curve of the score for each pair of weights, and how probable the trials so far make that curve."""

    def __init__(self, scores: Mapping[Point, float]) -> None:
        """`scores` must not be empty."""
        tops = np.array([score + _loss(point) for point, score in scores.items()])
        self._top = tops.mean(axis=0)
        """Each curve's score without any loss."""
        misfit = ((tops - self._top) ** 2).sum(axis=0) / (2 * USUAL_DEVIATION**2)
        likelihood = np.exp(misfit.min() - misfit)
        self._probability = likelihood / likelihood.sum()
        self._noise = _NOISE * USUAL_DEVIATION * math.sqrt(1 + 1 / len(scores))

    def improvement(self, point: Point, gain: float, needed: float, best: float) -> float:
        """Returns by how much a trial at `point` is expected to raise `best`, the highest `worth` so far."""
        margins = (self._top - _loss(point) - needed)[:, None] + self._noise
        raised = [max(0, worth(gain, margin) - best) for margin in _MARGINS]
        return float(self._probability @ np.interp(margins, _MARGINS, raised, left=0).mean(axis=1))


def _loss(point: Point) -> NDArray[np.float64]:
    batch, length = point
    return _WEIGHTS @ np.array([length**-0.5, batch / length])
