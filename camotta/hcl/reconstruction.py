"""Hierarchical representation reconstruction (HRR, Eq. 3-8)."""

import torch
from einops import rearrange
from torch import Generator, Tensor

from camotta.config import Config
from camotta.hcl.masking import masked_views
from camotta.imaging.restorer import Reconstructor, RestorerInput
from camotta.losses.frequency import spectral_loss
from camotta.losses.spectral import Weighting


def reconstruct_masked(
    network: Reconstructor, inputs: RestorerInput, config: Config, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Every masked view's image and feature, from one batch. Both lead with an axis of views."""
    # Both pictures take the same mask, or one would give away what the other hides.
    views = masked_views(torch.cat(inputs[:2], dim=1), config, generator)
    toned, filtered = rearrange(views, "v b (two c) h w -> two (v b) c h w", two=2)
    images, features = network(
        RestorerInput(toned, filtered, inputs.severity.repeat(len(views), 1))
    )
    return images.unflatten(0, views.shape[:2]), features.unflatten(0, views.shape[:2])


def reconstruction_loss(views: Tensor, target: Tensor, config: Config) -> Tensor:
    """L_HRR (Eq. 8): every branch pays the pixel and the focal frequency loss, from one FFT."""
    weighting = Weighting(alpha=config.focal_exponent, pixel=1.0)
    branches = spectral_loss(views, target.expand_as(views), weighting).mean((1, 2))
    weighted = [w * loss for w, loss in zip(config.branch_weights, branches, strict=True)]
    return torch.stack(weighted).sum()
