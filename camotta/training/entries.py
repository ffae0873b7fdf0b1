"""Read the entries of a torch `Dataset` or `DataLoader`, as people write them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from camotta.hosts import normalisation
from camotta.hosts.host import Host
from camotta.hosts.normalisation import Normalisation
from camotta.imaging import folders, photos

_IMAGE_KEYS = (*folders.IMAGE_FOLDERS, "photo", "pixel_values")
_MASK_KEYS = (*folders.MASK_FOLDERS, "label", "target", "annotation")
_NAME_KEYS = ("name", "file_name", "filename")
_TENSORS_ASKED = 64


class Entry(NamedTuple):
    """`others` holds whatever else it has by name, such as prompts."""

    image: Any
    mask: Any = None
    name: str | None = None
    others: Mapping[str, Any] = {}

    @classmethod
    def of(cls, item: Any) -> "Entry":
        """From an image, an (image, mask, ...) tuple or a dict."""
        if isinstance(item, Mapping):
            others, rest = item, []
            image, mask = (_first(item, keys) for keys in (_IMAGE_KEYS, _MASK_KEYS))
            if image is None:
                raise TypeError(f"An entry has no 'image', but {', '.join(map(repr, item))}.")
        else:
            image, *rest = item if isinstance(item, tuple | list) else [item]
            # A class number, or a name beside a loaded image, may stand where a mask would.
            mask = rest.pop(0) if rest and _is_mask(rest[0], image) else None
            others = next((each for each in rest if isinstance(each, Mapping)), {})
        names = [*(others[key] for key in _NAME_KEYS if key in others), *rest, image]
        return cls(image, mask, next((os.fspath(x) for x in names if is_path(x)), None), others)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_model_input(image: object) -> bool:
    return isinstance(image, Tensor) and image.is_floating_point()


def _is_picture(value: Any) -> bool:
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim >= 2
    return is_array or is_path(value) or isinstance(value, Image.Image)


def _is_mask(value: Any, image: Any) -> bool:
    if isinstance(value, str) and not is_path(image):
        return os.path.isfile(value)  # noqa: PTH113
    return _is_picture(value)


def _first(item: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    named = {str(key).lower(): value for key, value in item.items()}
    return next((named[key] for key in keys if _is_picture(named.get(key))), None)


def is_indexed(data: Any) -> bool:
    """If not, it can only be read in its own order."""
    has_both = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return has_both and not isinstance(data, IterableDataset)


def in_order(data: Iterable[Any]) -> Iterator[Entry]:
    """One pass, in which a loader's batches are taken apart."""
    if not isinstance(data, Iterable):
        raise TypeError(
            f"The data is a {type(data).__name__}, which has no len() and cannot be iterated. "
            "Give a folder, a sequence, a Dataset or a DataLoader."
        )
    if not isinstance(data, DataLoader) or data.batch_sampler is None:
        return map(Entry.of, data)
    return (Entry.of(_row(batch, index)) for batch in data for index in range(_length(batch)))


def _length(batch: Any) -> int:
    first = _first(batch, _IMAGE_KEYS) if isinstance(batch, Mapping) else batch
    first = first[0] if isinstance(first, tuple | list) else first
    if not isinstance(first, Tensor) or first.ndim != 4:
        raise TypeError(
            "The DataLoader's batches must hold the images as one tensor, first or under 'image'. "
            "Pass its .dataset instead."
        )
    return len(first)


def _row(field: Any, index: int) -> Any:
    """Undoes torch's collation, which stacks tensors and numbers, and lists strings."""
    if isinstance(field, Mapping):
        return {key: _row(value, index) for key, value in field.items()}
    if isinstance(field, tuple | list):
        is_text = field and all(map(is_path, field))
        return field[index] if is_text else [_row(each, index) for each in field]
    return field[index] if isinstance(field, Tensor) else field


def shared_normalisations(
    images: Iterable[Any], host: Host, device: torch.device
) -> tuple[Normalisation, ...]:
    """Float tensors were all made alike, so together they tell what one alone may not.

    These are the normalisations that fit them all, narrowest first. Photos have none.
    """
    shared: tuple[Normalisation, ...] | None = None
    for image in islice(images, _TENSORS_ASKED):
        if not is_model_input(image):
            return ()
        tensor = photos.check_model_input(image.to(device), device)[1]
        possible = normalisation.possible(tensor, host)
        shared = tuple(each for each in possible if shared is None or each in shared)
        if len(shared) < 2:
            break
    return shared or ()
