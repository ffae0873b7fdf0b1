"""Convert any detector's output map to logits. The scale follows from the map's type."""

import os
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camotta.imaging import masks

# Half of one 8-bit level, which bounds the logits of black and white pixels.
_MIN_PROBABILITY = 0.5 / 255
# How far bicubic resizing can take probabilities out of [0, 1].
_OVERSHOOT = 0.3
# Fractional values below this could be logits as well as 8-bit levels.
_MIN_FRACTIONAL_LEVEL = 64
_FULL_SCALES = {torch.uint8: 255, torch.uint16: 65535}


def load_logits(source: Any) -> Tensor:
    """Return a path, Pillow image, array or tensor as float32 logits of shape (1, 1, H, W)."""
    is_image = isinstance(source, str | os.PathLike | Image.Image)
    values = _to_2d_tensor(np.asarray(masks.decode_probability_map(source)) if is_image else source)
    full_scale = _FULL_SCALES.get(values.dtype)
    values = values.float()
    if not values.isfinite().all():
        raise ValueError("The map has NaN or infinite values; replace them with nan_to_num.")
    minimum, maximum = (float(bound) for bound in values.aminmax())
    if full_scale and maximum == 1:
        if is_image:
            warnings.warn(
                f"The map's largest value is 1 of {full_scale}, so it has no foreground. If it is "
                f"a binary mask, save it with {full_scale} for the object, or pass it as an array.",
                stacklevel=2,
            )
        else:
            # An integer array of zeros and ones is a binary mask.
            full_scale = 1
    if full_scale is None:
        if minimum < -_OVERSHOOT * max(maximum, 1) or (
            minimum < 0 and 1 + _OVERSHOOT < maximum < _MIN_FRACTIONAL_LEVEL
        ):
            return values[None, None].clone()
        full_scale = _get_untyped_full_scale(values, minimum, maximum)
    return (values / full_scale).logit(_MIN_PROBABILITY)[None, None]


def _to_2d_tensor(source: Any) -> Tensor:
    if isinstance(source, np.ndarray):
        is_unsigned = source.dtype.kind == "u" and source.itemsize <= 2
        source = torch.from_numpy(
            np.array(source, source.dtype.name if is_unsigned else np.float32)
        )
    if not isinstance(source, Tensor):
        raise TypeError(
            f"A map is a path, a Pillow image, an array or a tensor, not a {type(source).__name__}."
        )
    values = source.detach().squeeze()
    # OpenCV reads a grayscale file as three equal channels.
    if values.ndim == 3 and values.shape[2] == 3 and not values.float().diff().any():
        values = values[..., 0]
    if values.ndim != 2 or not values.numel():
        raise ValueError(
            f"A photo's map has one channel, the foreground's; got shape {tuple(source.shape)}."
        )
    return values


def _get_untyped_full_scale(values: Tensor, minimum: float, maximum: float) -> int:
    """Floats and signed integers hold probabilities, or 8-bit levels if they cannot be those."""
    if maximum <= 1 + _OVERSHOOT:
        return 1
    could_be_levels = maximum >= _MIN_FRACTIONAL_LEVEL or bool((values == values.round()).all())
    if could_be_levels and maximum <= 255 * (1 + _OVERSHOOT):
        return 255
    raise ValueError(
        f"The map runs from {minimum:.3g} to {maximum:.3g}, which fits neither probabilities nor "
        "grey levels up to 255 nor logits. Scale it to [0, 1]."
    )
