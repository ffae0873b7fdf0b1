"""Step between a model and torch, for this thread and for a while."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

_LOCK = threading.Lock()
_PROXIES: dict[tuple[ModuleType | type, str], "_PerThread"] = {}


class OperatorMode(TorchDispatchMode):
    """Sees each operator that runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes a second."""
        return False


class _PerThread:
    """Stands for `theirs`, except in the threads that have put something else in its place."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._ours: dict[int, list[Any]] = {}

    def _target(self) -> Any:
        return self._ours.get(threading.get_ident(), [self._theirs])[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def __get__(self, instance: Any, owner: type) -> Any:
        """In a class it stands for a method."""
        return self if instance is None else self._target().__get__(instance, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target()(*args, **kwargs)


@contextmanager
def replaced(module: ModuleType | type, name: str, stand_in: Any) -> Iterator[None]:
    """The last thread to leave puts the original back."""
    thread = threading.get_ident()
    with _LOCK:
        if not isinstance(proxy := getattr(module, name), _PerThread):
            setattr(module, name, proxy := _PerThread(proxy))
            _PROXIES[module, name] = proxy
        proxy._ours[thread] = [*(earlier := proxy._ours.get(thread, [])), stand_in]
    try:
        yield
    finally:
        with _LOCK:
            if earlier:
                proxy._ours[thread] = earlier
            else:
                del proxy._ours[thread]
            if not proxy._ours:
                setattr(module, name, _PROXIES.pop((module, name))._theirs)


def _remove_other_threads_patches() -> None:
    """After a fork only the calling thread exists, and new threads may get the others' ids."""
    for (module, name), proxy in list(_PROXIES.items()):
        for thread_id in proxy._ours.keys() - {threading.get_ident()}:
            del proxy._ours[thread_id]
        if not proxy._ours:
            setattr(module, name, _PROXIES.pop((module, name))._theirs)
    _LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire,
        after_in_parent=_LOCK.release,
        after_in_child=_remove_other_threads_patches,
    )
