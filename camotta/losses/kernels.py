"""The fused loss in Triton, around cuFFT. `spectral` is its twin in torch.

Every kernel gives one program a block of one plane, and no value travels back to the host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from camotta.losses import spectral
from camotta.losses.spectral import Weighting

_BLOCK = 2048
# Triton's default for fused multiply-add differs between releases, and affects rounding.
COMPILER_OPTIONS = {"enable_fp_fusion": True}
_TINY = tl.constexpr(spectral.TINY)


@triton.jit
def _locate(size: tl.int32, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's plane and its positions there. One grid axis has room for any batch."""
    blocks = tl.cdiv(size, BLOCK)
    program = tl.program_id(0)
    return (program // blocks).to(tl.int64), (program % blocks) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _focus(power: tl.tensor, unit: tl.float32, ALPHA: tl.constexpr, LOG: tl.constexpr) -> tl.tensor:
    if ALPHA == 1:
        focus = tl.sqrt(power * unit)
    elif ALPHA == 0:
        focus = tl.full(power.shape, 1, tl.float32)
    else:
        focus = tl.exp2(ALPHA / 2 * tl.log2(tl.maximum(power * unit, _TINY)))
    if LOG:
        # log(1 + x) rounds small x away; there the series is exact to float32.
        series = focus * (1 - focus * (1 / 2 - focus / 3))
        focus = tl.where(focus < 0.01, series, tl.log(1 + focus))
    return focus


@triton.jit
def subtract_kernel(
    prediction: tl.tensor, target: tl.tensor, out: tl.tensor, size: tl.int32, BLOCK: tl.constexpr
) -> None:
    plane, index = _locate(size, BLOCK)
    at, inside = plane * size + index, index < size
    first = tl.load(prediction + at, inside).to(tl.float32)
    tl.store(out + at, first - tl.load(target + at, inside).to(tl.float32), inside)


@triton.jit
def peak_kernel(
    spectrum: tl.tensor,
    peaks: tl.tensor,
    size: tl.int32,
    unit: tl.float32,
    ALPHA: tl.constexpr,
    LOG: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    plane, index = _locate(size, BLOCK)
    at = 2 * (plane * size + index)[:, None] + tl.arange(0, 2)[None, :]
    pairs = tl.load(spectrum + at, (index < size)[:, None], other=0)
    focus = _focus(tl.sum(pairs * pairs, 1), unit, ALPHA, LOG)
    # A maximum does not depend on the order of arrival, so the atomic stays deterministic.
    tl.atomic_max(peaks + (0 if SHARED else plane), tl.max(focus, 0))


@triton.jit
def weigh_kernel(
    spectrum: tl.tensor,
    peaks: tl.tensor,
    energies: tl.tensor,
    size: tl.int32,
    width: tl.int32,
    unit: tl.float32,
    pixel: tl.float32,
    ALPHA: tl.constexpr,
    LOG: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    plane, index = _locate(size, BLOCK)
    at = 2 * (plane * size + index)[:, None] + tl.arange(0, 2)[None, :]
    inside = (index < size)[:, None]
    pairs = tl.load(spectrum + at, inside, other=0)
    power = tl.sum(pairs * pairs, 1)
    peak = tl.maximum(tl.load(peaks + (0 if SHARED else plane)), _TINY)
    weight = _focus(power, unit, ALPHA, LOG) / peak + pixel
    tl.store(spectrum + at, pairs * weight[:, None], inside)
    column = index % (width // 2 + 1)
    copies = tl.where((column == 0) | (2 * column == width), 1.0, 2.0)
    tl.store(energies + tl.program_id(0), tl.sum(copies * weight * power, 0))


@triton.jit
def scale_kernel(
    planes: tl.tensor, factors: tl.tensor, size: tl.int32, BLOCK: tl.constexpr
) -> None:
    plane, index = _locate(size, BLOCK)
    at, inside = plane * size + index, index < size
    tl.store(planes + at, tl.load(planes + at, inside) * tl.load(factors + plane), inside)


def _layout(planes: Tensor) -> tuple[tuple[int], int]:
    """The launch grid, and the number of elements in one plane."""
    size = planes.shape[-2] * planes.shape[-1]
    return (planes.numel() // size * triton.cdiv(size, _BLOCK),), size


def forward(prediction: Tensor, target: Tensor, weighting: Weighting) -> tuple[Tensor, Tensor]:
    height, width = prediction.shape[-2:]
    residual = prediction.new_empty(prediction.shape, dtype=torch.float32)
    constants = float(weighting.alpha), weighting.log, weighting.shared_peak, _BLOCK
    unit, pixel = 1 / (height * width), float(weighting.pixel)
    with torch.cuda.device_of(residual):
        grid, size = _layout(residual)
        subtract_kernel[grid](
            prediction.contiguous(), target.contiguous(), residual, size, _BLOCK, **COMPILER_OPTIONS
        )
        spectrum = torch.fft.rfft2(residual).contiguous()
        del residual

        grid, size = _layout(spectrum)
        pairs = torch.view_as_real(spectrum)
        peaks, energies = pairs.new_zeros(len(spectrum)), pairs.new_empty(grid)
        peak_kernel[grid](pairs, peaks, size, unit, *constants, **COMPILER_OPTIONS)
        weigh_kernel[grid](
            pairs, peaks, energies, size, width, unit, pixel, *constants, **COMPILER_OPTIONS
        )
    directions = torch.fft.irfft2(spectrum, (height, width), norm="forward")
    return energies.view(len(spectrum), -1).sum(1), directions.contiguous()


def scale(planes: Tensor, factors: Tensor) -> Tensor:
    grid, size = _layout(planes)
    with torch.cuda.device_of(planes):
        scale_kernel[grid](planes, factors.contiguous(), size, _BLOCK, **COMPILER_OPTIONS)
    return planes
