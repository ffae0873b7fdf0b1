"""The S-measure (Fan et al., ICCV 2017).

It makes no copy of a whole map, unlike that of PySODMetrics. A test holds the two equal.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from camotta.imaging.memory import strips

_EPSILON = np.spacing(1)
# Goes through a region of the map and of the mask, strip by strip, each time that it is called.
_Region = Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]


def s_measure(prediction: np.ndarray, truth: np.ndarray, levels: np.ndarray | None = None) -> float:
    """Compare an (H, W) map in [0, 1], or of indices into `levels`, with a boolean mask."""

    def region(rows: slice, columns: slice) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for strip in strips(truth[rows].shape):
            values = prediction[rows][strip] if levels is None else levels[prediction[rows][strip]]
            yield values[:, columns], truth[rows][strip, columns]

    share, whole = truth.mean(), partial(region, slice(None), slice(None))
    if share in (0, 1):
        return float(1 - abs(share - sum(values.sum() for values, _ in whole()) / truth.size))
    lines = truth.sum(1), truth.sum(0)
    row, column = (round(np.arange(len(line)) @ line / line.sum()) + 1 for line in lines)
    objects = share * _evenness(whole, True) + (1 - share) * _evenness(whole, False)
    regions = sum(
        truth[rows, columns].size * _similarity(partial(region, rows, columns))
        for rows in (slice(row), slice(row, None))
        for columns in (slice(column), slice(column, None))
        # An object centred in the last row or column leaves quadrants empty.
        if truth[rows, columns].size
    )
    return max(0.0, float(objects + regions / truth.size) / 2)


def _evenness(region: _Region, side: bool) -> float:
    """How high and how uniform the belief in `side` is where the mask has it."""
    beliefs = (values[inside] if side else 1 - values[~inside] for values, inside in region())
    count, total, squares = np.sum([(len(v), v.sum(), (v * v).sum()) for v in beliefs], 0)
    mean, variance = total / count, max(squares - total**2 / count, 0) / max(count - 1, 1)
    return 2 * mean / (mean**2 + 1 + variance**0.5 + _EPSILON)


def _similarity(region: _Region) -> float:
    count, *totals = np.sum([(a.size, a.sum(), b.sum()) for a, b in region()], 0)
    x, y = (total / count for total in totals)
    centred = ((values - x, inside - y) for values, inside in region())
    sums = np.sum([((a * b).sum(), (a * a + b * b).sum()) for a, b in centred], 0)
    covariance, variances = sums / max(count - 1, 1)
    agreement, scale = 4 * x * y * covariance, (x**2 + y**2) * variances
    return agreement / (scale + _EPSILON) if agreement else float(scale == 0)
