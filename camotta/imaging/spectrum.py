"""HRR's frequency branch: read an image's spectrum, tell what spoiled it, and invert that."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from camotta.imaging.overlays import Overlays

WINDOW = 64
_MOST_WINDOWS_A_SIDE = 12
_MARGIN = 32
# Both severities are regressed as log(value + floor), so errors count in proportion.
SEVERITY_FLOOR = (0.01, 0.5)


def noise_and_blur(severity: Tensor) -> list[Tensor]:
    """From (B, 2) severities to the noise's standard deviation and the blur's radius in pixels."""
    return [each * floor for each, floor in zip(severity.expm1().T, SEVERITY_FLOOR, strict=True)]


def power_spectrum(images: Tensor, overlays: Overlays | None = None) -> Tensor:
    """Welch's estimate for brightness and colour, (B, 2, 64, 33) whatever the image size.

    Given `overlays`, bars are replaced by the scene's reflection, and tiles with a stamp skipped.
    """
    stamps = torch.zeros_like(images[:, :1])
    if overlays is not None:
        images = overlays.box.reflect_scene(images)
        stamps = overlays.box.reflect_scene(overlays.stamps.to(images.dtype))
    grey = images.mean(1, keepdim=True)
    tiles = torch.cat([grey, images[:, :1] - images[:, 2:], images[:, 1:2] - grey], dim=1)
    tapers = []
    for axis in (2, 3):
        side = images.shape[axis]
        window = min(side, WINDOW)
        stride = max(WINDOW // 2, (side - window) // (_MOST_WINDOWS_A_SIDE - 1))
        tiles = tiles.unfold(axis, window, stride)
        stamps = stamps.unfold(axis, window, stride).amax(-1)
        taper = torch.hann_window(window + 2, periodic=False, device=images.device)[1:-1]
        tapers.append(taper / taper.norm())
    tiles = (tiles - tiles.mean((-2, -1), keepdim=True)) * torch.outer(*tapers)
    spectra = torch.fft.rfft2(tiles, s=(WINDOW, WINDOW))
    # If every tile has a stamp, all of them count.
    is_used = (stamps == stamps.amin((2, 3), keepdim=True))[..., None, None]
    power = ((spectra.real.square() + spectra.imag.square()) * is_used).sum((2, 3))
    power = power / is_used.sum((2, 3))
    power = torch.stack([power[:, 0], power[:, 1:].mean(1)], dim=1)
    return torch.fft.fftshift(power, dim=-2)


def _frequencies(device: torch.device | None) -> tuple[Tensor, Tensor]:
    """Vertical and horizontal. Here and below, only operators that ONNX has are used."""
    vertical = torch.arange(WINDOW, device=device)[:, None] / WINDOW - 0.5
    return vertical, torch.arange(WINDOW // 2 + 1, device=device) / WINDOW


def frequency_radius(device: torch.device | None = None) -> Tensor:
    """Cycles per pixel at each point of `power_spectrum`'s grid."""
    vertical, horizontal = _frequencies(device)
    return (vertical**2 + horizontal**2).sqrt()


def directional_falloff(power: Tensor) -> Tensor:
    """How much faster than in nature a spectrum falls, in the direction where it does most.

    Shake leaves one direction sharp, so the gap to the best direction counts again.
    """
    radius, angle = frequency_radius(power.device), torch.atan2(*_frequencies(power.device))
    directions = torch.arange(16, device=power.device).view(-1, 1, 1) * math.pi / 16
    sectors = (14 * (2 * (angle - directions)).cos()).exp()
    level = (power[0, 0] + 1e-8).log() + 2 * (radius + 1 / WINDOW).log()
    weights = (sectors * (radius >= a) * (radius < b) for a, b in ((0.1, 0.25), (0.02, 0.07)))
    fine, coarse = ((each * level).sum((1, 2)) / each.sum((1, 2)) for each in weights)
    return 2 * (fine - coarse).min() - (fine - coarse).max()


class SpectrumReader(nn.Module):
    """A blind Wiener filter: maps a power spectrum to a (B, 1, 64, 33) gain and to severities."""

    def __init__(self, width: int = 32, context: int = 192) -> None:
        super().__init__()
        self.summarise = nn.Sequential(
            nn.AvgPool2d(2, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(2 * (WINDOW // 2) * (WINDOW // 4 + 1), context),
            nn.SiLU(),
            nn.Linear(context, context),
            nn.SiLU(),
        )
        self.severity = nn.Linear(context, 2)
        self.modulation = nn.Linear(context, 2 * width)
        self.local = nn.Conv2d(5, width, 3, padding=1, padding_mode="replicate")
        self.gain = nn.Sequential(
            nn.SiLU(), nn.Conv2d(width, width, 1), nn.SiLU(), nn.Conv2d(width, 1, 1)
        )

    def forward(self, power: Tensor) -> tuple[Tensor, Tensor]:
        radius = frequency_radius(power.device).expand(len(power), 1, -1, -1)
        log_radius = (radius + 1 / WINDOW).log()
        # Natural spectra fall as radius ** -2; what remains after dividing that out is the news.
        level = ((power + 1e-8).log() + 2 * log_radius + 10) / 4
        context = self.summarise(level)
        scale, shift = self.modulation(context)[..., None, None].chunk(2, dim=1)
        ring = level[:, :1] - F.avg_pool2d(level[:, :1], 7, 1, 3, count_include_pad=False)
        local = self.local(torch.cat([level, ring, 4 * radius - 1, log_radius + 1.5], dim=1))
        gain = self.gain(local * (1 + scale) + shift).clamp_max(5).exp()
        return gain, self.severity(context)


def apply_gain(images: Tensor, gain: Tensor) -> Tensor:
    """Filter each image with its gain, keeping its mean colour."""
    height, width = images.shape[-2:]
    mean = images.mean((2, 3), keepdim=True)
    extended = _extend(_extend(images - mean, 2), 3)
    size = extended.shape[-2:]
    kernel = torch.fft.irfft2(torch.fft.ifftshift(gain, dim=-2), s=(WINDOW, WINDOW))
    response = torch.fft.rfft2(torch.fft.fftshift(kernel, dim=(-2, -1)), s=size)
    filtered = torch.fft.irfft2(torch.fft.rfft2(extended) * response, s=size)
    start = _MARGIN + WINDOW // 2
    return filtered[..., start : start + height, start : start + width] + mean


def _extend(images: Tensor, axis: int) -> Tensor:
    """Continue past both ends by point reflection: a mirror's kink would ring when sharpened."""
    last = images.shape[axis] - 1
    position = torch.arange(-_MARGIN, last + _MARGIN + 1, device=images.device)
    edge = position.clamp(0, last)
    mirror = (2 * edge - position).clamp(0, last)
    return 2 * images.index_select(axis, edge) - images.index_select(axis, mirror)
