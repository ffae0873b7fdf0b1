"""The map between RGB pixels in [0, 1] and the numbers that a model takes."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.hosts.host import Host, HostError
from camotta.imaging.filters import thumbnail


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: str = "rgb"

    def apply(self, pixels: Tensor) -> Tensor:
        mean, std = _statistics(self, pixels.device, pixels.dtype)
        return (self._reorder(pixels) - mean) / std

    def undo(self, inputs: Tensor) -> Tensor:
        mean, std = _statistics(self, inputs.device, inputs.dtype)
        return self._reorder(inputs * std + mean)

    def _reorder(self, images: Tensor) -> Tensor:
        return images.flip(-3) if self.channels == "bgr" else images


@functools.cache
def _statistics(of: Normalisation, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Made once, because a CUDA graph cannot hold an upload."""
    with torch.inference_mode(False):
        return torch.tensor([of.mean, of.std], device=device, dtype=dtype).view(2, 3, 1, 1)


IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
UNIT = Normalisation((0.0,) * 3, (1.0,) * 3)
CENTRED = Normalisation((0.5,) * 3, (1.0,) * 3)
SIGNED = Normalisation((0.5,) * 3, (0.5,) * 3)
BYTES = Normalisation((0.0,) * 3, (1 / 255,) * 3)
# The upper half of [-1, 1] lies on the levels of [0, 1] too, so it comes first.
_USUAL = {
    IMAGENET: "normalised with ImageNet's statistics",
    SIGNED: "in [-1, 1]",
    UNIT: "in [0, 1]",
    CENTRED: "in [-.5, .5]",
    BYTES: "in [0, 255]",
}


def declared(host: Host) -> Normalisation | None:
    if isinstance(host.mean, tuple) and isinstance(host.std, tuple):
        return Normalisation(host.mean, host.std, host.channels)
    return None


def for_photos(host: Host) -> Normalisation:
    """ImageNet's statistics are the field's convention, and so the default."""
    return declared(host) or IMAGENET._replace(channels=host.channels)


def for_tensor(inputs: Tensor, host: Host) -> Normalisation | None:
    """The normalisation of a (1, 3, H, W) tensor, if `host` or its 8-bit levels tell it."""
    found, usual = declared(host), next((n for n in _USUAL if _has_grey_levels(inputs, n)), None)
    if found is None:
        return usual and usual._replace(channels=host.channels)
    # A thumbnail forgives noise that was added after normalising and never clipped.
    small = thumbnail(inputs, 8)
    # A flat image lies on every grid, or on any by chance.
    if usual and not _has_grey_levels(inputs, found, 0.1) and len(small.unique()) > 100:
        raise HostError(
            f"The image is {_USUAL[usual]}, but the model takes {found.channels.upper()} with mean "
            f"{_rounded(found.mean)} and std {_rounded(found.std)}. Normalise it so, pass the "
            "photo itself, or correct the statistics with host=Host(mean=..., std=...)."
        )
    if _share_outside(small, found, 0.15):
        raise _misfit(inputs, "the mean and std that Host gives")
    return found


def guesses(inputs: Tensor, host: Host) -> tuple[Normalisation, ...]:
    """The usual normalisations whose range holds a tensor that `for_tensor` cannot tell.

    The narrowest comes first, as it is the harmless way to be wrong: read too widely, a sound image
    looks faint, and repairing that takes it out of the range that the model knows.
    """
    smooth = thumbnail(inputs, max(max(inputs.shape[-2:]) // 4, 8))
    narrow = [
        each
        for each in (UNIT, CENTRED, SIGNED)
        if _share_outside(smooth, each, 0.1) < 0.02 and _share_outside(inputs, each, 0.1) < 0.2
    ]
    wide = BYTES if inputs.max() > 16 else IMAGENET
    # What lies outside is clipped, which is harmless only if it is noise.
    slack = 0.05 + _noise(wide.undo(inputs))
    if _share_outside(smooth, wide, slack) > 0.04:
        raise _misfit(inputs, "any usual normalisation")
    return tuple(each._replace(channels=host.channels) for each in (*narrow, wide))


def possible(inputs: Tensor, host: Host) -> tuple[Normalisation, ...]:
    """The one that `for_tensor` tells, or else the `guesses`."""
    return (known,) if (known := for_tensor(inputs, host)) else guesses(inputs, host)


def _noise(pixels: Tensor) -> float:
    """Its standard deviation at half the size, from the median of the finest diagonal detail.

    White noise halves with the size, enlarged noise grows, and a photo's texture does neither.
    """
    fine, coarse = (
        float(each.diff(dim=-1).diff(dim=-2).abs().median()) / 1.35
        for each in (pixels, F.avg_pool2d(pixels, 2))
    )
    return max(fine / 2, coarse - fine)


def _misfit(inputs: Tensor, statistics: str) -> HostError:
    return HostError(
        f"The image's values, {inputs.min():.3g} to {inputs.max():.3g}, do not fit {statistics}. "
        "Pass host=Host(mean=..., std=...) with the statistics that made this tensor."
    )


def _share_outside(inputs: Tensor, candidate: Normalisation, slack: float) -> float:
    return float(((candidate.undo(inputs) - 0.5).abs() > 0.5 + slack).float().mean())


def _rounded(values: tuple[float, ...]) -> list[float]:
    return [round(value, 3) for value in values]


def _has_grey_levels(inputs: Tensor, candidate: Normalisation, slack: float = 0.02) -> bool:
    """Only the true normalisation takes a stored photo back to whole 8-bit levels."""
    levels = 255 * candidate.undo(inputs[..., ::3, ::3])
    whole = (levels - levels.round()).abs() < slack
    return bool((whole & (levels > -0.5) & (levels < 255.5)).all())
