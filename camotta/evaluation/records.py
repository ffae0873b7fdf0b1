"""Per-image scores, and the paired statistics drawn from them."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from camotta.evaluation.scores import ALL_METRICS

BARE = "none"
# For data that came with no name.
UNNAMED = "data"
WORSE_BY = 0.02


def file_name(image: str) -> str:
    """A record's `image` without its data set."""
    return image.rpartition("/")[2]


class Record(NamedTuple):
    """One method's scores on one image under one condition.

    `image` is a file's name. If data sets were given by name, it is as in "CAMO/frog.jpg".
    """

    image: str
    condition: str
    method: str
    seconds: float
    scores: dict[str, float]

    def check(self) -> "Record":
        """For one that was read from a file."""
        named = all(isinstance(name, str) for name in self[:3])
        if not named or not all(map(math.isfinite, [self.seconds, *self.scores.values()])):
            raise ValueError("a record holds three names and finite numbers")
        if unknown := self.scores.keys() - ALL_METRICS:
            raise ValueError(f"there is no metric {min(unknown)!r}")
        return self


class Series(NamedTuple):
    """Names one method's records on a data set under a condition."""

    data_set: str
    condition: str
    method: str


class Saved(NamedTuple):
    """The folders of a series' masks, of small copies of its inputs, and of its true masks."""

    masks: Path
    inputs: Path
    truths: Path

    def files(self, image: str) -> tuple[Path, Path, Path]:
        stem = Path(image).stem
        return self.masks / f"{stem}.png", self.inputs / f"{stem}.jpg", self.truths / f"{stem}.png"


class Row(NamedTuple):
    """One metric's summary. `gain` is the mean of after minus before, and `error` its standard
    error; `worse` is the share of images that lost more than .02."""

    condition: str
    method: str
    metric: str
    count: int  # type: ignore[assignment]
    before: float
    after: float
    gain: float
    error: float
    worse: float
    seconds: float
    data_set: str


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def direction(metric: str) -> int:
    """1 if higher is better, and -1 if lower is."""
    return -1 if metric == "mae" else 1


def paired(series: Series, records: list[Record], baseline: list[Record]) -> Iterator[Row]:
    """A row for each metric, which compares each image's score with its own in `baseline`."""
    bare = {record.image: record.scores for record in baseline}
    for metric in records[0].scores:
        before = [bare[record.image][metric] for record in records]
        after = [record.scores[metric] for record in records]
        gains = [new - old for old, new in zip(before, after, strict=True)]
        means = map(statistics.fmean, (before, after, gains))
        worse = statistics.fmean(-direction(metric) * gain > WORSE_BY for gain in gains)
        seconds = statistics.fmean(record.seconds for record in records)
        summary = (*means, standard_error(gains), worse, seconds)
        yield Row._make((*series[1:], metric, len(records), *summary, series.data_set))
