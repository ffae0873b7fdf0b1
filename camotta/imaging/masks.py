"""Read true masks and saved predictions, as annotation tools and scripts write them."""

import math
import os

import numpy as np
from PIL import Image
from torch import Tensor

from camotta.imaging import bit_depth, photos
from camotta.imaging.encodings import brightness, cut_out, in_numbers, in_picture, is_grey
from camotta.imaging.labels import DARK
from camotta.imaging.memory import in_turn, strips
from camotta.imaging.orientation import apply_orientation
from camotta.imaging.photos import Decoded, Photo
from camotta.imaging.transparency import flatten_alpha


def open_mask(mask: Photo) -> Image.Image:
    """Decode to 0 and 255. Every instance is foreground, and a void label is background."""
    return _read(mask).image


def open_pair(photo: Photo, mask: Photo) -> tuple[Image.Image, Image.Image]:
    """Return the photo as the model gets it, in RGB, and its ground-truth mask."""
    image, ground_truth = open_pair_with_alpha(photo, mask)
    return flatten_alpha(image), ground_truth


def open_pair_with_alpha(photo: Photo, mask: Photo) -> tuple[Image.Image, Image.Image]:
    """Return the RGB or RGBA photo and its mask upright, in whichever frame the mask was drawn."""
    # The mask goes first, so that the memory for reading it is free before the photo takes any.
    (truth, own), (picture, orientation) = _read(mask), photos.decode(photo)
    if orientation not in (None, 1) and own in (None, 1):
        turned = apply_orientation(truth, orientation)
        fits = [each for each in (truth, turned) if _has_shape_of(each, picture)]
        if len(fits) == 1:
            truth = fits[0]
        elif own is None and turned != truth:
            raise ValueError(
                f"{_named(photo, 'photo')} is turned by its EXIF orientation ({orientation}), and "
                "its size cannot tell whether the mask was drawn before or after turning. Give the "
                f"mask the orientation {orientation} if before, or 1 if after; or save the photo "
                "without the tag, the same way up as the mask."
            )
    check_not_sideways(truth.size, picture.size, _named(mask, "mask"))
    return photos.convert_to_color(picture), truth


def check_not_sideways(mask: tuple[int, int], picture: tuple[int, int], name: str) -> None:
    """Takes both sizes as (width, height)."""
    if mask == picture[::-1] != picture:
        raise ValueError(
            f"{name} is {mask[0]}x{mask[1]} and its image {picture[0]}x{picture[1]}, "
            "so one of them lies on its side. Save both the same way up, or give the mask its "
            "photo's EXIF orientation."
        )


def open_map(path: str | os.PathLike[str] | Image.Image) -> Image.Image:
    """Decode a saved prediction to 8 bits for scoring, in which its absolute scale is irrelevant.

    The metrics min-max normalize a map. One of more than 8 bits is normalized before rounding.
    """
    image = photos.decode(path, _check_size, bit_depth.convert_label_samples).image
    if image.mode[0] not in "IF":
        return _convert_map_to_gray(image, path)
    values = _get_map_values(image, path)
    minimum, levels = values.min(), np.empty(values.shape, np.uint8)
    value_range = float(values.max() - minimum)
    if not value_range:
        # A constant map is not normalized, so its level counts.
        full_scale = 65535 if values.dtype == np.uint16 else 1 if minimum <= 1 else 255
        return Image.new("L", image.size, round(255 * min(float(minimum) / full_scale, 1)))
    for rows in strips(values.shape):
        levels[rows] = np.rint((values[rows] - minimum) / value_range * 255)
    return Image.fromarray(levels)


def decode_probability_map(path: str | os.PathLike[str] | Image.Image) -> Image.Image:
    """Decode a saved prediction to one channel, without normalizing it."""
    image = photos.decode(path, _check_size, bit_depth.convert_probability_samples).image
    if image.mode[0] in "IF":
        return Image.fromarray(_get_map_values(image, path))
    return _convert_map_to_gray(image, path)


def _get_map_values(image: Image.Image, path: Photo) -> np.ndarray:
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= (255 if image.mode == "F" else 65535):
        raise ValueError(
            f"{_named(path, 'map')} runs from {values.min():.3g} to {values.max():.3g}; save "
            "probabilities."
        )
    return values


def _convert_map_to_gray(image: Image.Image, path: Photo) -> Image.Image:
    if (alpha := cut_out(image)) is not None:
        return Image.fromarray(alpha)
    if image.mode == "L" or is_grey(colours := image.convert("RGB")):
        return image.convert("L")
    if colours.getcolors(DARK):
        return open_mask(path)
    if brightness(colours).min() > DARK:
        raise ValueError(
            f"{_named(path, 'map')} is a heat map or a photo; save the probabilities in grey."
        )
    return colours.convert("L")


def _check_size(mask: Image.Image) -> None:
    if mask.mode not in ("1", "L"):
        most = photos.MAX_COLOUR_PIXELS // (2 if mask.mode in ("I", "F") else 1)
        photos.check_size(*mask.size, most, f" for a mask in mode {mask.mode}, not 8-bit grey")


def _named(source: Photo, role: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"The {role}"


def _has_shape_of(mask: Image.Image, picture: Image.Image) -> bool:
    """Whether the mask is clearly nearer to the picture's shape than to that shape on its side."""
    own, wanted = (math.log(each.width / each.height) for each in (mask, picture))
    return abs(own - wanted) < abs(wanted) / 2


def _read(mask: Photo) -> Decoded:
    source: Image.Image | np.ndarray
    if isinstance(mask, Tensor | np.ndarray):
        photos.check_size(math.prod(mask.shape[-1:]), math.prod(mask.shape[:-1]))
        values = mask.detach().float().cpu() if isinstance(mask, Tensor) else mask
        source, orientation = np.asarray(values).squeeze(), None
        if source.ndim != 2:
            raise ValueError(f"A mask has one channel; got shape {source.shape}.")
    else:
        source, orientation = photos.decode(mask, _check_size, bit_depth.convert_label_samples)
    try:
        with in_turn(int(np.prod(source.size))):
            found = in_picture(source) if isinstance(source, Image.Image) else in_numbers(source)
    except ValueError as error:
        raise ValueError(f"{_named(mask, 'mask')} {error}") from None
    return Decoded(Image.fromarray(np.uint8(255) * found), orientation)
