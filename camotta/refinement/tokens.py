"""The guide's tokens for a whole image and a closer look, and the way between them and maps."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from camotta.imaging.filters import area_means, resize
from camotta.imaging.pictures import Picture
from camotta.imaging.windows import Window
from camotta.refinement.guide import PATCH, Encoder
from camotta.refinement.types import Detected

# Tokens a side. The closer look gets more, since it is the one that sees the outline.
_WHOLE, _CLOSER = 24, 32
# A smaller image gets fewer in proportion.
_FULL_SIDE, _FEWEST = 224, 4
_MARGIN, _LEAST_SHARE, _STRETCH = 1.3, 0.25, 0.5
# Enlarged from fewer pixels a side, a closer look differs from the whole in its blur above all.
_LEAST_PIXELS = 96


class Tokens:
    """Values for tokens are (N, C): the whole image's rows first, and then the closer look's.

    Attributes:
        features: Of unit length, about the mean of the whole image.
        counts: How many tokens each view has.
    """

    def __init__(self, closer: Window, views: Sequence[Tensor]) -> None:
        self._closer, self._sides = closer, [view.shape[-1] for view in views]
        self.counts = [side**2 for side in self._sides]
        self._closer_features = F.normalize(_listed(views[1:]), dim=1)
        self.features = F.normalize(_listed(views) - views[0].mean((2, 3)), dim=1)

    def pool(self, maps: Tensor) -> Tensor:
        """The mean of (1, C, H, W) maps under each token."""
        parts = zip((maps, self._closer.part(maps)), self._sides, strict=True)
        return _listed([area_means(part, (side, side)) for part, side in parts])

    def contrast(self, mask: Tensor) -> Tensor:
        """How unlike its surroundings a (1, 1, H, W) mask's object is: one minus their cosine."""
        inside = self.pool(mask)[self.counts[0] :, 0]
        means = torch.stack([inside, 1 - inside]) @ self._closer_features
        return 1 - F.cosine_similarity(means[0], means[1], dim=0)

    def paint(self, values: Tensor, size: Sequence[int]) -> Tensor:
        """(1, C, H, W) maps, from the closer look wherever it reaches."""
        parts = zip(values.split(self.counts), self._sides, strict=True)
        whole, closer = (rearrange(part, "(h w) c -> 1 c h w", h=side) for part, side in parts)
        part = self._closer.part(maps := resize(whole, size))
        part.lerp_(resize(closer, part.shape[-2:]), self._closer.feather(part))
        return maps


def token_sides(picture: Picture) -> tuple[int, ...]:
    """How many tokens a side each view gets."""
    share = min(max(picture.resolution) / _FULL_SIDE, 1)
    return tuple(max(round(share * side), _FEWEST) for side in (_WHOLE, _CLOSER))


def tokenised(guide: Encoder, photos: Sequence[Detected]) -> list[Tokens]:
    """For pictures of equal `token_sides`, which share the guide's two passes."""
    pictures = [photo.picture for photo in photos]
    wholes, closers = [Window.whole(picture.size) for picture in pictures], []
    for picture, _, marked, _ in photos:
        window = Window.holding(marked, picture.size) or Window.whole(picture.size)
        least = max(_LEAST_SHARE, _LEAST_PIXELS / max(picture.resolution))
        # Mirrored, so that the guide has something new to see where the object fills the image.
        closers.append(window.widened(_MARGIN, least, _STRETCH)._replace(mirrored=True))
    grids = []
    for windows, side in zip((wholes, closers), token_sides(pictures[0]), strict=True):
        pairs = zip(pictures, windows, strict=True)
        views = torch.cat([picture.view(window, (side * PATCH,) * 2) for picture, window in pairs])
        grids.append(windows[0].mirror(_encoded(guide, views, side)).split(1))
    return list(map(Tokens, closers, zip(*grids, strict=True)))


def _encoded(guide: Encoder, view: Tensor, side: int) -> Tensor:
    features = guide(view)
    if getattr(features, "ndim", 0) != 4 or len(features) != len(view):
        raise ValueError("A guide must return a tensor of features of shape (1, C, h, w).")
    return (
        features.to(view)
        if features.shape[2:] == (side, side)
        else resize(features.to(view), (side, side))
    )


def _listed(grids: Sequence[Tensor]) -> Tensor:
    return torch.cat([rearrange(grid, "1 c h w -> (h w) c") for grid in grids])
