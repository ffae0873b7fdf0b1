"""Whether an image is degraded, and how."""

import math
from typing import NamedTuple

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from camotta.imaging.overlays import detect_overlays
from camotta.imaging.photos import to_tensor
from camotta.imaging.restorer import Reconstructor
from camotta.imaging.spectrum import directional_falloff, noise_and_blur, power_spectrum
from camotta.imaging.tone import compute_masked_mean, repair_tone

# A few in a hundred sound photos pass each of these, through fine texture or a shallow focus.
_NOISE, _BLUR, _FALLOFF = 0.055, 0.85, -4.4
# Texture cannot be taken for noise once a blur or the dark has taken it away.
_NOISE_BESIDE_ANOTHER_FAULT = 0.03
_SEVERE_NOISE, _SEVERE_BLUR = 0.1, 2
_CONTRAST_GAIN, _COLOUR = 1.5, 0.004
# JPEG's step for the coarsest detail, in grey levels, at a quality of about 40.
_COARSE_STEPS = range(14, 80)
# Shrunk by more than this, a photo shows no blocks.
_MOST_SHRINKING, _EXAMINED_SIDE = 3, 256


class Diagnosis(NamedTuple):
    """What was found in an image.

    Attributes:
        toned: The image after tone repair, which has changed it only if it is `retoned`.
        faults: Among "noise", "blur", "tone" (dark or flat), "grey" and "jpeg".
        severe: Only noise and blur can be.
        power: The spectrum of `toned`.
        scene: (1, 1, H, W), false at bars, borders, timestamps and logos.
    """

    toned: Tensor
    faults: tuple[str, ...]
    severe: bool
    retoned: bool
    power: Tensor
    scene: Tensor | None = None

    @property
    def degraded(self) -> bool:
        """Whether anything is wrong that the tone repair has not mended."""
        return any(fault != "tone" for fault in self.faults)


class Measures(NamedTuple):
    """All of a diagnosis that needs no wait for the device."""

    toned: Tensor
    power: Tensor
    scene: Tensor
    numbers: Tensor


def diagnose(pixels: Tensor, photo: Image.Image | None = None) -> Diagnosis:
    """For a (1, 3, H, W) image, and the photo that it was resized from."""
    return judge(measure(pixels), photo)


def measure(pixels: Tensor) -> Measures:
    """Bars, borders, timestamps and logos are left out of every statistic."""
    overlays = detect_overlays(pixels)
    scene = overlays.scene
    toned = repair_tone(pixels, scene)
    power = power_spectrum(toned, overlays)
    severity = Reconstructor.shared(pixels.device).reader(power)[1]
    gain = _compute_contrast(toned, scene) / _compute_contrast(pixels, scene)
    colour = compute_masked_mean((pixels - pixels.mean(1, keepdim=True)).abs(), scene).mean()
    ranges = pixels.masked_fill(~scene, 0).amax((2, 3)) - pixels.masked_fill(~scene, 1).amin((2, 3))
    extent, retoned = ranges.max(), (toned != pixels).any()
    numbers = [*noise_and_blur(severity), directional_falloff(power), gain, colour, extent, retoned]
    return Measures(toned, power, scene, torch.stack([each.squeeze() for each in numbers]))


def _compute_contrast(pixels: Tensor, scene: Tensor) -> Tensor:
    deviations = pixels - compute_masked_mean(pixels, scene)
    return compute_masked_mean(deviations.square(), scene).sqrt().mean()


def judge(measures: Measures, photo: Image.Image | None) -> Diagnosis:
    toned, power, scene, numbers = measures
    noise, blur, falloff, gain, colour, extent, retoned = numbers.tolist()
    # A flat image has the spectrum of an endless blur, but no detail to bring back.
    if extent < 1.5 / 255:
        return Diagnosis(toned, (), False, bool(retoned), power, scene)
    small = photo is not None and max(photo.size) <= _MOST_SHRINKING * max(toned.shape)
    found = {
        "blur": blur > _BLUR or falloff < _FALLOFF,
        "tone": gain > _CONTRAST_GAIN,
        "grey": colour * gain < _COLOUR,
        "jpeg": small and photo is not None and _coarsely_quantised(photo),
    }
    found["noise"] = noise > (_NOISE_BESIDE_ANOTHER_FAULT if any(found.values()) else _NOISE)
    faults = tuple(name for name in found if found[name])
    severe = noise > _SEVERE_NOISE or blur > _SEVERE_BLUR
    return Diagnosis(toned, faults, severe, bool(retoned), power, scene)


def _coarsely_quantised(photo: Image.Image) -> bool:
    """Whether the cosine coefficients of its blocks lie on a coarse grid, as JPEG leaves them.

    The pixels tell this, and not the header, so a photo gives one mask in whatever form it comes.
    """
    width, height = (min(side, _EXAMINED_SIDE) // 8 * 8 for side in photo.size)
    if min(width, height) < 64:
        return False
    grey = 255 * to_tensor(photo.crop((0, 0, width, height)).convert("L"))
    blocks = rearrange(grey, "1 1 (y h) (x w) -> (y x) h w", h=8, w=8)
    wave = torch.cos((torch.arange(8, device="cpu") + 0.5) * math.pi / 8) / math.sqrt(32)
    steps = torch.tensor(_COARSE_STEPS, device="cpu")[:, None]
    for coefficients in (blocks.sum(1) @ wave, blocks.sum(2) @ wave):
        # Coefficients near 0 lie on every grid.
        counted = coefficients.abs() > steps / 2
        agreement = (counted * torch.cos(2 * math.pi * coefficients / steps)).sum(1)
        if not (agreement > 0.7 * counted.sum(1) + 12).any():
            return False
    return True
