"""Repair of exposure, contrast and colour cast, which need no learning."""

import torch
from torch import Tensor

from camotta.imaging.filters import thumbnail

# Round figures for well-exposed photos; an image within `_TOLERANCE` of them is left alone.
_BRIGHTNESS, _SPREAD, _TOLERANCE = 0.35, 0.15, 1.6
# Beyond this gain an 8-bit image holds only rounding steps.
_MAX_GAIN = 25
# Fog is brighter than this, and water's green or blue exceeds its red by more than foliage's does.
_BRIGHTEST, _USUAL_CAST = 0.5, 0.1


def repair_tone(images: Tensor, scene: Tensor | None = None) -> Tensor:
    """Brighten dark (B, 3, H, W) images and stretch flat ones, as far as their extremes allow.

    Only the pixels at which the (B, 1, H, W) boolean `scene` is true determine the correction.
    """
    # Statistics come from a thumbnail, so that noise does not pass for contrast.
    small = thumbnail(images, 56)
    if scene is None:
        valid = torch.ones_like(small[:, :1], dtype=torch.bool)
    else:
        valid = thumbnail((~scene).to(images.dtype), 56) == 0
    means = compute_masked_mean(small, valid)
    brightness = means.mean(1, keepdim=True)
    variances = compute_masked_mean((small - means).square(), valid)
    spread = variances.mean(1, keepdim=True).sqrt()
    ordered = (small - means).masked_fill(~valid, 2).flatten(1).sort(1).values
    value_count = 3 * valid.flatten(1).sum(1, keepdim=True)
    low, high = (
        _compute_quantile(ordered, value_count, q).view_as(brightness) for q in (0.005, 0.995)
    )

    exposure = _gain(_BRIGHTNESS / brightness, 0.9 / (brightness + high))
    stretch = _gain(_SPREAD / (exposure * spread), 0.85 / (exposure * (high - low)))
    gain = (exposure * stretch).clamp_max(_MAX_GAIN)
    level = (exposure * brightness).clamp_max(_BRIGHTEST).clamp(-gain * low, 1 - gain * high)
    repaired = gain * (images - means) + exposure * (means - brightness) + level

    # Water takes the red out of a flat image's mean, and out of its detail.
    red, others = means[:, :1], means[:, 1:].amax(1, keepdim=True)
    cast = (stretch > 1) * (exposure * (others - red) / _USUAL_CAST - 1).clamp(0, 1)
    evened = (spread / variances.sqrt().clamp_min(1e-6)).clamp(0.7, 2.0)
    repaired = repaired.lerp(evened * gain * (images - means) + level, cast)
    return torch.where(gain > 1, repaired.clamp(0, 1), images)


def compute_masked_mean(images: Tensor, mask: Tensor) -> Tensor:
    """Return each channel's mean, (B, C, 1, 1), over the pixels at which `mask` is true."""
    return (images * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp_min(1)


def _compute_quantile(ordered: Tensor, value_count: Tensor, fraction: float) -> Tensor:
    """Return the quantile of the first `value_count` values of each sorted row."""
    rank = fraction * (value_count - 1).clamp_min(0)
    below = rank.long()
    return ordered.gather(1, below).lerp(ordered.gather(1, below + 1), (rank - below).to(ordered))


def _gain(wanted: Tensor, headroom: Tensor) -> Tensor:
    gain = wanted.minimum(headroom).clamp_max(_MAX_GAIN)
    return torch.where(gain > _TOLERANCE, gain, 1)
