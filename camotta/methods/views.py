"""Look at images several ways, and average what the host says."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from camotta.engine.sample import Sample
from camotta.engine.student import Student
from camotta.hosts import prompts
from camotta.imaging.filters import resize
from camotta.imaging.pictures import Picture
from camotta.imaging.summaries import summarise
from camotta.imaging.windows import Window

# For each closer look: its margin and stretch, as `Window.widened` takes them; how many times it
# may enlarge the pixels that there are; and whether it is mirrored.
_ZOOMS = ((1.3, 1.0, 2.0, True), (1.15, 0.5, 2.9, False))
_LEAST_SHARE, _ZOOM_WEIGHT = 0.22, 2.0
# Closer looks are merged at up to about this side, so that their detail is kept.
_FINEST_SIDE = 512

# An image's index, the window through which to see it, and how much that counts.
Look = tuple[int, Window, float]
# From the window that holds the object, the picture and `flip` to windows and their weights.
Closer = Callable[[Window, Picture, bool], list[tuple[Window, float]]]


def average_views(
    student: Student,
    samples: Sequence[Sample],
    pictures: Sequence[Picture],
    guidance: Sequence[Tensor | None],
    flip: bool,
    closer: Closer | None,
    seen: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Each image's mean logits over itself, its mirror image, and any `closer` looks.

    `seen` spares the first of these passes, if its logits are known.
    """
    host, movable = student.host, samples[0].context is not None
    flip, zoom = flip and movable, closer and movable and "crop" not in host.prompts.values()

    def detect(looks: list[Look]) -> Sequence[Tensor]:
        return student.logits(
            [pictures[i].view(window) for i, window, _ in looks],
            [prompts.moved(samples[i].call, host, window) for i, window, _ in looks],
            [guidance[i] for i, *_ in looks],
        )

    size, images = pictures[0].size, range(len(pictures))
    wholes: list[Look] = [] if seen else [(i, Window.whole(size), 1) for i in images]
    mirrors: list[Look] = [(i, Window.whole(size, mirrored=True), 1) for i in images if flip]
    if student.batches_views:
        answers = detect(wholes + mirrors)
        seen, mirrored = seen or answers[: len(wholes)], answers[len(wholes) :]
    else:
        seen = seen or detect(wholes)
        mirrors = [look for look in mirrors if seen[look[0]].max() > 0]
        mirrored = detect(mirrors)
    means = [
        _Mean(logits, _merging_size(picture) if zoom else size)
        for logits, picture in zip(seen, pictures, strict=True)
    ]

    def add(looks: list[Look], answers: Sequence[Tensor]) -> None:
        for (i, window, weight), answer in zip(looks, answers, strict=True):
            means[i].add(answer, window, weight)

    add(mirrors, mirrored)
    if closer and zoom:
        looks = []
        for i, marked in enumerate(summarise(*(mean.total for mean in means))):
            # No closer look may leave out a prompt's points and corners.
            found = Window.holding(marked, size, prompts.landmarks(samples[i].call, host))
            looks += [(i, *look) for look in (closer(found, pictures[i], flip) if found else ())]
        add(looks, detect(looks))
    return [mean.total / mean.count for mean in means]


class _Mean:
    """A weighted sum of one image's views, at that `size`."""

    def __init__(self, first: Tensor, size: Sequence[int]) -> None:
        self._first, self.total = first, resize(first, size)
        self.count = torch.ones_like(self.total)

    def add(self, answer: Tensor, window: Window, weight: float) -> None:
        total, count, first = map(window.part, (self.total, self.count, self._first))
        logits = window.mirror(resize(answer, total.shape[-2:]))
        # A model that hides a box or a point answers in one place however the image moves.
        stayed = _overlap(answer, self._first)
        followed = _overlap(resize(logits, first.shape[-2:]), first)
        trusted = (stayed <= 0.7) | (stayed <= followed + 0.25)
        # Each further look at an empty frame would be one more chance to imagine an object.
        weights = weight * (trusted & (self._first.max() > 0)) * window.feather(total)
        total += weights * logits
        count += weights


def _merging_size(picture: Picture) -> list[int]:
    multiple = max(round(min(max(picture.resolution), _FINEST_SIDE) / max(picture.size)), 1)
    return [multiple * side for side in picture.size]


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of two maps of logits."""
    return ((a > 0) & (b > 0)).sum() / ((a > 0) | (b > 0)).sum().clamp_min(1)


def closer_looks(found: Window, picture: Picture, flip: bool) -> list[tuple[Window, float]]:
    # Enlarged without detail, the object is one that the model has never seen.
    if not picture.has_detail:
        return []
    enlarged, looks = min(max(picture.size) / max(picture.resolution), 1), []
    for margin, stretch, most, mirrored in _ZOOMS:
        window = found.widened(margin, max(enlarged / most, _LEAST_SHARE), stretch)
        looks.append((window._replace(mirrored=mirrored and flip), _ZOOM_WEIGHT))
    return looks
