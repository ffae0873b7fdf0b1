"""`results.csv`: a row for each photo, each frame, and each file that could not be read."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from camotta.prediction.entries import Entry
from camotta.spreadsheets import csv_lines

_BOX = ("box_left", "box_top", "box_right", "box_bottom")
_COLUMNS = (
    *("image", "status", "area", "quality", *_BOX),
    *("faults", "frame", "seconds", "mask", "error"),
)


def lines(entries: Iterable[Entry], failures: Mapping[str, str]) -> Iterator[bytes]:
    failed = ({"image": name, "status": "unreadable", "error": x} for name, x in failures.items())
    return csv_lines(_COLUMNS, chain(map(_row, entries), failed))


def _row(entry: Entry) -> dict[str, Any]:
    return dict(zip(_BOX, entry.box or (), strict=False)) | {
        "image": entry.image,
        "status": entry.status,
        "area": f"{entry.area:.6g}",
        "quality": None if entry.quality is None else f"{entry.quality:.4f}",
        "faults": "+".join(entry.faults),
        "frame": entry.frame,
        "seconds": None if entry.seconds is None else f"{entry.seconds:.3f}",
        "mask": entry.mask,
    }
