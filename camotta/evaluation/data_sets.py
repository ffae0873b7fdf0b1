"""The labelled images that `evaluate` takes: folders, lists of files and torch data sets."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from camotta.evaluation.records import UNNAMED
from camotta.files import UNREADABLE, content, digest
from camotta.hosts.host import Host, HostError
from camotta.hosts.normalisation import Normalisation
from camotta.imaging import folders, photos
from camotta.imaging.masks import open_pair_with_alpha
from camotta.resuming.descriptions import of_values, with_content
from camotta.training.entries import (
    Entry,
    in_order,
    is_indexed,
    is_model_input,
    is_path,
    shared_normalisations,
)

Source = folders.Folder | Sequence[Any] | Dataset[Any] | DataLoader[Any]
Data = Source | Mapping[str, Source]


class Labelled(NamedTuple):
    photo: Image.Image
    truth: Image.Image
    prompts: dict[str, Any]


class DataSet:
    """Pairs of files.

    Attributes:
        names: A file name for each image, which no other has.
        prefix: What comes before that in a record.
        files: Those that will be read, if it is known.
        tensors: The size and normalisation of its images, if they are the model's own input.
        prompts: Those that come with each image.
    """

    name, prefix = UNNAMED, ""
    tensors: tuple[tuple[int, int], Normalisation] | None = None
    prompts: Sequence[str] = ()

    def __init__(self, pairs: Sequence[Any], names: list[str] | None = None) -> None:
        self._pairs = [(Path(image), Path(mask)) for image, mask in pairs]
        self.files = [path for pair in self._pairs for path in pair]
        self.names = names or [image.name for image, _ in self._pairs]
        if len(set(self.names)) < len(self.names):
            raise ValueError("Two images share a file name, so their scores would be mixed up.")

    def image(self, index: int) -> str:
        """As a record names it."""
        return self.prefix + self.names[index]

    def content(self, index: int) -> str:
        return content(*self._pairs[index])

    def open(self, index: int) -> Labelled:
        return Labelled(*open_pair_with_alpha(*self._pairs[index]), {})


class _Entries(DataSet):
    """What gives its images by index or in order. It is read once through, for names and hashes."""

    def __init__(self, data: Any, host: Host, device: torch.device) -> None:
        super().__init__([])
        self._data, self._host, self._device = data, host, device
        self._rest: Iterator[tuple[int, Entry]] = iter(())
        self._place = -1
        self._contents: list[str] = []
        names: list[str | None] = []

        def read_through() -> Iterator[Any]:
            for entry in self._all():
                names.append(entry and entry.name)
                self._contents.append(UNREADABLE if entry is None else self._content(entry))
                if entry is None:
                    continue
                if entry.mask is None:
                    raise TypeError(
                        f"Entry {len(names) - 1} has no mask. evaluate takes (image, mask) pairs, "
                        "or dicts with 'image' and 'mask'."
                    )
                self.prompts, self._last = list(self._prompts(entry)), entry.image
                yield entry.image

        images = read_through()
        if shared := shared_normalisations(images, host, device):
            self.tensors = tuple(self._last.shape[-2:]), shared[0]
        for _ in images:
            pass
        self.names = _file_names(names)

    def _all(self) -> Iterator[Entry | None]:
        if not is_indexed(self._data):
            yield from in_order(self._data)
            return
        for index in range(len(self._data)):
            try:
                yield Entry.of(self._data[index])
            except OSError:  # It is reported when its turn comes.
                yield None

    def _prompts(self, entry: Entry) -> dict[str, Any]:
        return {name: value for name, value in entry.others.items() if name in self._host.prompts}

    def _content(self, entry: Entry) -> str:
        held = {"image": entry.image, "mask": entry.mask, **self._prompts(entry)}
        try:
            return digest([ascii(of_values(with_content(held))).encode()])
        except (OSError, ValueError, SyntaxError, RuntimeError):  # Pillow decodes a file only now.
            return UNREADABLE

    def content(self, index: int) -> str:
        return self._contents[index]

    def _entry(self, index: int) -> Entry:
        if is_indexed(self._data):
            return Entry.of(self._data[index])
        if not 0 <= self._place < index:
            self._rest = enumerate(in_order(self._data))
        self._place = index
        entry = next((entry for place, entry in self._rest if place == index), None)
        if entry is None or self._content(entry) != self._contents[index]:
            raise RuntimeError(
                f"The {type(self._data).__name__} gives other entries when it is read again. "
                "Switch off shuffling and random augmentation, or pass a Dataset."
            )
        return entry

    def open(self, index: int) -> Labelled:
        entry = self._entry(index)
        if is_model_input(image := entry.image):
            if self.tensors is None:
                raise HostError("The data set mixes float tensors with images of another kind.")
            tensor = photos.check_model_input(image.to(self._device), self._device)[1]
            image = photos.to_bytes(self.tensors[1].undo(tensor)[0].clamp(0, 1))
        return Labelled(*open_pair_with_alpha(image, entry.mask), self._prompts(entry))


def _file_names(names: list[str | None]) -> list[str]:
    """An entry's number stands in for a name, and tells namesakes apart."""
    own = [Path(name).name if name else f"{index:05d}" for index, name in enumerate(names)]
    suffixes = Image.registered_extensions()
    own = [name if Path(name).suffix.lower() in suffixes else f"{name}.png" for name in own]
    if len({folders.loose_name(Path(name).stem) for name in own}) == len(own):
        return own
    return [f"{index:05d}-{name}" for index, name in enumerate(own)]


def _is_listed(data: Any) -> bool:
    return isinstance(data, list | tuple)


def _one(source: Any, host: Host, device: torch.device) -> DataSet:
    if isinstance(source, str | os.PathLike):
        found = DataSet(*folders.find_samples(source))
        found.name = folder_name(source)
        return found
    source = list(source) if isinstance(source, Iterator) else source
    if _is_listed(source) and all(
        _is_listed(each) and len(each) == 2 and all(map(is_path, each)) for each in source
    ):
        return DataSet(source)
    return _Entries(source, host, device)


def folder_name(folder: folders.Folder) -> str:
    """As it was given, since a link's target may be named anything."""
    return Path(os.path.abspath(folder)).name  # noqa: PTH100


def by_name(named: Sequence[tuple[str, Source]]) -> dict[str, Source]:
    names = [name for name, _ in named]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"Two data sets are named {repeated[0]!r}. Name them with a dict, or as NAME=FOLDER."
        )
    return dict(named)


def parse(data: Any, host: Host, device: torch.device) -> list[DataSet]:
    if _is_listed(data) and data and all(map(is_path, data)):
        data = by_name([(folder_name(each), each) for each in data])
    one = partial(_one, host=host, device=device)
    if not isinstance(data, Mapping):
        return [one(data)]
    if not all(isinstance(name, str) and name for name in data):
        raise TypeError(f"Data sets are named by text; got {list(data)}.")
    found = [one(source) for source in data.values()]
    for name, each in zip(data, found, strict=True):
        each.name, each.prefix = name, f"{name}/"
    return found
