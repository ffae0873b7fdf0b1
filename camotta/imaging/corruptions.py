"""The corruptions of robustness benchmarks, in pixels of the image, at five severities.

Noise, blur and contrast use the constants of ImageNet-C (Hendrycks and Dietterich, ICLR 2019).
"""

import io
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor

from camotta.imaging.filters import convolve, gaussian_blur, offsets
from camotta.imaging.photos import to_bytes


def quantise(images: Tensor) -> Tensor:
    """Round to the 256 levels of a stored picture."""
    return images.clamp(0, 1).mul(255).round() / 255


def normal(like: Tensor, generator: Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, device=generator.device).to(like)


def noise(images: Tensor, sigma: float, generator: Generator) -> Tensor:
    return images + sigma * normal(images, generator)


def shot(images: Tensor, photons: float, generator: Generator) -> Tensor:
    return torch.poisson(images.cpu().clamp_min(0) * photons, generator).to(images) / photons


def impulse(images: Tensor, share: float, generator: Generator) -> Tensor:
    draw = torch.rand(images.shape, generator=generator, device="cpu").to(images)
    return torch.where(draw < share, (draw < share / 2).to(images), images)


def speckle(images: Tensor, sigma: float, generator: Generator) -> Tensor:
    return images * (1 + sigma * normal(images, generator))


def blur(images: Tensor, sigma: float, _: Generator) -> Tensor:
    return gaussian_blur(images, sigma)


def defocus(images: Tensor, radius: float, _: Generator) -> Tensor:
    y, x = offsets(radius)
    return convolve(images, (radius + 0.5 - y.hypot(x)).clamp(0, 1))


def streak(length: float, angle: float) -> Tensor:
    """The kernel of a straight line."""
    (y, x), cosine, sine = offsets(length / 2), math.cos(angle), math.sin(angle)
    along, across = x * cosine + y * sine, y * cosine - x * sine
    return (length / 2 + 0.5 - along.abs()).clamp(0, 1) * (1 - across.abs()).clamp_min(0)


def motion(images: Tensor, length: float, generator: Generator) -> Tensor:
    turn = torch.rand((), generator=generator, device="cpu")
    return convolve(images, streak(length, math.pi * float(turn)))


def pixelate(images: Tensor, block: float, _: Generator) -> Tensor:
    size = images.shape[-2:]
    coarse = F.interpolate(images.cpu(), [math.ceil(side / block) for side in size], mode="area")
    return F.interpolate(coarse.to(images), size, mode="nearest-exact")


def jpeg(images: Tensor, quality: float, _: Generator) -> Tensor:
    decoded = []
    for image in to_bytes(images.clamp(0, 1)).movedim(1, -1).cpu():
        file = io.BytesIO()
        Image.fromarray(image.numpy()).save(file, "JPEG", quality=int(quality))
        decoded.append(np.asarray(Image.open(file)))
    return torch.from_numpy(np.stack(decoded)).movedim(-1, 1).contiguous().to(images) / 255


def contrast(images: Tensor, factor: float, _: Generator) -> Tensor:
    return images.mean((-2, -1), keepdim=True).lerp(images, factor)


def low_light(images: Tensor, exposure: float, generator: Generator) -> Tensor:
    """Less light on a sensor that holds 2,000 photons, seen through a gamma of 2.2."""
    return shot(exposure * images**2.2, 2000, generator) ** (1 / 2.2)


def haze(images: Tensor, density: float, generator: Generator) -> Tensor:
    """Bright air light that thickens with a smooth, random depth."""
    draws = torch.rand((len(images), 1, 3, 3), generator=generator, device="cpu").to(images)
    depth = F.interpolate(0.7 + 0.6 * draws, images.shape[-2:], mode="bicubic", align_corners=True)
    return 0.85 + (images - 0.85) * torch.exp(-density * depth)


KINDS: dict[str, tuple[Callable[[Tensor, float, Generator], Tensor], tuple[float, ...]]] = {
    "noise": (noise, (0.08, 0.12, 0.18, 0.26, 0.38)),
    "blur": (blur, (1, 2, 3, 4, 6)),
    "contrast": (contrast, (0.4, 0.3, 0.2, 0.1, 0.05)),
    "shot": (shot, (60, 25, 12, 5, 3)),
    "impulse": (impulse, (0.03, 0.06, 0.09, 0.17, 0.27)),
    "speckle": (speckle, (0.15, 0.2, 0.35, 0.45, 0.6)),
    "defocus": (defocus, (3, 4, 6, 8, 10)),
    "motion": (motion, (5, 9, 13, 17, 23)),
    "pixelate": (pixelate, (2, 3, 4, 5, 6)),
    "jpeg": (jpeg, (25, 18, 15, 10, 7)),
    "low_light": (low_light, (0.2, 0.1, 0.04, 0.02, 0.01)),
    "haze": (haze, (0.5, 0.8, 1.2, 1.6, 2.2)),
}
