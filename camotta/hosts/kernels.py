"""Keep a pass from the GPU kernels whose gradient is wrong, or differs from run to run."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_INTERPOLATE = inspect.signature(F.interpolate)


def sound_gradients(device: torch.device) -> AbstractContextManager[Any]:
    return _Rerouted() if device.type != "cpu" and torch.is_grad_enabled() else nullcontext()


class _Rerouted(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In channels-last, which weights, inputs and TAG can each bring about, the gradient is
        # wrong on CUDA before torch 2.14 (pytorch#188344) and on Apple's GPUs (pytorch#175190).
        if func in (F.avg_pool2d, F.adaptive_avg_pool2d):
            maps, *args = args or [kwargs.pop("input")]
            return func(maps.contiguous(), *args, **kwargs)
        if func is F.interpolate and torch.are_deterministic_algorithms_enabled():
            given = _INTERPOLATE.bind(*args, **kwargs).arguments
            if given.get("mode") == "bilinear" and not given.get("antialias"):
                return _bilinear(given.pop("input"), given)
        return func(*args, **kwargs)


def _bilinear(maps: Tensor, options: dict[str, Any]) -> Tensor:
    """As two matrix products. torch's own deterministic form sorts every pixel going backward."""

    def weights(axis: int) -> Tensor:
        own = {k: x[axis] if isinstance(x, tuple | list) else x for k, x in options.items()}
        identity = torch.eye(maps.shape[2 + axis], device=maps.device)[None]
        own["mode"] = "linear"
        return F.interpolate(identity, **own)[0]

    # As autocast has it for torch's own.
    dtype = torch.float32 if torch.is_autocast_enabled(maps.device.type) else maps.dtype
    with torch.autocast(maps.device.type, enabled=False):
        return (weights(0).T @ (maps.float() @ weights(1))).to(dtype)
