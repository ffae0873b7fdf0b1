"""Input masks with realistic errors. All maps are (1, 1, H, W), and use the global generator."""

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.imaging.filters import box_blur, resize
from camotta.refinement.types import MAX_LOGIT


def draw_uniform(low: float = 0, high: float = 1) -> float:
    return low + (high - low) * float(torch.rand(()))


def draw_log_uniform(low: float, high: float) -> float:
    return low * (high / low) ** draw_uniform()


def draw_noise(like: Tensor, cell_count: float, channel_count: int = 1) -> Tensor:
    """Smooth noise with about `cell_count` independent values a side."""
    side = max(round(cell_count), 2)
    return F.interpolate(torch.randn(1, channel_count, side, side), like.shape[-2:], mode="bicubic")


def distort_mask(mask: Tensor, zoom: float, severity: float) -> Tensor:
    """Logits of a detector that errs only near the boundary of a view enlarged `zoom` times.

    The boundary is displaced, and parts thinner than the detector's stride are lost.
    """
    grid = F.affine_grid(torch.eye(2, 3)[None], list(mask.shape), align_corners=False)
    flow = draw_noise(mask, draw_uniform(10, 30) / zoom, 2) * 0.008 * severity * zoom
    warped = F.grid_sample(mask, grid + flow.movedim(1, 3), "bilinear", "border", False)
    side = min(max(round(draw_log_uniform(40, 130) / zoom / severity**0.5), 8), mask.shape[-1])
    coarse = resize(warped, (side, side))
    coarse = coarse.lerp(box_blur(coarse, 1), draw_uniform())
    # Real detectors tend to dilate the object and to fill its concavities.
    threshold = draw_uniform(0.35, 0.58) + 0.08 * draw_noise(mask, 12 / zoom)
    return (resize(coarse, mask.shape[-2:]) - threshold) * draw_uniform(12, 26)


def draw_detector_logits(mask: Tensor, strong: Tensor, weak: Tensor, zoom: float) -> Tensor:
    """Mix the cross-fitted detectors' logits with a distorted ground-truth `mask`.

    Published detectors are confident where they are wrong. So wrong maps are as sharp as accurate
    ones, or the refiner would learn to trust every sharp map.
    """
    choice = draw_uniform()
    if choice < 0.24:
        return strong * draw_log_uniform(1, 8)
    if choice < 0.36:
        return weak * draw_log_uniform(0.7, 5) + draw_uniform(0, 0.5)
    if choice < 0.54:
        return strong.lerp(weak, draw_uniform(0.3, 0.8)) * draw_log_uniform(1.5, 10)
    accurate = distort_mask(mask, zoom, draw_log_uniform(0.5, 2.5))
    if choice < 0.58:
        return accurate
    # A leading detector is right in most regions, and has a weaker one's errors in the others.
    erroneous = strong.lerp(weak, draw_uniform(0, 0.4) if choice < 0.76 else draw_uniform(0.5, 1))
    regions = (3 * draw_noise(mask, draw_uniform(4, 9)) + draw_uniform(-2.5, 1.5)).sigmoid()
    erroneous, accurate = (x.clamp(-MAX_LOGIT, MAX_LOGIT) for x in (3 * erroneous, accurate))
    return erroneous.lerp(accurate, regions) * draw_log_uniform(0.8, 4)


def add_fragments(logits: Tensor, zoom: float) -> Tensor:
    """Add up to five small false positives of any confidence."""
    y, x = torch.meshgrid(*(torch.linspace(0, 1, n) for n in logits.shape[-2:]), indexing="ij")
    roughness = 1 + 0.25 * draw_noise(logits, 40 / zoom)
    is_square, peak = draw_uniform() < 0.25, draw_log_uniform(2, 20)
    for _ in range(int(draw_uniform(1, 6))):
        radius, aspect = draw_log_uniform(0.004, 0.03) * zoom**0.7, draw_log_uniform(0.6, 1.6)
        dy, dx = ((y - draw_uniform()) * aspect).abs(), ((x - draw_uniform()) / aspect).abs()
        distance = dy.maximum(dx) if is_square else dy.hypot(dx) * roughness
        logits = logits.maximum(2 * peak * (1 - distance / radius))
    return logits


def quantize_logits(logits: Tensor, zoom: float) -> Tensor:
    """At random, binarize the map, make it blocky, or lower its confidence."""
    choice, size = draw_uniform(), logits.shape[-2:]
    if choice < 0.12:
        return MAX_LOGIT * logits.sign()
    if choice < 0.16:
        side = max(round(draw_uniform(20, 64) / zoom), 8)
        blocks = MAX_LOGIT * resize(logits, (side, side)).sign()
        return F.interpolate(blocks, size, mode="nearest-exact")
    if choice < 0.24:
        return logits.clamp(-MAX_LOGIT, MAX_LOGIT) * draw_uniform(0.4, 0.9)
    return logits
