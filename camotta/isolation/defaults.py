"""Compute in float32 whatever `torch.set_default_dtype` says, without changing what it says."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# Casting would not do for these: what they draw depends on the dtype.
_DRAWING = (torch.rand, torch.randn)
_CASTS = (Tensor.double, Tensor.half, Tensor.bfloat16)

_active = ContextVar("float32 by default", default=False)


@contextmanager
def float32_by_default(enabled: bool) -> Iterator[None]:
    needed = enabled and torch.get_default_dtype() != torch.float32
    token = _active.set(needed)
    try:
        with _Float32() if needed else nullcontext():
            yield
    finally:
        _active.reset(token)


class _Float32(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, default = kwargs or {}, torch.get_default_dtype()
        if not _active.get() or func in _CASTS:
            return func(*args, **kwargs)
        if func in _DRAWING:
            return func(*args, **kwargs | {"dtype": kwargs.get("dtype") or torch.float32})
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype != default:
            return result
        asked = (x.dtype if isinstance(x, Tensor) else x for x in tree_leaves((args, kwargs)))
        return result if any(each is default for each in asked) else result.float()
