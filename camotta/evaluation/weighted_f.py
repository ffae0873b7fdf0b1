"""The weighted F-measure (Margolin et al., CVPR 2014), in a few bytes a pixel.

PySODMetrics takes about 90, which a large photo cannot afford. Tests hold the two equal.
"""

import numpy as np

from camotta.imaging.memory import strips

_EPSILON = np.spacing(1)
# The Gaussian, and the distance over which an error's weight nears its most.
_SIGMA, _RADIUS, _HALF_DISTANCE = 5, 3, 5
# Further than this from the object, that weight is within 1e-7 of its most.
_REACH = 120


def weighted_f(prediction: np.ndarray, truth: np.ndarray, levels: np.ndarray) -> float:
    """Takes a uint8 map, a boolean mask, and the value in [0, 1] of each of the 256 levels."""
    if not (area := np.count_nonzero(truth)):
        return 0
    parts = (_weighted_errors(prediction, truth, levels, rows) for rows in strips(truth.shape, 2))
    missed, extra = np.sum([*parts], 0)
    recall, precision = 1 - missed / area, (area - missed) / (area - missed + extra + _EPSILON)
    return 2 * recall * precision / (recall + precision + _EPSILON)


def _weighted_errors(
    prediction: np.ndarray, truth: np.ndarray, levels: np.ndarray, rows: slice
) -> tuple[float, float]:
    """The error in those rows inside the object, and outside it."""
    from scipy import ndimage

    inside, values, near = truth[rows], levels[prediction[rows]], _widened(rows, _REACH)
    if not truth[near].any():
        return 0, 2 * values.sum()
    nearest = ndimage.distance_transform_edt(
        ~truth[near], return_distances=False, return_indices=True
    )
    own = slice(rows.start - near.start, rows.stop - near.start)
    places = np.ogrid[own, : truth.shape[1]]
    distance = np.hypot(nearest[0, own] - places[0], nearest[1, own] - places[1])
    extra = (values * (2 - np.exp2(-distance / _HALF_DISTANCE)))[~inside].sum()
    # Each pixel takes the error of the object's nearest, and an error may be smoothed down.
    around = _widened(own, _RADIUS)
    errors = 1 - levels[prediction[near][nearest[0, around], nearest[1, around]]]
    smooth = ndimage.gaussian_filter(errors, _SIGMA, mode="constant", radius=_RADIUS)
    lesser = np.minimum(errors, smooth)[own.start - around.start : own.stop - around.start]
    return lesser[inside].sum(), extra


def _widened(rows: slice, margin: int) -> slice:
    return slice(max(rows.start - margin, 0), rows.stop + margin)
