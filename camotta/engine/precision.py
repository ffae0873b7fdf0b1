"""bfloat16 with channels-last weights, where the hardware has it and the model bears it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from camotta.isolation.replica import replicate


def has_bfloat16(device: torch.device) -> bool:
    """Only native support counts: emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def favours_batches(device: torch.device) -> bool:
    return device.type != "cpu"


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    # Cached casts would go stale when a step changes the weights.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def working_copy(model: nn.Module) -> nn.Module:
    """A float32 copy of a private model. It shares every tensor that needs no cast."""
    return replicate(model, as_float32)


def in_bfloat16(model: nn.Module, part: str = "") -> nn.Module:
    """A working copy to run under autocast. If a `part` is named, that one autocasts by itself."""
    copy = working_copy(model)
    fast = copy.get_submodule(part)
    # Autocast would repeat these casts on every pass, as it caches none for frozen weights.
    for module in fast.modules():
        if type(module) in (nn.Linear, nn.Conv2d):
            for weight in module.parameters():
                layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
                weight.data = weight.to(torch.bfloat16, memory_format=layout)
    if part:
        autocast_forward(fast, next(fast.parameters()).device)
    return copy


def autocast_forward(module: nn.Module, device: torch.device) -> None:
    """Make one of our own modules run in bfloat16, and return float32."""
    module.forward = partial(_autocasting, device, module.forward)


def _autocasting(device: torch.device, forward: Callable[..., Any], *args: Any, **more: Any) -> Any:
    with autocast(device, enabled=True):
        return tree_map_only(Tensor, as_float32, forward(*args, **more))


def agrees(fast: Tensor, plain: Tensor) -> bool:
    """Whether two passes' logits differ by no more than rounding explains."""
    spread = plain.std() + 0.01 * plain.abs().mean()
    return bool((fast - plain).abs().mean() <= 0.1 * spread)
