"""Losses against a true mask. Each compares (B, 1, H, W) logits with that mask in [0, 1]."""

import torch.nn.functional as F
from torch import Tensor

from camotta.imaging.filters import area_means

_NEIGHBOURHOOD = 31
_BOUNDARY_EMPHASIS = 5
_IMAGE = (1, 2, 3)


def boundary_weight(target: Tensor) -> Tensor:
    """Up to six times more for pixels that differ from their surroundings."""
    side, reach = _NEIGHBOURHOOD, _NEIGHBOURHOOD // 2
    # Two one-dimensional passes give the box average for a fifteenth of the work.
    rows = F.avg_pool2d(target, (1, side), 1, (0, reach))
    surroundings = F.avg_pool2d(rows, (side, 1), 1, (reach, 0))
    return 1 + _BOUNDARY_EMPHASIS * (surroundings - target).abs()


def weighted_iou_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    mask = logits.sigmoid()
    overlap = (weight * mask * target).sum(_IMAGE)
    union = (weight * (mask + target)).sum(_IMAGE) - overlap
    return (1 - (overlap + 1) / (union + 1)).mean()


def structure_loss(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """HCL's L_dec: cross entropy and IoU, both under the `boundary_weight`."""
    weight = boundary_weight(target) if weight is None else weight
    entropy = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="none")
    return (entropy.sum(_IMAGE) / weight.sum(_IMAGE)).mean() + weighted_iou_loss(
        logits, target, weight
    )


def boundary_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Cross entropy against the mask's outline, at the size of the logits."""
    small = area_means(target, logits.shape[-2:])
    outline = F.max_pool2d(small, 3, 1, 1) + F.max_pool2d(-small, 3, 1, 1)
    return F.binary_cross_entropy_with_logits(logits.float(), outline)
