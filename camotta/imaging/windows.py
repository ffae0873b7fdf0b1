"""A part of an image, enlarged to the whole and perhaps mirrored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.imaging.summaries import Summary

_FEATHER = 0.1


class Window(NamedTuple):
    """`rows` and `columns` count the pixels of an image of that `size`."""

    size: tuple[int, ...]
    rows: slice
    columns: slice
    mirrored: bool = False

    @classmethod
    def whole(cls, size: tuple[int, ...], mirrored: bool = False) -> "Window":
        return cls(size, slice(0, size[0]), slice(0, size[1]), mirrored)

    @classmethod
    def holding(
        cls, found: Summary, size: tuple[int, ...], landmarks: Sequence[Tensor] = ()
    ) -> "Window | None":
        """The least that holds all that a map marks, and the (N, 2) points, each (x, y)."""
        spans = []
        for axis, (counts, side) in enumerate(zip((found.rows, found.columns), size, strict=True)):
            if not (places := counts.nonzero().flatten().tolist()):
                return None
            places = [place * side // len(counts) for place in (places[0], places[-1])]
            places += [int(place) for points in landmarks for place in points[:, 1 - axis].tolist()]
            spans.append(slice(min(places), max(places) + 1))
        return cls(size, spans[0], spans[1])

    def widened(self, margin: float, least: float, stretch: float) -> "Window":
        """`margin` times as large, and at `least` that share of each side, within the image.

        With a `stretch` of 0 it has the image's aspect ratio, and with 1 it keeps its own.
        """
        shares = [length / side for length, side in zip(self.extent, self.size, strict=True)]
        spans = []
        for span, own, side in zip(self[1:3], shares, self.size, strict=True):
            share = margin * own**stretch * max(shares) ** (1 - stretch)
            length = max(round(min(max(share, least), 1) * side), 1)
            first = min(max((span.start + span.stop - length) // 2, 0), side - length)
            spans.append(slice(first, first + length))
        return self._replace(rows=spans[0], columns=spans[1])

    @property
    def extent(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def spans(self, size: Sequence[int]) -> tuple[slice, slice]:
        """The rows and columns, at least one of each, where the image has another `size`."""
        spans = []
        for span, old, new in zip(self[1:3], self.size, size, strict=True):
            start = min(round(span.start * new / old), new - 1)
            spans.append(slice(start, max(round(span.stop * new / old), start + 1)))
        return spans[0], spans[1]

    def part(self, maps: Tensor) -> Tensor:
        """The window's part of maps that cover the image at any resolution. It is no copy."""
        rows, columns = self.spans(maps.shape[-2:])
        return maps[..., rows, columns]

    def mirror(self, maps: Tensor) -> Tensor:
        return maps.flip(-1) if self.mirrored else maps

    def feather(self, part: Tensor) -> Tensor:
        """Weights for that part, which fade out wherever the window ends inside the image."""
        ramps = []
        for span, side, length in zip(self[1:3], self.size, part.shape[-2:], strict=True):
            rising = torch.arange(0.5, length, device=part.device) / (_FEATHER * length)
            rising = rising.clamp_max(1)
            ramps.append(rising ** (span.start > 0) * rising.flip(0) ** (span.stop < side))
        return torch.outer(*ramps)

    def layer(self, maps: Tensor) -> Tensor:
        """The view of (B, C, h, w) maps that cover the image at any resolution."""
        if self.extent == self.size:
            return self.mirror(maps)
        y, x = (
            (length / side, (span.start + span.stop) / side - 1)
            for span, length, side in zip(self[1:3], self.extent, self.size, strict=True)
        )
        transform = maps.new_tensor([[x[0], 0, x[1]], [0, y[0], y[1]]]).expand(len(maps), 2, 3)
        grid = F.affine_grid(transform, list(maps.shape), align_corners=False)
        return self.mirror(F.grid_sample(maps, grid, padding_mode="border", align_corners=False))

    def points(self, points: Tensor) -> Tensor:
        """Where (..., 2) points, each (x, y), lie in the view."""
        (height, width), moved = self.size, points.clone()
        x = (points[..., 0] - self.columns.start) * (width / self.extent[1])
        moved[..., 0] = width - x if self.mirrored else x
        moved[..., 1] = (points[..., 1] - self.rows.start) * (height / self.extent[0])
        return moved
