"""The fused loss in torch. `kernels` is its twin in Triton."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import fft, ifft, irfft, rfft

TINY = torch.finfo(torch.float32).tiny
# The least number of pixels that a thread takes at a time.
_PIECE = 2**18


class Weighting(NamedTuple):
    """How a frequency's squared error counts: `pixel + focus / max(focus)`.

    The focus is `|D| ** alpha`, through `log1p` if `log`. Its maximum is taken over each plane,
    or over all of them if `shared_peak`.
    """

    alpha: float = 1.0
    pixel: float = 0.0
    log: bool = False
    shared_peak: bool = False


def forward(prediction: Tensor, target: Tensor, weighting: Weighting) -> tuple[Tensor, Tensor]:
    """For (N, H, W) planes: their weighted energies, and the inverse FFT of `weight * D`."""
    count, height, width = prediction.shape
    if prediction.is_cpu and not weighting.shared_peak:
        # Fresh memory costs a CPU as much as the FFTs do; small pieces reuse theirs, in the cache.
        count = torch.get_num_threads() * math.ceil(_PIECE / (height * width))
    energies, planes = [], prediction.new_empty(prediction.shape, dtype=torch.float32)
    pieces = (whole.split(count) for whole in (prediction, target, planes))
    for ours, theirs, out in zip(*pieces, strict=True):
        # One axis at a time is a little faster than `rfft2` and `irfft2`, which copies its input.
        spectrum = fft(rfft(torch.sub(ours.float(), theirs.float(), out=out)), dim=-2)
        energies.append(_weigh(spectrum, width, weighting))
        out.copy_(irfft(ifft(spectrum, dim=-2, norm="forward"), width, norm="forward"))
    return torch.cat(energies), planes


def _weigh(spectrum: Tensor, width: int, weighting: Weighting) -> Tensor:
    """Weight an unscaled half spectrum in place, and return each plane's weighted energy."""
    # A CPU vectorises only dense passes, so the real and imaginary parts are taken apart just once.
    power = torch.add(*torch.view_as_real(spectrum).square().unbind(-1))
    weight = power.pow(weighting.alpha / 2)
    if weighting.log:
        weight.mul_((power.shape[-2] * width) ** (-weighting.alpha / 2)).log1p_()
    peak = weight.amax() if weighting.shared_peak else weight.amax((-2, -1), keepdim=True)
    weight.div_(peak.clamp_min(TINY))
    if weighting.pixel:
        weight.add_(weighting.pixel)
    spectrum.mul_(weight)
    columns = power.mul_(weight).sum(-2)
    # The half spectrum omits the mirror image of every column but the first and the Nyquist.
    return columns.sum(-1) + columns[..., 1 : (width + 1) // 2].sum(-1)


def scale(planes: Tensor, factors: Tensor) -> Tensor:
    """Multiply each plane by its factor, in place."""
    return planes.mul_(factors[:, None, None])
