"""HRR's three masked views (Eq. 4-5), in the four patterns of Table VI."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from camotta.config import Config, MaskPattern


def masked_views(images: Tensor, config: Config, generator: Generator) -> Tensor:
    """Stack the views of C1, C2 and C3 that are switched on: (B, 3, H, W) to (V, B, 3, H, W)."""
    views = []
    if config.spatial:
        views.append(mask_patches(images, config, generator))
    if config.low_frequency:
        views.append(mask_band(images, config, generator, low=True))
    if config.high_frequency:
        views.append(mask_band(images, config, generator, low=False))
    return torch.stack(views)


def mask_patches(images: Tensor, config: Config, generator: Generator) -> Tensor:
    """Replace a share of the patches with the image's mean colour."""
    height, width = images.shape[-2:]
    rows, columns = (math.ceil(side / config.patch_size) for side in (height, width))
    y, x = ((torch.arange(n, device=images.device) - (n - 1) / 2) / n for n in (rows, columns))
    order = _order(config.mask_pattern, y, x, len(images), generator)
    hidden = _first_share(order, torch.ones_like(order, dtype=torch.bool), config.spatial_ratio)
    hidden = F.interpolate(hidden.float(), scale_factor=config.patch_size)[..., :height, :width]
    return images.lerp(images.mean((2, 3), keepdim=True), hidden)


def mask_band(images: Tensor, config: Config, generator: Generator, low: bool) -> Tensor:
    """Zero a share of the frequencies on one side of the cut-off (Eq. 5).

    Masking the real FFT's half spectrum keeps the image real. The mean colour is never hidden.
    """
    height, width = images.shape[-2:]
    y = torch.fft.fftfreq(height, device=images.device)
    x = torch.fft.rfftfreq(width, device=images.device)
    radius = y[:, None].hypot(x)
    band = (radius > 0) & (radius <= config.cutoff) if low else radius > config.cutoff
    order = _order(config.mask_pattern, y, x, len(images), generator)
    hidden = _first_share(order, band.expand_as(order), config.frequency_ratio)
    return torch.fft.irfft2(torch.fft.rfft2(images) * ~hidden, s=(height, width))


def _order(pattern: MaskPattern, y: Tensor, x: Tensor, batch: int, generator: Generator) -> Tensor:
    """Score the cells at centred coordinates y and x; the lowest are hidden first."""
    shape = (batch, 1, len(y), len(x))
    if pattern == "random":
        return torch.rand(shape, generator=generator, device=generator.device).to(y.device)
    if pattern == "round":
        return y[:, None].hypot(x).expand(shape)
    if pattern == "block":
        return y[:, None].abs().maximum(x.abs()).expand(shape)
    row, column = (torch.arange(n, device=y.device) for n in shape[2:])
    return (row[:, None] % 2 + 2 * ((row[:, None] + column) % 2)).float().expand(shape)


def _first_share(order: Tensor, eligible: Tensor, share: float) -> Tensor:
    ranks = order.masked_fill(~eligible, math.inf).flatten(1).argsort(stable=True).argsort()
    count = (share * eligible.flatten(1).sum(1, keepdim=True)).round()
    return (ranks < count).view(order.shape)
