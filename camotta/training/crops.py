"""Parts of labelled photos that hold no object, which stand in for a camera trap's empty frames."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

_CELLS = 48


def empty_box(truth: Image.Image, least: int = 160) -> tuple[float, float, float, float] | None:
    """The largest box of at most 3:2 that is clear of the objects, if it is `least` pixels high."""
    cells = truth.resize((_CELLS, _CELLS), Image.Resampling.BOX).filter(ImageFilter.MaxFilter(3))
    taken, (across, down) = np.asarray(cells) > 0, np.divide(truth.size, _CELLS)
    for rows in range(_CELLS, int(least / down), -1):
        for ratio in (1.5, 1.25, 1):
            if (columns := round(ratio * rows * down / across)) <= _CELLS:
                free = ~sliding_window_view(taken, (rows, columns)).any((2, 3))
                for top, left in np.argwhere(free):
                    return left * across, top * down, (left + columns) * across, (top + rows) * down
    return None
