"""Tell the object from the background in one channel of numbers: labels, or shades of grey."""

import numpy as np

from camotta.imaging.memory import strips

_WHITES = (255, 65535)
# Up to here a value is a number, not a shade that anyone could see on black.
DARK = 32
# PySODMetrics counts 128 of 255 as background.
HALF = 128.5 / 255


def foreground(values: np.ndarray, grey: bool = True) -> np.ndarray:
    """The object in an (H, W) array of uint8 or uint16 in which the background is lowest.

    Unless `grey`, the values are the strengths of colours, of which a weak one is an object too.
    """
    low, top = int(values.min()), int(values.max())
    if low == top:
        return values > 0
    if not ((values > low) & (values < top)).any():
        return values == top
    counts, flat = _histograms(values)
    if _are_labels(values, counts, flat, grey):
        # White beside a numbering from 1, or drawn around the objects, means "not labelled".
        void = top in _WHITES and (_is_numbering(np.flatnonzero(counts)) or _is_ringed(values))
        return (values > low) & (values < top) if void else values > low
    # An object that is darker than the rest has a half-way point of its own.
    dim, bright = (low + int((top - low) * share) for share in (0.2, 0.8))
    plateaus = dim + np.flatnonzero(flat[dim:bright] > 0.02 * counts[dim:].sum())
    if len(plateaus) and not (grey and _is_fenced(values < dim, values > bright)):
        top = int(plateaus[0])
    return values > int(low + (top - low) * HALF)


def border(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def surrounds(region: np.ndarray) -> bool:
    """Whether a boolean region holds every corner, and nearly all of the border."""
    return bool(region[[0, 0, -1, -1], [0, -1, 0, -1]].all() and border(region).mean() > 0.9)


def outline(region: np.ndarray) -> np.ndarray:
    """The pixels of a boolean region that lie beside one outside it."""
    padded = np.pad(region, 1, "edge")
    return region & ~(padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2])


def _are_labels(values: np.ndarray, counts: np.ndarray, flat: np.ndarray, grey: bool) -> bool:
    """Labels fill areas. The greys of anti-aliasing, blur and JPEG lie in lines and specks."""
    levels = np.flatnonzero(counts)
    low, between, top = int(levels[0]), levels[1:-1], int(levels[-1])
    if top <= DARK or (_is_numbering(levels) and _is_ringed(values)):
        return True
    area, edge = values.size - counts[low], values[outline(values > low)]
    step = (top - low) / 8
    if np.median(flat[between] / counts[between]) < 0.5:
        # Labels too fine for that have a hard edge, and no white interior as a soft mask has.
        numbered = len(levels) == top + 1 < 250 and edge.max() > top - step
        hard = numbered or (np.median(edge) > low + step and len(edge) < area / 3)
        return hard and flat[top - int(step) :].sum() < area / 20
    if len(between) > DARK and edge.max() < low + step:
        # A wide blur makes a band of each grey, but only the darkest meet the background.
        return False
    # A trimap's grey is no object, and neither are the greys of an enlarged soft edge.
    shades = grey and top in _WHITES and not _is_numbering(levels)
    return not (shades and _is_fenced(values == low, values == top))


def _is_numbering(levels: np.ndarray) -> bool:
    """Whether the levels below the highest are small or consecutive numbers, apart from it."""
    return levels[-2] <= min(max(DARK, levels[-1] / 8, 1.25 * len(levels)), levels[-1] - 2)


def _is_ringed(values: np.ndarray) -> bool:
    """Whether the highest value is a line between the background and the other values."""
    ground, ring = values == values.min(), values == values.max()
    rest = ~(ground | ring)
    return _contact(ring, rest) > max(4 * _contact(rest, ground), _contact(ring, ground) / 3)


def _is_fenced(ground: np.ndarray, white: np.ndarray) -> bool:
    """Whether the rest is a band that follows the white, and parts it from the background."""
    rest = ~(ground | white)
    return _contact(white, rest) > max(2 * _contact(white, ground), _contact(rest, ground) / 2)


def _contact(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the edge that two boolean regions share."""
    return sum(
        int(np.count_nonzero(x[1:] & y[:-1]) + np.count_nonzero(x[:, 1:] & y[:, :-1]))
        for x, y in ((a, b), (b, a))
    )


def _histograms(values: np.ndarray) -> np.ndarray:
    """For each value, how many pixels have it, and how many of those lie in a flat 2x2 block."""
    same = values[1:] == values[:-1]
    block = np.pad(same[:, 1:] & same[:, :-1] & (values[1:, 1:] == values[1:, :-1]), 1)
    flat = block[1:, 1:] | block[1:, :-1] | block[:-1, 1:] | block[:-1, :-1]
    totals = np.zeros((2, int(values.max()) + 1), int)
    # In strips, because `bincount` makes a 64-bit copy.
    for rows in strips(values.shape):
        totals[0] += np.bincount(values[rows].ravel(), minlength=totals.shape[1])
        totals[1] += np.bincount(values[rows][flat[rows]], minlength=totals.shape[1])
    return totals
