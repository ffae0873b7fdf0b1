"""Locate what a camera or an editor drew over a scene: bars, borders, timestamps and logos.

Images are (B, 3, H, W) in [0, 1]. No function reads a value back or has a data-dependent shape, so
all of them can be captured in a CUDA graph and exported.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVEL = 1 / 255
_MAX_BAR_FRACTION = 0.4
_SAMPLED_COLUMN_COUNT = 96
# A bar's innermost row is one color, except for text, logos and crossing bars.
_FLAT_QUANTILE = 0.7
_MAX_FLAT_DEVIATION = 8 * _LEVEL
# Two rows further in, most pixels have another color.
_STEP_QUANTILE = 0.25
_MIN_STEP = 3 * _LEVEL
# Timestamps and logos are looked for within this fraction of each side of the scene.
_MARGIN_FRACTION = 0.22
_MAX_STAMP_FRACTION = 0.15
# How far beyond the interior's range their values lie: a fraction of that range, plus a constant.
_RELATIVE_EXCESS = 0.5
_ABSOLUTE_EXCESS = 0.04


class SceneBox(NamedTuple):
    """The first and last row and column that no bar covers, each of shape (B, 1, 1, 1)."""

    top: Tensor
    bottom: Tensor
    left: Tensor
    right: Tensor

    def to_mask(self, images: Tensor, inset_fraction: float = 0) -> Tensor:
        """Return (B, 1, H, W) booleans: the box, less `inset_fraction` of it on each side."""
        rows, columns = _get_indices(images)
        row_inset = inset_fraction * (self.bottom - self.top)
        column_inset = inset_fraction * (self.right - self.left)
        in_rows = (rows >= self.top + row_inset) & (rows <= self.bottom - row_inset)
        return (
            in_rows & (columns >= self.left + column_inset) & (columns <= self.right - column_inset)
        )

    def reflect_scene(self, images: Tensor) -> Tensor:
        """Replace the bars with a reflection of the scene."""
        rows, columns = _get_indices(images)
        for axis, index, first, last in (
            (2, rows, self.top, self.bottom),
            (3, columns, self.left, self.right),
        ):
            reflected = 2 * index.maximum(first).minimum(last) - index
            images = images.gather(axis, reflected.maximum(first).minimum(last).expand_as(images))
        return images


class Overlays(NamedTuple):
    """`stamps` is true at timestamps and logos, and `scene` where there is no overlay at all.

    Both have shape (B, 1, H, W).
    """

    box: SceneBox
    stamps: Tensor
    scene: Tensor


def detect_overlays(images: Tensor) -> Overlays:
    box = find_scene_box(images)
    inside = box.to_mask(images)
    stamps = _detect_stamps(
        box.reflect_scene(images), inside, box.to_mask(images, _MARGIN_FRACTION)
    )
    return Overlays(box, stamps, inside & ~stamps)


def find_scene_box(images: Tensor) -> SceneBox:
    height, width = images.shape[-2:]
    top, bottom = _measure_bar_depths(images)
    left, right = _measure_bar_depths(images.transpose(2, 3))
    return SceneBox(top, height - 1 - bottom, left, width - 1 - right)


def _get_indices(images: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[-2:])
    return rows[:, None], columns


def _compute_row_quantile(values: Tensor, fraction: float) -> Tensor:
    index = int(fraction * (values.shape[-1] - 1))
    return values.sort(-1).values[..., index : index + 1]


def _measure_bar_depths(images: Tensor) -> tuple[Tensor, ...]:
    """Return how many rows the top and the bottom bar cover, with the row that blends into each."""
    row_count = max(int(_MAX_BAR_FRACTION * images.shape[2]), 3)
    sampled = images[..., :: max(images.shape[3] // _SAMPLED_COLUMN_COUNT, 1)]
    # (B, 3, side, row, column), with rows counted from the outside.
    strips = torch.stack([sampled[:, :, :row_count], sampled[:, :, -row_count:].flip(2)], dim=2)
    outer_rows, inner_rows = strips[..., :-2, :], strips[..., 2:, :]
    colors = _compute_row_quantile(outer_rows, 0.5)
    deviations = (outer_rows - colors).abs().amax(1)
    deviation = _compute_row_quantile(deviations, _FLAT_QUANTILE)
    step = _compute_row_quantile((inner_rows - colors).abs().amax(1), _STEP_QUANTILE)
    # JPEG's ringing in a bar grows with the step at its edge.
    tolerance = (0.1 * step + _LEVEL / 2).clamp_max(_MAX_FLAT_DEVIATION)
    depths = torch.arange(1, row_count - 1, device=images.device)[:, None]
    flat_fraction = (deviations < _MAX_FLAT_DEVIATION).float().mean(-1, keepdim=True).cumsum(
        -2
    ) / depths
    is_edge = (deviation < tolerance) & (step > _MIN_STEP) & (flat_fraction > 0.4)
    return (is_edge * (depths + 1)).amax(-2, keepdim=True).split(1, dim=1)


def _detect_stamps(images: Tensor, inside: Tensor, interior: Tensor) -> Tensor:
    """Find small areas near the sides that are far brighter, darker, more colorful or sharper than
    anything in the `interior`. Others change the image's statistics little."""
    brightness = images.mean(1, keepdim=True)
    local_mean = F.avg_pool2d(brightness, 3, 1, 1, count_include_pad=False)
    chroma = images[:, :1] - images[:, 2:], images[:, 1:2] - brightness
    features = torch.cat([brightness, *chroma, brightness - local_mean], dim=1)
    low = features.masked_fill(~interior, 1).amin((2, 3), keepdim=True)
    high = features.masked_fill(~interior, -1).amax((2, 3), keepdim=True)
    excess = _RELATIVE_EXCESS * (high - low) + _ABSOLUTE_EXCESS
    outliers = (
        ((features < low - excess) | (features > high + excess)).float().amax(1, keepdim=True)
    )
    outliers = outliers * inside
    is_small = outliers.mean((2, 3), keepdim=True) < _MAX_STAMP_FRACTION
    # Dilation covers the fainter strokes and the antialiased edges of the same stamp.
    radius = max(max(images.shape[-2:]) // 56, 1)
    for kernel, padding in (((2 * radius + 1, 1), (radius, 0)), ((1, 2 * radius + 1), (0, radius))):
        outliers = F.max_pool2d(outliers, kernel, 1, padding)
    return (outliers > 0) & is_small & ~interior
