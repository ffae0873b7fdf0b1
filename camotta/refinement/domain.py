"""Detect images unlike those that the refiner was trained on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from camotta.refinement.guide import CHANNEL_COUNT

_RANK = 96
_DESCRIPTOR_WIDTH = 2 * CHANNEL_COUNT
# The quantiles of held-out training images' novelty between which the weight falls from 1 to 0.
_NOVELTY_QUANTILES = (0.92, 0.98)
# Likewise for the foreground's fraction of the image. Few training objects are so large.
_MAX_USUAL_AREA = 0.55
_MAX_AREA = 0.7


def compute_descriptors(levels: Tensor) -> Tensor:
    """(B, 2C) unit-length means of the last two levels of (B, N, L, C) tokens."""
    return F.normalize(levels[:, :, -2:].float().mean(1), dim=2).flatten(1)


class DomainDetector(nn.Module):
    """An image's novelty is the part of its descriptor outside the training images' subspace."""

    mean: Tensor
    basis: Tensor
    novelty_range: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(_DESCRIPTOR_WIDTH))
        self.register_buffer("basis", torch.zeros(_DESCRIPTOR_WIDTH, _RANK))
        self.register_buffer("novelty_range", torch.tensor([1.0, 2.0]))

    def fit(self, descriptors: Tensor, held_out_descriptors: Tensor) -> None:
        self.mean.copy_(descriptors.mean(0))
        self.basis.copy_(torch.linalg.eigh(descriptors.T.cov()).eigenvectors[:, -_RANK:])
        novelty = self.compute_novelty(held_out_descriptors)
        self.novelty_range.copy_(novelty.quantile(novelty.new_tensor(_NOVELTY_QUANTILES)))

    def compute_novelty(self, descriptors: Tensor) -> Tensor:
        centered = descriptors - self.mean
        return (centered - centered @ self.basis @ self.basis.T).norm(dim=1)

    def forward(self, levels: Tensor, base_logits: Tensor) -> Tensor:
        """(B, 1, 1) weights: 1 for a whole image in the training domain, and 0 for one outside."""
        low, high = self.novelty_range.unbind()
        novelty = self.compute_novelty(compute_descriptors(levels))
        image_weight = (high - novelty) / (high - low).clamp_min(1e-3)
        area = (base_logits > 0).float().mean((1, 2, 3))
        area_weight = (_MAX_AREA - area) / (_MAX_AREA - _MAX_USUAL_AREA)
        return image_weight.minimum(area_weight).clamp(0, 1).view(-1, 1, 1)
