"""Model inputs tied to the image: how they are read, moved with a view, and stood in for."""

import os
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from camotta.files import digest, stable_repr
from camotta.hosts import captures
from camotta.hosts.host import Host, HostError
from camotta.hosts.normalisation import Normalisation
from camotta.hosts.preparation import Prepared
from camotta.imaging import photos
from camotta.imaging.filters import gaussian_blur
from camotta.imaging.windows import Window

_COORDINATES = {"box": 4, "points": 2}


class Call(NamedTuple):
    """How one image reaches the model."""

    normalisation: Normalisation
    inputs: Mapping[str, Any]


def aligned(host: Host) -> dict[str, str]:
    """The kind of each input that follows the image."""
    return {name: kind for name, kind in host.prompts.items() if kind != "fixed"}


def call_for(
    image: Prepared, host: Host, given: Mapping[str, Any], index: int = 0, count: int = 1
) -> Call:
    """The inputs of one image out of `count`, as private tensors in the model's coordinates."""
    given = {**host.inputs, **given}
    if missing := [name for name in host.prompts if given.get(name) is None]:
        wanted = ", ".join(f"{name}=..." for name in missing)
        raise HostError(f"This model needs more than the image: pass {wanted} with the call.")
    inputs = {}
    for name, value in given.items():
        kind = host.prompts.get(name)
        if kind is None:
            inputs[name] = _row(value, index, count)
        elif kind == "fixed":
            inputs[name] = tree_map_only(Tensor, lambda x: _own(x).to(image.tensor.device), value)
        elif kind in _COORDINATES:
            inputs[name] = _coordinates(name, kind, value, image, index, count)
        else:
            inputs[name] = _picture(name, kind, value, image, index, count)
    return Call(image.normalisation, inputs)


