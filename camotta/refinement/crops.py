"""Choose the zoomed crops in which the learned refiner looks at the detector's objects."""

import math

from torch import Tensor

from camotta.imaging.pictures import Picture
from camotta.imaging.summaries import Summary
from camotta.imaging.windows import Window
from camotta.refinement.components import dilate_map, label_components

_MAX_CROP_COUNT = 3
# An object below this fraction of the largest one's area gets no crop of its own.
_MIN_RELATIVE_AREA = 0.1
# Objects share one crop if it has at most this many times the area of the largest one's crop.
_MAX_SHARED_AREA = 2.5
_MARGIN = 1.3
_STRETCH = 0.5
_MIN_SIDE_FRACTION = 0.2
# A crop with fewer pixels a side would differ from the whole view mostly in its blur.
_MIN_SIDE = 96


def select_object_windows(picture: Picture, summary: Summary) -> list[Window]:
    """Flipped windows around the largest objects of a map that has foreground, largest first."""
    cells = summary.cells
    # Parts that are a few cells apart belong to one object.
    labels = label_components(dilate_map(cells.sign().float()[None, None], 1))[0, 0]
    areas = cells.new_zeros(cells.numel() + 1).index_add_(0, labels.flatten(), cells.flatten())
    areas, indices = areas.topk(_MAX_CROP_COUNT)
    objects = [
        (labels == index) * cells for index in indices[areas >= _MIN_RELATIVE_AREA * areas[0]]
    ]
    windows = [_enclose_cells(picture, object_cells) for object_cells in objects]
    shared = _enclose_cells(picture, sum(objects[1:], objects[0]))
    is_compact = math.prod(shared.extent) <= _MAX_SHARED_AREA * math.prod(windows[0].extent)
    return [shared] if is_compact else windows


def _enclose_cells(picture: Picture, cells: Tensor) -> Window:
    spans = []
    for axis, side in enumerate(picture.size):
        indices, count = cells.nonzero()[:, axis], cells.shape[axis]
        first, last = int(indices.min()), int(indices.max())
        spans.append(slice(first * side // count, math.ceil((last + 1) * side / count)))
    min_fraction = max(_MIN_SIDE_FRACTION, _MIN_SIDE / max(picture.resolution))
    # Flipped, so that the encoder's errors differ from those in the whole view.
    window = Window(picture.size, spans[0], spans[1], mirrored=True)
    return window.widened(_MARGIN, min_fraction, _STRETCH)
