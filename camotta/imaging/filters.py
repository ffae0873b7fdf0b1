"""Blur kernels and convolution by FFT."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.imaging.memory import upload


def convolve(images: Tensor, kernel: Tensor) -> Tensor:
    """Convolve (B, C, H, W) images with one square kernel of odd size, repeating edge pixels."""
    reach = kernel.shape[-1] // 2
    padded = F.pad(images, (reach,) * 4, mode="replicate")
    size = padded.shape[-2:]
    weights = (kernel / kernel.sum()).to(images.dtype)
    response = torch.fft.rfft2(upload(weights, images.device), s=size)
    return torch.fft.irfft2(torch.fft.rfft2(padded) * response, s=size)[
        ..., 2 * reach :, 2 * reach :
    ]


def offsets(reach: float) -> tuple[Tensor, Tensor]:
    """The y and x offsets from the centre of a kernel that covers `reach` pixels each way."""
    line = torch.arange(-math.ceil(reach), math.ceil(reach) + 1.0, device="cpu")
    return line[:, None], line[None, :]


def gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    y, x = offsets(4 * sigma)
    return convolve(images, torch.exp(-(x**2 + y**2) / (2 * sigma**2)))


def area_means(maps: Tensor, size: Sequence[int]) -> Tensor:
    """`adaptive_avg_pool2d`, which Apple's GPUs have only for sizes that divide (pytorch#96056)."""

    def weights(old: int, new: int) -> Tensor:
        # The centres of the old and the new cells, in a unit that makes them whole numbers.
        cells, pools = (
            torch.arange(half, 2 * old * new, 2 * half, device=maps.device) for half in (new, old)
        )
        overlapping = ((cells - pools[:, None]).abs() < old + new).to(maps.dtype)
        return overlapping / overlapping.sum(1, keepdim=True)

    with torch.autocast(maps.device.type, enabled=False):
        rows, columns = map(weights, maps.shape[-2:], size)
        return rows @ (maps @ columns.T)


def thumbnail(images: Tensor, side: int) -> Tensor:
    """Average down to at most `side` pixels a side."""
    return area_means(images, [min(length, side) for length in images.shape[-2:]])


def box_blur(maps: Tensor, radius: int) -> Tensor:
    """The mean of each square neighbourhood, or of its part that is inside the map."""
    for reach in ((radius, 0), (0, radius)):
        kernel = 2 * reach[0] + 1, 2 * reach[1] + 1
        maps = F.avg_pool2d(maps, kernel, 1, reach, count_include_pad=False)
    return maps


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, averaging where it shrinks. Always a new tensor."""
    shrinks = any(old > new for old, new in zip(maps.shape[-2:], size, strict=True))
    return F.interpolate(maps, tuple(size), mode="bilinear", antialias=shrinks)
