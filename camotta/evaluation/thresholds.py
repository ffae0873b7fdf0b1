"""The measures that threshold a map, all of which follow from its two histograms.

So those are what a results folder keeps. Tests hold the measures equal to PySODMetrics'.
"""

from typing import NamedTuple

import numpy as np

from camotta.imaging.memory import strips

_EPSILON = np.spacing(1)
# The field's β², which weighs precision over recall.
_BETA_SQUARED = 0.3


class Curves(NamedTuple):
    """Each has a value for each threshold, from 0 to 255."""

    precision: list[float]
    recall: list[float]
    f: list[float]
    e: list[float]


def histograms(prediction: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """How many pixels of a uint8 map have each level, outside the object and inside: (2, 256)."""
    codes = (256 * truth[rows] + prediction[rows] for rows in strips(truth.shape))
    return np.sum([np.bincount(each.ravel(), minlength=512) for each in codes], 0).reshape(2, 256)


def stretched(counts: np.ndarray) -> np.ndarray:
    """The value of each of the 256 levels, once the map is stretched to fill [0, 1]."""
    levels = np.arange(256) / 255
    low, high = levels[counts.any(0)][[0, -1]]
    return (levels - low) / (high - low) if high > low else levels


def curves(counts: np.ndarray) -> np.ndarray:
    """The fields of `Curves` for one map, (4, 256)."""
    steps = (stretched(counts) * 255).astype(int)
    return _from_level(counts, np.searchsorted(steps, np.arange(256)))


def adaptive(counts: np.ndarray) -> np.ndarray:
    """The same four at the threshold of twice the map's mean."""
    levels = stretched(counts)
    threshold = min(2 * (counts.sum(0) @ levels) / counts.sum(), 1)
    return _from_level(counts, np.searchsorted(levels, [threshold]))[:, 0]


def _from_level(counts: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """The four measures if the levels from each of `lowest` up are marked."""
    totals = counts.sum(1, keepdims=True)
    marked = totals - np.pad(counts.cumsum(1), ((0, 0), (1, 0)))[:, lowest]
    precision, recall = marked[1] / np.maximum(marked.sum(0), 1), marked[1] / max(totals[1, 0], 1)
    scale = np.where(marked[1], _BETA_SQUARED * precision + recall, 1)
    f = (1 + _BETA_SQUARED) * precision * recall / scale
    return np.stack([precision, recall, f, _alignment(np.stack([totals - marked, marked]))])


def _alignment(cells: np.ndarray) -> np.ndarray:
    """The E-measure (Fan et al., IJCAI 2018), from the pixels by answer, truth and threshold."""
    size = cells[..., 0].sum()
    share = cells[:, 1, 0].sum() / size
    if share in (0, 1):
        total = cells[int(share), int(share)]
    else:
        ours = np.arange(2)[:, None, None] - cells[1].sum(0) / size
        theirs = np.arange(2)[:, None] - share
        alignment = 2 * ours * theirs / (ours**2 + theirs**2 + _EPSILON)
        total = (cells * (alignment + 1) ** 2 / 4).sum((0, 1))
    return total / (size - 1 + _EPSILON)
