"""Load batches while the model trains."""

import multiprocessing
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, default_collate

from camotta.background import overlapped
from camotta.training.data import Labelled


def batches(
    dataset: Dataset[Any], indices: Iterator[list[int]], workers: int, pinned: bool
) -> Iterator[Any]:
    """A batch for each list of indices, in order.

    Workers are processes where they can be forked, as those leave the interpreter to the training.
    Otherwise they are threads: a forked process cannot read a GPU's tensors, and a spawned one runs
    the caller's script again and needs every lambda pickled.
    """
    if workers and isinstance(dataset, Labelled) and (dataset.on_gpu or not _forks()):
        # The caller's sequence need not bear threads, so its entries are taken in this one.
        return overlapped(_collated, map(dataset.part, indices), workers)
    return iter(DataLoader(dataset, batch_sampler=indices, num_workers=workers, pin_memory=pinned))


def _forks() -> bool:
    """Asking must not fix the method, as the caller may yet set it. The default comes first."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return (chosen or multiprocessing.get_all_start_methods()[0]) == "fork"


def _collated(part: Labelled) -> Any:
    return default_collate([part[index] for index in range(len(part))])
