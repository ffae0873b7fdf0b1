"""An image at the size that a model takes, with the photo's own pixels behind it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from camotta.imaging.diagnosis import Diagnosis
from camotta.imaging.photos import to_tensor
from camotta.imaging.tone import compute_masked_mean
from camotta.imaging.windows import Window


class Picture(NamedTuple):
    """`pixels` is (1, 3, H, W) in [0, 1], after any repair.

    If there is a `photo` to cut from, `shrunk` is that photo at the same size, unrepaired. Blur and
    severe noise leave no detail that enlarging would show. `scene` is the diagnosis's.
    """

    pixels: Tensor
    photo: Image.Image | None = None
    shrunk: Tensor | None = None
    degraded: bool = False
    has_detail: bool = True
    scene: Tensor | None = None

    @classmethod
    def of(
        cls, restored: Tensor, photo: Image.Image | None, shrunk: Tensor, diagnosis: Diagnosis
    ) -> "Picture":
        """A noisy photo's own pixels would bring back what restoring has just removed."""
        own = None if "noise" in diagnosis.faults else photo
        has_detail = not (diagnosis.severe or "blur" in diagnosis.faults)
        return cls(restored, own, shrunk, diagnosis.degraded, has_detail, diagnosis.scene)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[-2:])

    @property
    def resolution(self) -> tuple[int, ...]:
        """The rows and columns that there are to cut from."""
        return self.size if self.photo is None else self.photo.size[::-1]

    def view(self, window: Window, size: tuple[int, ...] | None = None) -> Tensor:
        """What the window shows, stretched to `size`, or else to the model's own size."""
        # A detector has learned from photos that were shrunk with the softer filter.
        how = Image.Resampling.BICUBIC if size else Image.Resampling.BILINEAR
        size = size or self.size
        if window.extent == size == self.size:
            return window.mirror(self.pixels)

        def enlarged(pixels: Tensor) -> Tensor:
            shrinks = any(old > new for old, new in zip(window.extent, size, strict=True))
            return F.interpolate(window.part(pixels), size, mode="bicubic", antialias=shrinks)

        if self.photo is None or self.shrunk is None:
            return window.mirror(enlarged(self.pixels).clamp(0, 1))
        rows, columns = window.spans(self.resolution)
        box = columns.start, rows.start, columns.stop, rows.stop
        own = self.photo.resize((size[1], size[0]), how, box, reducing_gap=2)
        # The repair was made at the model's size: a gain in contrast, and a remainder.
        gain = _compute_deviation(self.pixels, self.scene) / _compute_deviation(
            self.shrunk, self.scene
        )
        repaired = gain * to_tensor(own, gain.device) + enlarged(self.pixels - gain * self.shrunk)
        return window.mirror(repaired.clamp(0, 1))


def _compute_deviation(pixels: Tensor, scene: Tensor | None) -> Tensor:
    """The standard deviation within `scene`, which is never 0."""
    scene = torch.ones_like(pixels[:, :1]) if scene is None else scene
    deviations = pixels - compute_masked_mean(pixels, scene)
    return compute_masked_mean(deviations.square(), scene).mean().sqrt() + 1e-6
