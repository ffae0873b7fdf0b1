"""Get one plain autograd graph from a model that checkpoints or freezes a part of itself."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from camotta.hosts.interception import replaced

_TORCHS = checkpoint.CheckpointFunction, checkpoint._checkpoint_hook
_PLAIN = SimpleNamespace(apply=lambda function, _, *args: function(*args)), lambda _: nullcontext()
_CUTS = (Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]

_uncut = ContextVar("uncut", default=False)


@contextmanager
def checkpointing(enabled: bool) -> Iterator[None]:
    """Switched off, `torch.utils.checkpoint` just calls its function.

    The reentrant kind hides its layers' graph, and the other would run them again after the hooks
    that guided them are gone. torch has no public switch.
    """
    reentrant, packing = _TORCHS if enabled else _PLAIN
    with (
        replaced(checkpoint, "CheckpointFunction", reentrant),
        replaced(checkpoint, "_checkpoint_hook", packing),
    ):
        yield


@contextmanager
def uncut(enabled: bool) -> Iterator[None]:
    """Switched on, gradients pass through `no_grad`, `inference_mode` and `detach`."""
    mode: Any = _Uncut() if enabled else _no_inference() if _uncut.get() else nullcontext()
    token = _uncut.set(enabled)
    try:
        with mode:
            yield
    finally:
        _uncut.reset(token)


def _no_inference() -> Any:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class _Uncut(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _uncut.get():
            return func(*args, **(kwargs or {}))
        if func is torch._C._set_grad_enabled:
            return None
        if func in _CUTS:
            return args[0]
        with _no_inference():
            return func(*args, **(kwargs or {}))
