"""Several processes under `torchrun`; without it, a group of one."""

import atexit
import gc
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
# One process may finish its share of a folder long before another.
_PATIENCE = timedelta(days=1)

# Whether this process left shared work early, so that the others may still be waiting for it.
_failed = False


class Group(NamedTuple):
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, jobs: Sequence[T]) -> Sequence[T]:
        return jobs[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in every process."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """The leader's value, in every process."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0)
        return values[0]


def _backend_for(device: torch.device) -> str:
    """Windows has no NCCL, though torch names it as the default there too. gloo takes GPUs."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def _leave(backend: str) -> None:
    # Closing NCCL waits for the other processes, while `torchrun` stops them only once this one
    # has gone. Python sets `last_value` when an exception ends the program.
    if backend == "nccl" and (_failed or hasattr(sys, "last_value")):
        return
    # A gloo thread that still has tensors to free when Python shuts down aborts the process.
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()
    # Stray references can keep the threads from being joined, so let them have the interpreter.
    time.sleep(0.2)


@contextmanager
def joined(device: torch.device) -> Iterator[Group]:
    """Join the processes that `torchrun` started, unless the caller already has."""
    global _failed
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        backend = _backend_for(device)
        dist.init_process_group(backend, timeout=_PATIENCE)
        # It stays open, because a second group would find the first one's stale addresses.
        atexit.register(_leave, backend)
    group = Group(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Group()
    try:
        # NCCL sends objects through the current GPU.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield group
    except BaseException:
        _failed = True
        raise
