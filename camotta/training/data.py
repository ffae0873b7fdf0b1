"""Labelled photos at the size for training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset, Subset

from camotta.background import spare_threads
from camotta.failures import Failures
from camotta.files import digest
from camotta.hosts import prompts
from camotta.hosts.host import Host
from camotta.hosts.normalisation import for_photos
from camotta.hosts.preparation import Prepared
from camotta.imaging import photos
from camotta.imaging.masks import open_pair
from camotta.processes import Group
from camotta.resuming.descriptions import of_values, with_content


@dataclass(eq=False)
class Labelled(Dataset[tuple[Tensor, Tensor, dict[str, Tensor]]]):
    """Each entry is (image, mask), or (image, mask, that image's prompts by name).

    `on_gpu` says whether loading any of them reads a tensor that is held on a GPU.
    """

    entries: Sequence[Any]
    size: tuple[int, int]
    host: Host
    shared: Mapping[str, Any]
    on_gpu: bool = False

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        pixels, mask, call = self.load(index)
        own = {name: call.inputs[name] for name in prompts.aligned(self.host)}
        pixels, mask = (photos.to_bytes(each[0]) for each in (pixels, mask))
        return pixels, mask, own

    def part(self, indices: Sequence[int]) -> "Labelled":
        return replace(self, entries=[self.entries[index] for index in indices])

    def open(self, index: int) -> tuple[Image.Image, Image.Image, dict[str, Any]]:
        """The photo, its mask and its model inputs, all at their own size."""
        image, mask, *own = self.entries[index]
        photo, truth = open_pair(image, mask)
        given = {**self.shared, **(own[0] if own else {})}
        return photo, truth, prompts.with_truth(self.host, given, truth, photo.size[::-1])

    def load(self, index: int) -> tuple[Tensor, Tensor, prompts.Call]:
        """The same at the size for training."""
        (photo, truth, given), convention = self.open(index), for_photos(self.host)
        pixels, mask = (photos.to_pixels(each, self.size) for each in (photo, truth))
        prepared = Prepared(pixels, convention, photo.size[::-1])
        return pixels, mask, prompts.call_for(prepared, self.host, given)


def readable(dataset: Labelled, group: Group) -> tuple[Labelled, str, dict[str, str]]:
    """The entries that can be read, the digest of what they hold, and the others' faults.

    Every file is opened before the first step, so that the batches do not depend on a fault.
    """
    entries, failures = dataset.entries, Failures()
    # Another kind of sequence may make its entries anew each time, and counts by its length.
    fixed = isinstance(entries, list | tuple)

    def read(index: int) -> tuple[int, str, bool]:
        single = dataset.part([index])
        single.load(0)
        image, mask, *own = single.entries[0]
        held = {"image": image, "mask": mask, **(own[0] if own else {})}
        used = tree_leaves([held, *dataset.shared.values(), *dataset.host.inputs.values()])
        on_gpu = any(isinstance(each, Tensor) and each.device.type != "cpu" for each in used)
        counted = held if fixed else {"image": None, "mask": None}
        return index, ascii(of_values(with_content(counted))), on_gpu

    def named(index: int) -> Path:
        image = entries[index][0]
        return Path(image if isinstance(image, str | os.PathLike) else f"Entry {index}")

    paths = {index: named(index) for index in group.share(range(len(entries)))}
    # Sequences repeat their file names.
    has_one_directory = len({path.parent for path in paths.values()}) == 1
    jobs = [(path.name if has_one_directory else str(path), index) for index, path in paths.items()]
    threads = spare_threads(None, paths.values()) if fixed else 0
    own = list(failures.readable(read, jobs, threads))
    sound = sorted(each for share in group.gather(own) for each in share)
    failed = failures.report(group)
    if failed and not sound:
        raise ValueError(f"No image could be read with its mask. {next(iter(failed.values()))}")
    kept: Any = Subset(entries, [index for index, *_ in sound])  # type: ignore[arg-type]
    held = digest(text.encode() for _, text, _ in sound)
    return replace(dataset, entries=kept, on_gpu=any(on_gpu for *_, on_gpu in sound)), held, failed
