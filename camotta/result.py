"""What a call returns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from camotta.config import Config
from camotta.engine.sample import Sample, require_finite
from camotta.engine.trainer import Status
from camotta.figures import Panel, grid
from camotta.hcl.prototypes import confidence
from camotta.imaging.edges import along_edges
from camotta.imaging.masks import check_not_sideways, open_mask
from camotta.imaging.memory import strips
from camotta.imaging.photos import MAX_COLOUR_PIXELS, Images, check_size, split, to_bytes, to_pixels
from camotta.imaging.pictures import Picture
from camotta.imaging.transparency import BACKGROUND_LOGIT, fill_invisible_
from camotta.methods.base import Prediction
from camotta.refinement.safeguards import inner_confidence

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# All of a result's maps take 36 bytes a pixel, so those of a larger photo are not kept.
_MOST_KEPT_PIXELS = 25_000_000
_PLOTTED_SIDE = 1024


def _resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Always a new tensor."""
    if maps.shape[-2:] == size:
        return maps.clone()
    # Given three channels, torch works in another layout and then copies the whole result.
    planes = F.interpolate(maps.flatten(0, 1)[:, None], size, mode="bilinear")
    return planes.view(*maps.shape[:2], *size)


def _stretch_(mask: Tensor, bounds: Tensor) -> Tensor:
    """Take the range of `bounds` to [0, 1] in place, unless they are all equal."""
    low, high = bounds.aminmax()
    varies = high > low
    return mask.sub_(low * varies).div_(torch.where(varies, high - low, 1))


def probabilities(
    logits: Tensor, size: tuple[int, ...], stretch: bool, edges: Picture | None = None
) -> Tensor:
    if edges is None:
        mask = _resized(logits, size)
    elif (mask := along_edges(logits, edges)).shape[-2:] != size:
        mask = _resized(mask, size)
    mask.sigmoid_()
    return _stretch_(mask, mask) if stretch else mask


