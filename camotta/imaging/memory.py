"""Keep the work on a large photo within a few bytes a pixel, and move it without waiting."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

_STRIP, _LARGE = 2**20, 4_000_000
_TURN = threading.RLock()


def _replace_lock() -> None:
    """A lock that another thread holds at a fork is never released in the child."""
    global _TURN
    _TURN = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)


def strips(shape: tuple[int, ...], millions: int = 1) -> Iterator[slice]:
    """The rows of a (height, width) map, about so many million pixels at a time."""
    step = max(millions * _STRIP // shape[1], 1)
    return (slice(top, min(top + step, shape[0])) for top in range(0, shape[0], step))


def in_turn(pixels: int) -> contextlib.AbstractContextManager[object]:
    """Threads take turns at large images, so as not to multiply their memory."""
    return _TURN if pixels > _LARGE else contextlib.nullcontext()


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """CUDA has read the CPU's memory when this returns, and need not finish its queue first."""
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")
