"""Have a GPU add its gradients in a fixed order, and give the caller's settings back afterwards."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic

_LOCK, _CHANGES = threading.Lock(), ExitStack()
_USERS: list[torch.device] = []


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """The settings are the whole process's, so the last thread to leave restores them."""
    if device.type != "cuda":
        yield
        return
    with _LOCK:
        if not _USERS:
            _CHANGES.enter_context(_settings())
        _USERS.append(device)
    try:
        yield
    finally:
        with _LOCK:
            _USERS.remove(device)
            if not _USERS:
                _CHANGES.close()


@contextmanager
def _settings() -> Iterator[None]:
    cudnn, memory = torch.backends.cudnn, torch.utils.deterministic
    enabled = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    before = cudnn.deterministic, cudnn.benchmark, memory.fill_uninitialized_memory  # type: ignore[attr-defined]
    # An error for a kernel with no such form would also hit the caller's other threads. The
    # public switch would import torch's compiler, and change one of its settings.
    torch._C._set_deterministic_algorithms(True, warn_only=lenient or not enabled)
    cudnn.deterministic, cudnn.benchmark, memory.fill_uninitialized_memory = True, False, False  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings():
            if not enabled:
                warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=lenient)
        cudnn.deterministic, cudnn.benchmark, memory.fill_uninitialized_memory = before  # type: ignore[attr-defined]