def _own(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _row(value: Any, index: int, count: int) -> Any:
    """Of undeclared inputs, tensors with a row for each image are split."""

    def share(tensor: Tensor) -> Tensor:
        return _own(tensor[index : index + 1] if tensor.ndim and len(tensor) == count else tensor)

    return tree_map_only(Tensor, share, value)


def _entry(name: str, entries: Any, index: int, count: int) -> int:
    if len(entries) not in (1, count):
        raise HostError(f"{name}= has {len(entries)} entries for {count} images; give one each.")
    return index % len(entries)


def as_coordinates(value: Any) -> Tensor:
    """Boxes or points, however they were given, as one private tensor."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        value = torch.stack(list(value))
    return _own(value) if isinstance(value, Tensor) else torch.tensor(np.asarray(value))


def _coordinates(
    name: str, kind: str, value: Any, image: Prepared, index: int, count: int
) -> Tensor:
    values = as_coordinates(value).to(image.tensor.device, torch.float32)
    if values.shape[-1:] != (_COORDINATES[kind],) or not values.isfinite().all():
        form = "(left, top, right, bottom)" if kind == "box" else "(x, y)"
        raise HostError(f"{name}= takes {form} in the image's pixels; got {value!r}.")
    if kind == "box" and (values[..., :2] > values[..., 2:]).any():
        raise HostError(f"{name}= takes (left, top, right, bottom), not a width and height.")
    if values.ndim > 1 and count > 1:
        values = values[_entry(name, values, index, count)][None]
    (height, width), (rows, columns) = image.size, image.tensor.shape[-2:]
    return values * values.new_tensor([columns / width, rows / height] * (values.shape[-1] // 2))


def _picture(name: str, kind: str, value: Any, image: Prepared, index: int, count: int) -> Tensor:
    entries = photos.split(value)
    entry = entries[_entry(name, entries, index, count)]
    if isinstance(entry, Tensor) and entry.is_floating_point():
        return _own(entry).reshape(1, -1, *entry.shape[-2:]).to(image.tensor.device, torch.float32)
    if not isinstance(entry, str | os.PathLike | Image.Image | np.ndarray | Tensor):
        raise HostError(f"{name}= takes a photo or a float tensor, not a {type(entry).__name__}.")
    height, width = image.tensor.shape[-2:]
    pixels = photos.to_pixels(photos.open_photo(entry), (height, width)).to(image.tensor.device)
    return pixels.mean(1, keepdim=True) if kind == "mask" else image.normalisation.apply(pixels)


def moved(call: Call, host: Host, window: Window) -> Call:
    """The call for a view of the image."""
    inputs = dict(call.inputs)
    for name, kind in aligned(host).items():
        value = inputs[name]
        if kind == "points":
            inputs[name] = window.points(value)
        elif kind == "box":
            corners = window.points(value.unflatten(-1, (2, 2)))
            inputs[name] = torch.cat([corners.amin(-2), corners.amax(-2)], dim=-1)
        else:
            inputs[name] = window.layer(value)
    return Call(call.normalisation, inputs)


def landmarks(call: Call, host: Host) -> list[Tensor]:
    """The (N, 2) points and corners that every view must hold."""
    names = [name for name, kind in host.prompts.items() if kind in _COORDINATES]
    return [call.inputs[name].reshape(-1, 2) for name in names]


def as_shares(call: Call, host: Host, kind: str, size: tuple[int, ...]) -> list[Tensor]:
    """The (N, 4) boxes or (N, 2) points, as shares of the sides of an image of that size."""
    width = _COORDINATES[kind]
    given = (call.inputs[name] for name, own in host.prompts.items() if own == kind)
    return [x.reshape(-1, width) / x.new_tensor(size[::-1] * (width // 2)) for x in given]


def from_mask(kind: str, mask: Tensor) -> Tensor:
    """A (1, 4) box around a (1, 1, H, W) mask's object, or a (1, 1, 2) point well inside it."""
    height, width = mask.shape[-2:]
    if kind == "points":
        row, column = divmod(int((mask * gaussian_blur(mask, width / 32)).argmax()), width)
        return mask.new_tensor([[[column + 0.5, row + 0.5]]])
    inside = (mask[0, 0] > 0.5).nonzero().flip(1).float()
    if not len(inside):
        return mask.new_tensor([[0, 0, width, height]])
    return torch.cat([inside.amin(0), inside.amax(0) + 1])[None]


def lacking(host: Host, given: Mapping[str, Any]) -> list[str]:
    """The boxes and points that the model takes and nobody gave."""
    wanted = (name for name, kind in host.prompts.items() if kind in _COORDINATES)
    return [name for name in wanted if name not in given and name not in host.inputs]


def with_truth(
    host: Host, given: Mapping[str, Any], truth: Image.Image, size: tuple[int, ...]
) -> dict[str, Any]:
    """Add what a labelled image of that size is `lacking`, from its true mask."""
    names = lacking(host, given)
    return {
        **given,
        **{n: from_mask(host.prompts[n], photos.to_pixels(truth, size)) for n in names},
    }


def standing_in(call: Call, host: Host, mask: Tensor) -> Call:
    """The call for a reference with that mask. Of the real prompts, only the shapes are kept."""
    inputs = dict(call.inputs)
    for name, kind in aligned(host).items():
        shape = inputs[name].shape
        if kind in _COORDINATES:
            inputs[name] = from_mask(kind, mask).flatten().expand(shape).contiguous()
            continue
        relief = gaussian_blur(mask, mask.shape[-1] / 64).clamp(0, 1)
        relief = F.interpolate(relief, shape[-2:], mode="bilinear").expand(shape).contiguous()
        photo_like = kind != "mask" and shape[1] == 3
        inputs[name] = call.normalisation.apply(relief) if photo_like else relief
    return Call(call.normalisation, inputs)


def _undeclared(call: Call, host: Host) -> list[Any]:
    inputs = (value for name, value in call.inputs.items() if name not in host.prompts)
    return [*captures.surroundings(host), *inputs]


def is_understood(call: Call, host: Host) -> bool:
    """An undeclared input that is no scalar may be tied to this image. Then the image may not be
    mirrored or cropped, and what is learned may not be reused."""
    return all(map(captures.is_plain, _undeclared(call, host)))


def context(call: Call, host: Host) -> Hashable | None:
    """All that steps on references depend on besides the model, or None if that cannot be told."""
    if not is_understood(call, host):
        return None
    declared = [
        identity(call.inputs[name]) if kind == "fixed" else call.inputs[name].shape
        for name, kind in host.prompts.items()
    ]
    return call.normalisation, *call.inputs, *_undeclared(call, host), *declared


def identity(value: Any) -> str:
    """Tells one input's content from another's, and reads the same in every process."""
    leaves, layout = tree_flatten(value)
    arrays = [x for x in leaves if isinstance(x, Tensor | np.ndarray)]
    outline = [getattr(leaf, "shape", leaf) for leaf in leaves]
    return digest([f"{layout}{stable_repr(outline)}".encode(), *arrays])
