"""Bring any image into the form that the model takes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from PIL import Image
from torch import Tensor, nn

from camotta.hosts import normalisation
from camotta.hosts.host import Host, HostError
from camotta.hosts.normalisation import Normalisation
from camotta.imaging import photos, transparency


@dataclass
class Prepared:
    """`tensor` is the model's (1, 3, H, W) input, and `size` the size at which masks return.

    Where nothing tells the `normalisation`, it is one of the `guesses`. `visibility` is 0 at the
    transparent pixels of `photo`, if it has any.
    """

    tensor: Tensor
    normalisation: Normalisation
    size: tuple[int, ...]
    guesses: tuple[Normalisation, ...] = ()
    photo: Image.Image | None = None
    visibility: Image.Image | None = None

    @property
    def known(self) -> bool:
        """If not, `pixels` may be off in brightness and contrast, by up to a factor of four."""
        return not self.guesses

    @cached_property
    def pixels(self) -> Tensor:
        return self.normalisation.undo(self.tensor.float()).clamp(0, 1)


def declared_size(model: nn.Module, host: Host) -> tuple[int, int] | None:
    """The size in `host`, or else the one that the model declares, as vision transformers do."""
    sizes = (getattr(m, name, None) for m in model.modules() for name in ("img_size", "image_size"))
    for size in chain([host.size], sizes):
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list) and len(size) == 2:
            return size[0], size[1]
    return None


def photo_size(model: nn.Module, host: Host, photo: Image.Image) -> tuple[int, int]:
    if size := declared_size(model, host):
        return size
    if photo.width == photo.height <= 512 and photo.width % 32 == 0:
        return photo.size
    raise HostError(
        f"The photo is {photo.width}x{photo.height}, and the model does not say what size it "
        "takes. Give the side that it was trained at, as in host=Host(size=352) or --size 352."
    )


def prepare(image: photos.Photo, model: nn.Module, host: Host, device: torch.device) -> Prepared:
    if isinstance(image, Tensor) and image.is_floating_point():
        tensor, values = photos.check_model_input(image, device)
        if known := normalisation.for_tensor(values, host):
            return Prepared(tensor, known, tensor.shape[-2:])
        guesses = normalisation.guesses(values, host)
        return Prepared(tensor, guesses[0], tensor.shape[-2:], guesses)
    photo = photos.open_photo_with_alpha(image)
    photo, visibility = transparency.flatten_alpha(photo), transparency.get_visibility(photo)
    pixels = photos.to_pixels(photo, photo_size(model, host, photo), device)
    convention = normalisation.for_photos(host)
    return Prepared(convention.apply(pixels), convention, photo.size[::-1], (), photo, visibility)
