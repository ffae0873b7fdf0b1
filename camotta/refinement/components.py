"""Connected components of a (1, 1, H, W) mask on a coarse grid, with no device synchronization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.imaging.filters import area_means

_GRID = 192
# Enough to join a spiral or a maze that fills that grid.
_ROUNDS, _JUMPS = 12, 3


def find_unsupported_objects(mask: Tensor, support: Tensor) -> Tensor:
    """The pixels of those components of `mask` that do not overlap `support`. All are boolean."""
    is_unsupported = sum_per_component(pool_to_grid(mask), support.float()) == 0
    return expand_from_grid(is_unsupported, mask) & mask


def pool_to_grid(marked: Tensor) -> Tensor:
    grid = min(marked.shape[-2], _GRID), min(marked.shape[-1], _GRID)
    return area_means(marked.float(), grid).sign()


def expand_from_grid(cells: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(cells.float(), like.shape[-2:], mode="nearest-exact").bool()


def sum_per_component(found: Tensor, votes: Tensor) -> Tensor:
    """For each cell of `found`, the sum of the pixels' votes over the object that it is in."""
    objects = label_components(found)
    # Whole numbers, whose sum is the same in any order.
    votes = (1024 * area_means(votes, found.shape[2:])).long().flatten()
    return votes.new_zeros(len(votes) + 1).index_add_(0, objects.flatten(), votes)[objects]


def dilate_map(maps: Tensor, radius: int) -> Tensor:
    width = 2 * radius + 1
    return F.max_pool2d(F.max_pool2d(maps, (width, 1), 1, (radius, 0)), (1, width), 1, (0, radius))


def label_components(found: Tensor) -> Tensor:
    """Number each object of a map of zeros and ones by its last cell, and the background 0."""
    cells = torch.arange(1, found.numel() + 1, device=found.device).view_as(found)
    labels = F.pad((found * cells).flatten(), (1, 0))
    for _ in range(_ROUNDS):
        widened = F.pad((found * dilate_map(labels[1:].view_as(found), 1)).flatten(), (1, 0))
        # A GPU runs every round sooner than it could be asked.
        if labels.is_cpu and torch.equal(widened, labels):
            break
        # A cell passes a higher label on to the cell that it is named after, and so to its whole
        # part. Then each takes the label of that cell, which halves the way.
        labels = widened.scatter_reduce(0, labels.long(), widened, "amax")
        for _ in range(_JUMPS):
            labels = labels[labels.long()]
    return labels[1:].view_as(found).long()
