"""Training scenes: a labeled image as it is, degraded, cropped to background, or in a mosaic."""

import zlib
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Generator, Tensor
from torchvision.transforms.functional import to_pil_image

from camotta.engine.graphs import shared_graphs
from camotta.imaging import photos
from camotta.imaging.camera import uniform
from camotta.imaging.faults import FAULTS
from camotta.imaging.masks import open_mask, open_pair
from camotta.imaging.pictures import Picture
from camotta.imaging.summaries import summarise
from camotta.imaging.windows import Window
from camotta.refining import restore_picture
from camotta.training.crops import empty_box

Pair = tuple[Path, Path]
SceneKind = Literal["clean", "degraded", "empty", "mosaic", "extra"]

FOLD_COUNT = 2
# One in this many camouflage images also gives a scene of each other kind.
_KIND_PERIODS: dict[SceneKind, int] = {"degraded": 6, "empty": 5, "mosaic": 9}
_MIN_PAIR_COUNT = 2 * FOLD_COUNT
_MIN_EMPTY_SIDE = 112
_MAX_SIDE = 1024
_RESTORED_FRACTION = 0.7


class SceneSpec(NamedTuple):
    """Determines a scene. `other_pair` is the unlabeled half of a mosaic."""

    kind: SceneKind
    pair: Pair
    variant: int
    fold: int
    other_pair: Pair | None = None

    @property
    def name(self) -> str:
        return f"{self.pair[0].stem}-{_hash_pair(self.pair):08x}-{self.kind}-{self.variant}"


def _hash_pair(pair: Pair) -> int:
    return zlib.crc32("/".join(pair[0].parts[-3:]).encode())


class Scene(NamedTuple):
    """`masks` is (1, 2, H, W): the ground truth, and any object that the detector left out."""

    picture: Picture
    masks: Tensor
    windows: list[Window]


def list_scenes(pairs: list[Pair], extra_pairs: list[Pair], variant_count: int) -> list[SceneSpec]:
    if len(pairs) < _MIN_PAIR_COUNT:
        raise ValueError(f"Training needs at least {_MIN_PAIR_COUNT} images, got {len(pairs)}.")
    # All scenes of one image share a fold.
    folds = {
        pair: index % FOLD_COUNT
        for group in (pairs, extra_pairs)
        for index, pair in enumerate(sorted(group, key=_hash_pair))
    }
    specs = []
    for variant in range(variant_count):
        specs += [SceneSpec("clean", pair, variant, folds[pair]) for pair in pairs]
        specs += [SceneSpec("extra", pair, variant, folds[pair]) for pair in extra_pairs]
        for offset, (kind, period) in enumerate(_KIND_PERIODS.items()):
            for index in range((variant + offset) % period, len(pairs), period):
                if kind == "empty" and not empty_box(open_mask(pairs[index][1]), _MIN_EMPTY_SIDE):
                    continue
                # Half of the mosaics show the same animal twice.
                other_pair = pairs[index - index % 2] if kind == "mosaic" else None
                specs.append(
                    SceneSpec(kind, pairs[index], variant, folds[pairs[index]], other_pair)
                )
    return specs


def build_scene(spec: SceneSpec) -> Scene:
    generator = Generator().manual_seed(zlib.crc32(spec.name.encode()))
    image, mask = _load_pair(spec.pair)
    distractor = Image.new("L", mask.size)
    if spec.kind == "empty":
        box = empty_box(mask, _MIN_EMPTY_SIDE)
        image, mask, distractor = (layer.crop(box) for layer in (image, mask, distractor))
    elif spec.other_pair:
        image, mask, distractor = _build_mosaic(spec.pair, spec.other_pair, generator)
    if (spec.variant + (spec.kind not in ("clean", "extra"))) % 2:
        image, mask, distractor = map(ImageOps.mirror, (image, mask, distractor))

    if spec.kind == "degraded" or (spec.kind == "empty" and uniform(0, 1, generator) < 0.2):
        picture = _degrade_image(image, generator)
    else:
        picture = Picture(pixels := photos.to_pixels(image, (256, 256)), image, pixels)
    masks = torch.cat([photos.to_tensor(layer) for layer in (mask, distractor)], dim=1)
    windows = [Window.whole(picture.size)]
    if spec.kind in ("clean", "degraded"):
        windows += _select_zoom_window(masks[:, :1], picture.size, generator)
    return Scene(picture, masks, windows)


def _load_pair(pair: Pair) -> tuple[Image.Image, Image.Image]:
    image, mask = open_pair(*pair)
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image, mask.resize(image.size, Image.Resampling.BILINEAR)


def _build_mosaic(pair: Pair, other_pair: Pair, generator: Generator) -> list[Image.Image]:
    """Two objects side by side. Returns the image and each object's mask."""
    side = 320
    layers = [Image.new(mode, (2 * side, side)) for mode in ("RGB", "L", "L")]
    for index, (image, mask) in enumerate(map(_load_pair, (pair, other_pair))):
        left, top, right, bottom = mask.getbbox() or (0, 0, *mask.size)
        margin = uniform(0.05, 0.5, generator) * max(right - left, bottom - top)
        box = max(left - margin, 0), max(top - 2 * margin, 0)
        box += min(right + margin, mask.width), min(bottom + 2 * margin, mask.height)
        for layer, source in ((layers[0], image), (layers[1 + index], mask)):
            tile = source.resize((side, side), Image.Resampling.BICUBIC, box)
            layer.paste(ImageOps.mirror(tile) if index else tile, (index * side, 0))
    return [*map(ImageOps.mirror, layers)] if uniform(0, 1, generator) < 0.5 else layers


def _degrade_image(image: Image.Image, generator: Generator) -> Picture:
    """Degrade `image`, and in most cases restore it with HRR at a detector's input size."""
    degrade = FAULTS[int(uniform(0, len(FAULTS), generator))]
    image = to_pil_image(degrade(photos.to_tensor(image), generator)[0].clamp(0, 1))
    side = 32 * int(uniform(7, 15, generator))
    pixels = photos.to_pixels(image, (side, side))
    if uniform(0, 1, generator) > _RESTORED_FRACTION:
        return Picture(pixels, image, pixels)
    return restore_picture(pixels, image, shared_graphs(pixels.device, False))


def _select_zoom_window(mask: Tensor, size: tuple[int, ...], generator: Generator) -> list[Window]:
    """A flipped crop around the object, or around a part of it if it fills the image."""
    (summary,) = summarise(F.adaptive_max_pool2d(mask, size) - 0.5)
    if (window := Window.holding(summary, size)) is None:
        return []
    window = window.widened(uniform(1.1, 1.6, generator), 0.2, 0.5)
    if window.extent[0] * window.extent[1] > 0.6 * size[0] * size[1]:
        spans = []
        for span, extent in zip((window.rows, window.columns), window.extent, strict=True):
            length = round(uniform(0.6, 0.85, generator) * extent)
            start = span.start + int(uniform(0, extent - length, generator))
            spans.append(slice(start, start + length))
        window = Window(size, *spans)
    return [window._replace(mirrored=True)]
