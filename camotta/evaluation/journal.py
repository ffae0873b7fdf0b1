"""The results folder's record of finished work, from which an interrupted run resumes."""

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from camotta.evaluation.records import Record
from camotta.evaluation.scores import POOLED
from camotta.files import parsing
from camotta.resuming.log import Log

# A record's image, condition and method.
Key = tuple[str, str, str]
_LOG_NAME = "records"


class Line(NamedTuple):
    """A record, its map's `histograms` unless it is older than those, and whether the map is
    saved. `guide` is its `Result.guide`, or "" if it has none or is older than that field."""

    record: Record
    histograms: str = ""
    saved: bool = False
    guide: str = ""

    @classmethod
    def of(cls, record: Record, counts: np.ndarray, saved: bool, guide: str) -> "Line":
        packed = zlib.compress(counts.astype("<u4").tobytes("C"))
        return cls(record, base64.b64encode(packed).decode(), saved, guide)

    @property
    def counts(self) -> np.ndarray:
        packed = zlib.decompress(base64.b64decode(self.histograms))
        return np.frombuffer(packed, "<u4").reshape(2, 256).astype(int)

    def gives(self, metrics: Sequence[str]) -> bool:
        return all(self.histograms if x in POOLED else x in self.record.scores for x in metrics)


class Journal:
    """Each process adds a line a score to a file of its own. With no folder it only remembers."""

    def __init__(self, folder: Path | None, rank: int) -> None:
        self.lines: dict[Key, Line] = {}
        self._log = None if folder is None else Log(folder, _LOG_NAME, rank)
        for place, text in self._log or ():
            with parsing(place.path, "evaluate", _remedy(place.number)):
                self.remember([_parse(text)])

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return bool(Log(folder, _LOG_NAME).files())

    def remember(self, lines: Iterable[Line]) -> None:
        """A score is taken again only to add to it, so of two the fuller one is the later."""

        def fullness(line: Line) -> tuple[int, bool, bool]:
            return len(line.record.scores), bool(line.histograms), line.saved

        for line in lines:
            key = line.record[:3]
            self.lines[key] = max(line, self.lines.get(key, line), key=fullness)

    def add(self, line: Line) -> None:
        self.remember([line])
        if self._log:
            more = {"histograms": line.histograms, "saved": line.saved, "guide": line.guide}
            self._log.add(line.record._asdict() | more)


def _remedy(line: int) -> str:
    return f"Delete its line {line} to have that score taken again, or choose another output folder"


def _parse(text: bytes) -> Line:
    fields = json.loads(text)
    histograms, saved = fields.pop("histograms", ""), bool(fields.pop("saved", False))
    guide = str(fields.pop("guide", ""))
    line = Line(Record(**fields).check(), histograms, saved, guide)
    try:
        if histograms and not line.counts.any():
            raise ValueError("its histograms are empty")
    except zlib.error as error:
        raise ValueError(error) from error
    return line
