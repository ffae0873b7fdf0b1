"""The faults that HRR and a user's model learn from.

Rain, a misted lens, glare and a severity of 5 are held out, so that they can test both.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from camotta.imaging import camera, corruptions
from camotta.imaging.camera import uniform
from camotta.imaging.filters import gaussian_blur

# Spoils (1, 3, H, W) pixels in [0, 1], and keeps their size. The generator is on the CPU.
Fault = Callable[[Tensor, Generator], Tensor]

CAMERA = ("turbid", "fog", "unfocused", "shake", "infrared", "dusk", "recompressed")
_LARGEST_SENSOR = 640


def sensor_noise(pixels: Tensor, generator: Generator) -> Tensor:
    noisy = corruptions.noise(pixels, uniform(0.04, 0.28, generator), generator)
    return corruptions.quantise(noisy)


def soft_focus(pixels: Tensor, generator: Generator) -> Tensor:
    blurred = gaussian_blur(pixels, uniform(1, 4.2, generator))
    sigma = max(uniform(-0.2, 0.1, generator), 0)
    return corruptions.quantise(corruptions.noise(blurred, sigma, generator))


def by_camera(kind: str, pixels: Tensor, generator: Generator) -> Tensor:
    """That kind, at times with a milder second one, in a photo that is shrunk afterwards."""
    severities = {kind: uniform(1.5, 4, generator)}
    if uniform(0, 1, generator) < 0.3:
        second = CAMERA[int(uniform(0, len(CAMERA), generator))]
        severities.setdefault(second, uniform(0.5, 2.5, generator))
    size = pixels.shape[-2:]
    scale = uniform(1, max(min(_LARGEST_SENSOR / max(size), 2.5), 1), generator)
    larger = F.interpolate(pixels, scale_factor=scale, mode="bicubic").clamp(0, 1)
    photo = camera.photograph(larger, severities, generator)
    return corruptions.quantise(F.interpolate(photo, size, mode="bicubic", antialias=True))


FAULTS: tuple[Fault, ...] = (
    *(partial(by_camera, kind) for kind in (*CAMERA, "shake")),
    *(sensor_noise, soft_focus) * 2,
)


def shuffled(count: int, generator: Generator) -> Iterator[int]:
    """The numbers below `count` for ever, each once in every round, so that none is left out."""
    while True:
        yield from torch.randperm(count, generator=generator, device="cpu").tolist()
