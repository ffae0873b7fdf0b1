"""Take the scores that a journal lacks: degrade each image, call each method, and measure."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from camotta.background import overlapped
from camotta.evaluation import saved_maps, scores
from camotta.evaluation.conditions import MOST_PIXELS, Condition
from camotta.evaluation.data_sets import DataSet
from camotta.evaluation.journal import Journal, Line
from camotta.evaluation.methods import Methods
from camotta.evaluation.records import Record, Saved, Series
from camotta.evaluation.saved_maps import OthersMaps
from camotta.hosts import prompts
from camotta.hosts.host import Host
from camotta.imaging import masks, photos, transparency
from camotta.isolation.context import derive_seed
from camotta.result import as_saved


class Sample(NamedTuple):
    """An image that has been read. Its `prompts` are for a photo of `size`, (width, height)."""

    image: str
    pending: list[Series]
    photo: Image.Image
    truth: Image.Image
    prompts: dict[str, Any]
    size: tuple[int, int]
    maps: dict[str, np.ndarray]
    visibility: Image.Image | None


class _Answer(NamedTuple):
    image: str
    series: Series
    seconds: float
    mask: Tensor | np.ndarray
    guide: str
    photo: Tensor | Image.Image
    truth: Image.Image


@dataclass
class Scoring:
    """`size` is the model's, and `saved` is empty unless masks are to be saved."""

    series: list[Series]
    conditions: list[Condition]
    methods: Methods
    others: Mapping[str, OthersMaps]
    metrics: list[str]
    host: Host
    size: tuple[int, int]
    seed: int
    journal: Journal
    saved: Mapping[Series, Saved]

    def pending(self, data_set: DataSet, index: int) -> list[Series]:
        own = (series for series in self.series if series.data_set == data_set.name)
        return [series for series in own if not self._is_done(data_set.image(index), series)]

    def _is_done(self, image: str, series: Series) -> bool:
        line = self.journal.lines.get((image, *series[1:]))
        if line is None or not line.gives(self.metrics):
            return False
        files = self.saved[series].files(image) if self.saved else None
        return files is None or (line.saved and all(path.exists() for path in files))

    def read(self, data_set: DataSet, index: int) -> Sample:
        image, pending = data_set.image(index), self.pending(data_set, index)
        photo, truth, given = data_set.open(index)
        photo, visibility = transparency.flatten_alpha(photo), transparency.get_visibility(photo)
        size = photo.size
        if any(each.before_resizing and not each.is_clean for each in self.conditions):
            photos.check_size(*size, MOST_PIXELS, f" for degrading {image} before resizing")
        if not any(condition.before_resizing for condition in self.conditions):
            photo = photo.resize(self.size[::-1], Image.Resampling.BILINEAR)
        maps = {
            name: scores.at_size_of(truth, masks.open_map(self.others[name].files[image]), image)
            for name in self.others.keys() & {series.method for series in pending}
        }
        return Sample(image, pending, photo, truth, given, size, maps, visibility)

    def score(self, samples: Iterable[Sample], threads: int) -> None:
        """A mask is written after its record, which a kill must not leave it without."""
        answers = chain.from_iterable(map(self._answers, samples))
        for line, files in overlapped(self._measured, answers, threads):
            self.journal.add(line)
            saved_maps.write(files)

    def _answers(self, sample: Sample) -> Iterator[_Answer]:
        for condition in self.conditions:
            if not (pending := [x for x in sample.pending if x.condition == condition.name]):
                continue
            seed = derive_seed(self.seed, Path(sample.image).stem)
            photo = condition.photo(sample.photo, self.size, seed)
            size = photo.shape[1:] if isinstance(photo, Tensor) else photo.size[::-1]
            inputs = self._prompts(sample, size)
            for series in pending:
                start = time.perf_counter()
                mask, guide = self._predict(series.method, sample, photo, inputs)
                seconds = time.perf_counter() - start
                self.methods.check_model(series.method)
                yield _Answer(sample.image, series, seconds, mask, guide, photo, sample.truth)

    def _predict(
        self, method: str, sample: Sample, photo: Tensor | Image.Image, inputs: Mapping[str, Any]
    ) -> tuple[Tensor | np.ndarray, str]:
        if method in sample.maps:
            return sample.maps[method], ""
        mask, guide = self.methods(method, photo, inputs)
        transparency.fill_invisible_(mask, sample.visibility)
        is_full_size = mask.shape[-2:] == sample.truth.size[::-1]
        return _convert_to_levels_(mask) if is_full_size else mask, guide

    def _prompts(self, sample: Sample, size: tuple[int, ...]) -> dict[str, Any]:
        """For the photo at that (height, width), at which the methods get it."""
        given, scale = dict(sample.prompts), [size[1] / sample.size[0], size[0] / sample.size[1]]
        for name in (name for name in given if self.host.prompts[name] in ("box", "points")):
            values = prompts.as_coordinates(given[name]).float()
            given[name] = values * values.new_tensor(scale * (values.shape[-1] // 2))
        return prompts.with_truth(self.host, given, sample.truth, size)

    def _measured(self, answer: _Answer) -> tuple[Line, dict[Path, bytes]]:
        image, series, seconds, mask, guide, photo, truth = answer
        key, pixels = (image, *series[1:]), np.asarray(truth)
        levels = mask if isinstance(mask, np.ndarray) else as_saved(mask, pixels.shape)
        earlier = self.journal.lines.get(key) or Line(Record(*key, seconds, {}))
        metrics = list(dict.fromkeys([*earlier.record.scores, *self.metrics]))
        values, counts = scores.measure(levels, pixels, metrics)
        line = Line.of(
            Record(*key, seconds, values), counts, earlier.saved or bool(self.saved), guide
        )
        if not self.saved:
            return line, {}
        paths = self.saved[series].files(image)
        return line, saved_maps.encode_missing(paths, earlier.saved, levels, photo, truth)


def _convert_to_levels_(mask: Tensor) -> np.ndarray:
    """Return `as_saved(mask)` at the same size, overwriting `mask` to save 4 bytes per pixel."""
    minimum, maximum = mask.aminmax()
    if maximum > minimum:
        mask.sub_(minimum).div_(maximum - minimum)
    return mask.mul_(255).round_().byte()[0, 0].numpy()
