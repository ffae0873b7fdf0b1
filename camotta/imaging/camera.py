"""Faults as cameras make them: in linear light, in physical order, and ending in a JPEG file.

A severity runs from 0 to 5. Lengths are shares of the photo's longer side, as they are for a lens;
noise and JPEG's blocks are in its pixels, as they are for a sensor.
"""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from camotta.imaging import corruptions
from camotta.imaging.filters import convolve, gaussian_blur, resize, thumbnail

_GAMMA = 2.2


def uniform(low: float, high: float, generator: Generator) -> float:
    return low + (high - low) * float(torch.rand((), generator=generator, device="cpu"))


def _field(light: Tensor, cells: int, generator: Generator) -> Tensor:
    """A smooth random map in about [0, 1], such as a scene's depth."""
    coarse = torch.rand((len(light), 1, cells, cells), generator=generator, device="cpu").to(light)
    return F.interpolate(coarse, light.shape[-2:], mode="bilinear", align_corners=True)


def _spot(light: Tensor, reach: float, off_centre: float, generator: Generator) -> Tensor:
    """How a lamp's light falls off from its axis: as the fourth power of the angle's cosine."""
    axes = (torch.linspace(-1, 1, side, device=light.device) for side in light.shape[-2:])
    y, x = (axis - uniform(-off_centre, off_centre, generator) for axis in axes)
    return (1 + (y[:, None] ** 2 + x**2) / reach**2) ** -2


def _scattered(light: Tensor, share: float) -> Tensor:
    """A blur as wide as that share of the longer side."""
    small = thumbnail(light, round(1.5 / share))
    return resize(gaussian_blur(small, share * max(small.shape[-2:])), light.shape[-2:])


def _colour(light: Tensor, *channels: float) -> Tensor:
    return light.new_tensor(channels).view(3, 1, 1)


