"""Find the final map among a model's outputs."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from camotta.hosts.host import Activation, Host, HostError, Output

Path = tuple[int | str, ...]

# An object's attributes may lead anywhere, and in circles.
_DEEPEST = 6


def _entries(output: Any) -> Mapping[Any, Any]:
    """The items of a container, or the public attributes of a dataclass or any such object."""
    if isinstance(output, Mapping):
        return output
    if isinstance(output, list | tuple):
        return dict(enumerate(output))
    if callable(output):
        return {}
    declared = dataclasses.fields(output) if dataclasses.is_dataclass(output) else ()
    names = [*(field.name for field in declared), *getattr(output, "__slots__", ())]
    names += getattr(output, "__dict__", ())
    return {name: getattr(output, name, None) for name in names if not name.startswith("_")}


def tensors_in(output: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(output, Tensor):
        yield path, output
    elif len(path) < _DEEPEST:
        for key, item in _entries(output).items():
            yield from tensors_in(item, (*path, key))


def _is_map(tensor: Tensor) -> bool:
    channels_fit = tensor.ndim == 3 or (tensor.ndim == 4 and tensor.shape[1] in (1, 2))
    return channels_fit and len(tensor) == 1 and min(tensor.shape[-2:]) > 1


def _listing(leaves: Mapping[Path, Tensor]) -> str:
    return "".join(
        f"\n  output={(path[0] if len(path) == 1 else path)!r}: {tuple(tensor.shape)}"
        if path
        else f" a tensor of shape {tuple(tensor.shape)}."
        for path, tensor in leaves.items()
    )


def follow(output: Any, path: Path) -> Any:
    for key in path:
        if isinstance(key, str) and not isinstance(output, Mapping):
            output = getattr(output, key)
        else:
            output = output[key]
    return output


def as_path(output: Output) -> Path:
    return output if isinstance(output, tuple) else (output,)


def is_as_described(output: Any, host: Host) -> bool:
    """A model that was edited to return more maps, or fewer, is no longer its preset's."""
    return host.output_count in (None, len(list(tensors_in(output))))


def find_map(output: Any, host: Host) -> Path:
    """The path to the only mask-shaped output of a pass on one image, or to the one named."""
    path = as_path(host.output) if host.output is not None and is_as_described(output, host) else ()
    try:
        leaves = dict(tensors_in(follow(output, path), path))
    except (LookupError, TypeError, AttributeError):
        raise HostError(
            f"Host(output={host.output!r}) matches nothing. The model returned:"
            + _listing(dict(tensors_in(output)))
        ) from None
    maps = {path: tensor for path, tensor in leaves.items() if _is_map(tensor)}
    if not maps:
        raise HostError(
            "The model's output is no mask: expected (B, H, W), (B, 1, H, W) or (B, 2, H, W). Pass "
            "host=Host(forward=lambda model, image: ...) that returns one. For one image it gave"
            + (_listing(leaves) or f" a {type(output).__name__} that holds no tensor.")
        )
    # torchvision's segmentation models name their side output.
    if set(maps) == {("out",), ("aux",)}:
        return ("out",)
    if len(maps) > 1:
        raise HostError(
            "The model returns several maps. Name the final one with host=Host(output=...):"
            + _listing(maps)
        )
    return next(iter(maps))


def as_logits(final: Tensor, activation: Activation, white: float = 1) -> Tensor:
    """The foreground's (B, 1, h, w) float32 logits; of two channels it is the second."""
    final = final.float() if final.ndim == 4 else final.float()[:, None]
    if activation == "probabilities":
        return torch.logit(final[:, -1:] / white, eps=1e-7)
    return final if final.shape[1] == 1 else final[:, 1:] - final[:, :1]
