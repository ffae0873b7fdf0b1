"""Decode, score and write in threads, while the main one adapts."""

import contextlib
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image

_LARGE = 25_000_000
THREAD_NAME = "camotta"


def _is_large(path: Path) -> bool:
    """From its header alone. Whoever reads the file will report what is wrong with it."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with Image.open(path) as image:
            return image.width * image.height > _LARGE
    return False


def spare_threads(device: torch.device | None, images: Iterable[Path] = ()) -> int:
    """The cores that torch leaves free while it computes on `device`, or on nothing.

    Each thread holds an image, so there are none for `images` of which any is large.
    """
    if any(map(_is_large, images)):
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    busy = 0 if device is None else torch.get_num_threads() if device.type == "cpu" else 1
    return min(max((cores or 1) - busy, 0), 8)


def overlapped[A, B](function: Callable[[A], B], items: Iterable[A], threads: int) -> Iterator[B]:
    """`map`, in order, with at most `threads` items under way. If `items` raises, what it has
    already given is still finished and yielded."""
    if not threads:
        yield from map(function, items)
        return
    pending: deque[Future[B]] = deque()
    with ThreadPoolExecutor(threads, THREAD_NAME) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > threads:
                    yield pending.popleft().result()
        except (Exception, KeyboardInterrupt):
            yield from (future.result() for future in pending if not future.exception())
            raise
        yield from (future.result() for future in pending)