def turbid(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """Water absorbs red, blurs by forward scatter, and adds its own blue or green."""
    greenness = uniform(0, 1, generator)
    absorption = _colour(light, 2.1, 0.85, 0.7).lerp(_colour(light, 1.7, 0.7, 1.3), greenness)
    water = _colour(light, 0.01, 0.16, 0.3).lerp(_colour(light, 0.05, 0.27, 0.1), greenness)
    distance = 0.45 * severity * (0.7 + 0.6 * _field(light, 3, generator))
    passed = (-absorption * distance).exp()
    seen = light.lerp(_scattered(light, 0.006), min(0.15 * severity, 1))
    return passed * seen + uniform(0.7, 1.3, generator) * water * (1 - (-distance).exp())


def fog(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """Air light, from the blue of mist to the yellow of dust, thickens with distance."""
    air = _colour(light, 0.42, 0.5, 0.62).lerp(
        _colour(light, 0.65, 0.5, 0.3), uniform(0, 1, generator)
    )
    return air.lerp(light, (-0.35 * severity * (0.55 + 0.9 * _field(light, 3, generator))).exp())


def rain(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """Bright, slanted streaks before a greyer scene."""
    scale = min(512 / max(light.shape[-2:]), 1)
    size = [math.ceil(scale * side) for side in light.shape[-2:]]
    drops = torch.rand((len(light), 1, *size), generator=generator, device="cpu").to(light)
    length, angle = max(size) / 22, math.pi / 2 + uniform(-0.4, 0.4, generator)
    streaks = convolve((drops < 0.002 * severity).to(light), corruptions.streak(length, angle))
    cover = resize(0.25 * length * streaks, light.shape[-2:]).clamp(0, 1) + 0.025 * severity
    return light + cover.clamp_max(1) * (0.6 - light)


def infrared(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """A camera trap at night: leaves are bright, dyes fade, and the flash lights the middle."""
    red, green, blue = light.split(1, dim=1)
    leaves = uniform(0.5, 2, generator) * (green - (red + blue) / 2).clamp_min(0)
    reflected = (0.6 * red + 0.3 * green + 0.1 * blue + leaves) ** (1 - 0.05 * severity)
    flash = (1 + 0.25 * severity) * _spot(light, 1.9 / severity**0.8, 0.25, generator)
    return _sensed(flash * reflected, 600 / severity, generator).expand_as(light)


def misted(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """Patches of condensation on the lens."""
    cover = (2 * _field(light, 4, generator) - 1.3 + 0.25 * severity).clamp(0, 0.9)
    return light.lerp(0.8 * _scattered(light, 0.015) + 0.06, cover)


def glare(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """Into the sun: highlights burn out and bloom, and flare veils one side."""
    exposed = light * 1.25**severity
    flare = 0.12 * severity * _spot(light, 1.2, 1, generator) * _colour(light, 1, 0.85, 0.6)
    return exposed + 0.5 * _scattered((exposed - 0.7).clamp_min(0), 0.02) + flare


def unfocused(light: Tensor, severity: float, generator: Generator) -> Tensor:
    return corruptions.defocus(light, 0.003 * severity * max(light.shape[-2:]), generator)


def shake(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """The hand's velocity wanders while the shutter is open, so its path curves and lingers."""
    span = 0.008 * severity * max(light.shape[-2:])
    reach, moments = math.ceil(span) + 1, 64 + 8 * math.ceil(span)
    pushes = torch.randn((moments, 2), generator=generator, device="cpu")
    path = (pushes[0] + 2 * pushes.cumsum(0) / math.sqrt(moments)).cumsum(0)
    path = (path - path.mean(0)) * span / (path.amax(0) - path.amin(0)).norm()
    cells = torch.arange(-reach, reach + 1, device="cpu")
    rows, columns = (1 - (path.T[..., None] - cells).abs()).clamp_min(0)
    return convolve(light, rows.T @ columns)


def dusk(light: Tensor, severity: float, generator: Generator) -> Tensor:
    """Few photons, under a bluish or warm light. The camera's gain makes up for only some."""
    warmth = uniform(-0.1, 0.06, generator) * severity
    tinted = light * _colour(light, 1 + warmth, 1, 1 - warmth)
    return 0.5**severity * _sensed(tinted, 150 * 0.45**severity, generator)


def _sensed(light: Tensor, photons: float, generator: Generator) -> Tensor:
    """Shot and read noise. Demosaicing spreads it over neighbouring pixels."""
    grain = F.avg_pool2d(F.pad(corruptions.normal(light, generator), (0, 1, 0, 1)), 2, 1)
    return light + 1.5 * grain * (light.clamp_min(0) * photons + 0.3).sqrt() / photons


def recompressed(pixels: Tensor, severity: float, generator: Generator) -> Tensor:
    """A smaller file, as a messenger or a web page makes it. It is on pixels, not on light."""
    scale = min((560 - 80 * severity) / max(pixels.shape[-2:]), 1)
    small = resize(pixels, [max(round(scale * side), 1) for side in pixels.shape[-2:]])
    return corruptions.jpeg(small, 70 * 0.68**severity, generator)


# From the scene through the lens to the sensor.
_ON_LIGHT: list[Callable[[Tensor, float, Generator], Tensor]]
_ON_LIGHT = [turbid, fog, rain, misted, glare, unfocused, shake, infrared, dusk]
KINDS = (*(fault.__name__ for fault in _ON_LIGHT), recompressed.__name__)


def photograph(pixels: Tensor, severities: Mapping[str, float], generator: Generator) -> Tensor:
    """(B, 3, H, W) pixels in [0, 1] under those `KINDS` of fault. Only recompressing resizes."""
    light = pixels**_GAMMA
    for fault in _ON_LIGHT:
        if fault.__name__ in severities:
            light = fault(light, severities[fault.__name__], generator).clamp_min(0)
    stored = corruptions.jpeg(light ** (1 / _GAMMA), uniform(72, 92, generator), generator)
    if "recompressed" in severities:
        return recompressed(stored, severities["recompressed"], generator)
    return stored
