"""Clean pictures to degrade, so that the steps have a real target."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import trange

from camotta.imaging.photos import to_bytes
from camotta.imaging.scenes import scene
from camotta.imaging.tone import repair_tone

_SCENES = 16
_LARGEST_SCENE = 384


@functools.lru_cache(maxsize=2)
def _scenes(side: int) -> Tensor:
    numbers = trange(_SCENES, desc="camotta: references", leave=False, disable=None, delay=2)
    pictures, masks = map(torch.stack, zip(*(scene(side, n) for n in numbers), strict=True))
    return to_bytes(torch.cat([repair_tone(pictures), masks], dim=1))


def generated_references(size: tuple[int, int]) -> Tensor:
    """(N, 4, h, w) uint8 scenes with their masks. Similar sizes share one set."""
    return _scenes(min(32 * math.ceil(max(size) / 32), _LARGEST_SCENE))


def picked(reference: Tensor, size: tuple[int, ...], device: torch.device) -> Tensor:
    """One reference as (1, C, H, W) in [0, 1]."""
    return F.interpolate(reference[None].to(device) / 255, size, mode="bilinear", antialias=True)
