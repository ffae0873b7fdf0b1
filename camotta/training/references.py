"""Load the photos that `Adapter.fit` learns from."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor
from tqdm.auto import tqdm

from camotta.hosts.preparation import Prepared
from camotta.imaging import folders, photos
from camotta.imaging.diagnosis import diagnose
from camotta.imaging.faults import shuffled
from camotta.imaging.masks import open_mask, open_pair
from camotta.training.entries import Entry, in_order, is_indexed, is_model_input, is_path

Opened = tuple[photos.Photo, Image.Image | None]
_MOST_BYTES = 2**30


def _listed(images: Any, masks: Any) -> tuple[Any, Any]:
    if is_path(images):
        images = folders.list_images(images)
        if is_path(masks):
            files = folders.list_images(masks, folders.MASK_FOLDERS)
            pairs, unpaired = folders.pair_by_stem(images, files)
            if missing := sorted(set(unpaired) & set(images)):
                raise ValueError(f"{len(missing)} images have no mask, such as {missing[0]}.")
            return pairs, None
    if is_path(masks):
        raise TypeError("masks may be a folder only if images is one; pass a sequence of masks.")
    if masks is not None and not is_indexed(images):
        raise TypeError(f"A {type(images).__name__} must give its masks itself, beside its images.")
    if masks is not None and len(masks) != len(images):
        raise ValueError(f"Got {len(images)} images and {len(masks)} masks.")
    return images, masks


def opened(
    images: Any, masks: Any, most: int, generator: Generator, progress: bool
) -> Iterator[Opened]:
    """The images and their masks, at random if they can be indexed. Unreadable ones are left
    out."""
    images, masks = _listed(images, masks)
    indexed, unreadable, count = is_indexed(images), [], 0
    order = list(islice(shuffled(len(images), generator), len(images))) if indexed else None
    total, hidden = None if order is None else min(most, len(order)), None if progress else True
    places = in_order(images) if order is None else order
    for place in tqdm(places, "camotta: photos", total, False, disable=hidden, delay=2):
        entry = None
        try:
            entry = place if isinstance(place, Entry) else Entry.of(images[place])
            entry = entry if masks is None else entry._replace(mask=masks[place])
            found = _open(entry.image, entry.mask)
        except (OSError, ValueError) as error:
            if not isinstance(error, OSError) and not (entry and any(map(is_path, entry[:2]))):
                raise
            warnings.warn(f"An image is left out of the fit. {error}", stacklevel=5)
            unreadable.append(str(error))
            continue
        count += 1
        yield found
    if unreadable and not count:
        raise ValueError(f"No image given to fit could be read. {unreadable[0]}")
    if not count:
        raise ValueError("fit needs at least one image.")


def _open(image: Any, mask: Any) -> Opened:
    if is_model_input(image):
        return image, None if mask is None else open_mask(mask)
    return (photos.open_photo_with_alpha(image), None) if mask is None else open_pair(image, mask)


def load_references(
    pairs: Iterable[Opened], prepare: Callable[[photos.Photo], Prepared], most: int
) -> tuple[Tensor, Prepared]:
    """The first of them as (N, 3 or 4, H, W) uint8 at the first image's size, and that image.

    Degraded photos are left out, as they make poor teachers.
    """
    first = None
    clean: list[Tensor] = []
    degraded: list[Tensor] = []
    for photo, truth in pairs:
        prepared = prepare(photo)
        first = first or prepared
        height, width = first.tensor.shape[-2:]
        pixels = F.interpolate(
            prepared.pixels.cpu(), (height, width), mode="bilinear", antialias=True
        )
        reference = (diagnosis := diagnose(pixels, prepared.photo)).toned
        if truth is not None:
            reference = torch.cat([reference, photos.to_pixels(truth, (height, width))], dim=1)
        (degraded if diagnosis.degraded else clean).append(photos.to_bytes(reference))
        count = len(clean) + len(degraded)
        if count == most or count * reference.numel() > _MOST_BYTES:
            break
    assert first is not None
    if not clean:
        warnings.warn(
            "Every image given to fit looks noisy or blurred, or has another fault; clean ones "
            "teach more.",
            stacklevel=3,
        )
    if len({reference.shape for reference in clean + degraded}) > 1:
        raise ValueError("Give a mask for every image or for none.")
    return torch.cat(clean or degraded), first
