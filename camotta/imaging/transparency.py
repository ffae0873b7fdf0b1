"""Alpha channels: invisible pixels are background, and their stored colors are never used."""

import numpy as np
import torch
from PIL import Image, ImageStat
from torch import Tensor

from camotta.imaging.memory import upload

Color = tuple[int, ...]

# Background removers leave an alpha of a few levels in the regions that they erase.
_MIN_VISIBLE_ALPHA = 8
_VISIBILITY_LUT = [0] * _MIN_VISIBLE_ALPHA + [255] * (256 - _MIN_VISIBLE_ALPHA)
# A rectangle fills its bounding box and an ellipse fills 0.79 of it; most objects fill less.
_MAX_CUTOUT_EXTENT = 0.7
BLACK: Color = (0, 0, 0)
# A probability of 0.002, which is 0 in an 8-bit mask.
BACKGROUND_LOGIT = -6.25


def get_visibility(image: Image.Image) -> Image.Image | None:
    """Return a mode "L" mask that is 0 at invisible pixels, or None if there are none."""
    if image.mode != "RGBA":
        return None
    visibility = image.getchannel("A").point(_VISIBILITY_LUT)
    return visibility if visibility.histogram()[0] else None


def flatten_alpha(image: Image.Image, fill_color: Color | None = None) -> Image.Image:
    """Composite an RGBA `image` over `fill_color`. An RGB image is returned unchanged.

    The default `fill_color` depends on the visible pixels only.
    """
    if image.mode != "RGBA":
        return image
    alpha = image.getchannel("A").point(lambda level: level * (level >= _MIN_VISIBLE_ALPHA))
    flattened = Image.new("RGB", image.size, fill_color or _select_fill_color(image, alpha))
    flattened.paste(image, mask=alpha)
    return flattened


def _select_fill_color(image: Image.Image, alpha: Image.Image) -> Color:
    """Return black around a cut-out object, and the mean visible color around a scene.

    A detector misses an object on its own mean color, and takes a black margin for an object edge.
    """
    if (box := alpha.getbbox()) is None:
        return BLACK
    statistics = ImageStat.Stat(image, alpha)
    extent = statistics.count[0] / ((box[2] - box[0]) * (box[3] - box[1]))
    return BLACK if extent < _MAX_CUTOUT_EXTENT else tuple(map(round, statistics.mean[:3]))


def fill_invisible_(maps: Tensor, visibility: Image.Image | None, value: float = 0) -> Tensor:
    """Set `maps`, of shape (..., H, W) and any resolution, to `value` at invisible pixels."""
    if visibility is None:
        return maps
    resized = visibility.resize((maps.shape[-1], maps.shape[-2]), Image.Resampling.BOX)
    return maps.masked_fill_(upload(torch.from_numpy(np.asarray(resized) == 0), maps.device), value)
