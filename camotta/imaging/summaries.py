"""What the CPU must know of a map. Each reading waits for a GPU, so maps are read together."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from camotta.imaging.filters import area_means

_GRID_SIDE = 64


class Summary(NamedTuple):
    """`rows`, `columns` and the `cells` of a coarse grid count the foreground pixels in each, and
    are on the CPU."""

    rows: Tensor
    columns: Tensor
    cells: Tensor
    finite: bool

    @property
    def share(self) -> float:
        """How much of the map is marked."""
        return float(self.rows.sum()) / (len(self.rows) * len(self.columns))


def summarise(*maps: Tensor) -> list[Summary]:
    """For (1, 1, h, w) logits of any sizes, with one wait."""
    parts = []
    for logits in maps:
        marked = logits[0, 0] > 0
        cells = (
            area_means(marked.float(), (_GRID_SIDE, _GRID_SIDE)) * marked.numel() / _GRID_SIDE**2
        )
        parts += [marked.sum(1), marked.sum(0), cells.ceil().long().flatten()]
        parts.append(logits.isfinite().all()[None])
    read = torch.cat(parts).cpu().split([len(part) for part in parts]) if parts else ()
    return [
        Summary(rows, columns, cells.view(_GRID_SIDE, _GRID_SIDE), bool(finite))
        for rows, columns, cells, finite in itertools.batched(read, 4)
    ]