def as_saved(mask: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """(1, 1, h, w) probabilities as the field's scripts save them: resized, stretched, 8-bit."""
    # Widened first, so that each band of columns can be made taller by itself.
    wide = _resized(mask.detach().float(), (mask.shape[-2], size[1]))

    def bands() -> Iterator[tuple[slice, Tensor]]:
        for columns in strips(size[::-1]):
            yield columns, _resized(wide[..., columns], (size[0], columns.stop - columns.start))

    bounds = torch.stack([bound for _, band in bands() for bound in band.aminmax()])
    saved = np.empty(size, np.uint8)
    for columns, band in bands():
        saved[:, columns] = to_bytes(_stretch_(band, bounds)[0, 0]).cpu().numpy()
    return saved


def _batch(maps: list[Tensor]) -> Tensor:
    """Unlike `torch.cat`, this spares a single image a copy."""
    return maps[0] if len(maps) == 1 else torch.cat(maps)


class _Sources(NamedTuple):
    """What one image's lesser maps are made from, at the model's size."""

    bare: Tensor
    logits: Tensor
    image: Tensor
    reconstruction: Tensor
    config: Config
    visibility: Image.Image | None

    def at(self, name: str, size: tuple[int, ...]) -> Tensor:
        if name == "before":
            return fill_invisible_(
                probabilities(self.bare, size, self.config.stretch), self.visibility
            )
        if name == "confidence":
            return _resized(confidence(self.logits, self.config.edge_weight), size)
        check_size(size[1], size[0], MAX_COLOUR_PIXELS, f" for Result.{name}")
        return _resized(getattr(self, name), size)


@dataclass(frozen=True)
class Result:
    """The outcome for a batch. Maps are float32, at the size of the image that was given.

    All maps but `mask` are brought to that size when first read, and over 25 megapixels at each
    reading.

    Attributes:
        mask: Foreground probabilities after adaptation, (B, 1, H, W).
        losses: Each weighted term at each step, (B, steps); NaN where an image took no such step.
        statuses: For each image, "bare" (`iters=0`), "no steps" (none were needed), "adapted", or
            "collapsed" or "diverged", in which case `mask` is the last sound one.
        faults: For each image, those that the method found in it.
        precision: The arithmetic used, and why if it is not the fast one.
        execution: "CUDA graphs", or "eager" with the reason.
        guide: The encoder that guided TAG and PCC on the photo, or "none" with the reason.
        refiner: "unrestricted", "none", or "cod" or "file" with a digest of the learned weights.
    """

    mask: Tensor
    losses: dict[str, Tensor]
    statuses: tuple[Status, ...]
    faults: tuple[tuple[str, ...], ...]
    precision: str
    execution: str
    guide: str
    refiner: str
    _sources: tuple[_Sources, ...] = field(repr=False)
    _kept: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def before(self) -> Tensor:
        """The bare model's probabilities, (B, 1, H, W)."""
        return self._full_size("before")

    @property
    def image(self) -> Tensor:
        """The input as RGB in [0, 1], (B, 3, H, W)."""
        return self._full_size("image")

    @property
    def reconstruction(self) -> Tensor:
        """HRR's restoration of `image`."""
        return self._full_size("reconstruction")

    @property
    def confidence(self) -> Tensor:
        """PCC's confidence in `mask`, in [0, 1]."""
        return self._full_size("confidence")

    @property
    def quality(self) -> Tensor:
        """(B,) in [0, 1]: how far to trust each mask. It is the mean confidence inside it, or 0."""
        return torch.stack([inner_confidence(sources.logits) for sources in self._sources])

    def _full_size(self, name: str) -> Tensor:
        if name in self._kept:
            return self._kept[name]
        maps = self.at(name, self.mask.shape[-2:])
        if self.mask[0].numel() <= _MOST_KEPT_PIXELS:
            self._kept[name] = maps
        return maps

    def at(self, name: str, size: tuple[int, ...]) -> Tensor:
        """The map "before", "image", "reconstruction" or "confidence" at that (height, width).

        It is made from the model's size, so a preview of a large photo takes little memory.
        """
        return _batch([sources.at(name, size) for sources in self._sources])

    @property
    def status(self) -> Status:
        """The status of most concern in the batch."""
        return max(self.statuses, key=get_args(Status).index)

    @classmethod
    def of(cls, sample: Sample, seen: Prediction, guide: str, refiner: str = "none") -> "Result":
        student, pixels = sample.student, sample.pixels
        rebuilt = pixels if seen.reconstruction is None else seen.reconstruction
        visibility = sample.image.visibility
        mask = probabilities(seen.logits, sample.image.size, student.config.stretch, seen.edges)
        logits = fill_invisible_(seen.logits.clone(), visibility, BACKGROUND_LOGIT)
        return cls(
            mask=fill_invisible_(mask, visibility),
            losses={name: steps[None].clone() for name, steps in seen.losses.items()},
            statuses=(seen.status or "no steps",),
            faults=(sample.faults_found,),
            precision=student.precision,
            execution=str(student.graphs),
            guide=guide,
            refiner=refiner,
            # Copies, since a model may write its next answer over the last.
            _sources=(
                _Sources(sample.bare.clone(), logits, pixels, rebuilt, student.config, visibility),
            ),
        )

    @classmethod
    def of_bare_model(cls, sample: Sample) -> "Result":
        require_finite(bool(sample.bare.isfinite().all()))
        result = cls.of(sample, Prediction(sample.bare, status="bare"), "none: the bare model")
        return replace(result, precision="the model's own", execution="eager: the bare model")

    @classmethod
    def join(cls, results: Sequence["Result"]) -> "Result":
        """Merge the results for single images of one size."""
        none = results[0].mask.new_empty(1, 0)
        names = dict.fromkeys(name for result in results for name in result.losses)
        return cls(
            mask=_batch([result.mask for result in results]),
            losses={
                name: pad_sequence([r.losses.get(name, none)[0] for r in results], True, torch.nan)
                for name in names
            },
            statuses=tuple(result.status for result in results),
            faults=tuple(each for result in results for each in result.faults),
            precision=results[0].precision,
            execution=results[-1].execution,
            guide=results[0].guide,
            refiner=results[0].refiner,
            _sources=tuple(each for result in results for each in result._sources),
        )

    def plot(self, truth: Images | None = None) -> "Figure":
        """Draw a row for each image, with its masks on it. Save that with `.savefig(path)`.

        Args:
            truth: The true mask, or one for each image, at any size.
        """
        scale = min(_PLOTTED_SIDE / max(self.mask.shape[-2:]), 1)
        size = tuple(math.ceil(side * scale) for side in self.mask.shape[-2:])
        images, truths = self.at("image", size), self._truths(truth, size)
        panels = [
            Panel("before", images, self.at("before", size), truths),
            Panel("after", images, _resized(self.mask, size), truths),
            Panel("mask", _resized(self.mask, size)),
            Panel("reconstruction", self.at("reconstruction", size)),
            Panel("confidence", self.at("confidence", size)),
        ]
        return grid(panels if truths is None else [*panels, Panel("true mask", truths)])

    def _truths(self, truth: Images | None, size: tuple[int, ...]) -> Tensor | None:
        if truth is None:
            return None
        # For one image, a third axis holds colours.
        stacked = len(self.mask) > 1 and isinstance(truth, Tensor | np.ndarray) and truth.ndim == 3
        entries = list(truth) if stacked else split(truth)  # type: ignore[arg-type]
        if len(entries) != len(self.mask):
            raise ValueError(f"Got {len(entries)} true masks for {len(self.mask)} images.")
        masks = [open_mask(entry) for entry in entries]
        for mask in masks:
            check_not_sideways(mask.size, (self.mask.shape[3], self.mask.shape[2]), "The true mask")
        return torch.cat([to_pixels(mask, size) for mask in masks])
