"""Turn what users call an image into tensors."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from camotta.imaging import bit_depth, transparency
from camotta.imaging.jpeg import decode_unterminated_jpeg
from camotta.imaging.memory import in_turn, upload
from camotta.imaging.orientation import apply_orientation, read_orientation
from camotta.imaging.suffixes import RAW_SUFFIXES

type Photo = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
type Images = Photo | Sequence[Photo]

# Below the count at which Pillow refuses a file as a decompression bomb.
MAX_PIXELS = 150_000_000
# For what takes 12 bytes a pixel or so, which must fit in 6 GB beside torch and the model.
MAX_COLOUR_PIXELS = 120_000_000
# The model runs at a float tensor's own size, so memory grows with it; see docs/limits.md.
MAX_TENSOR_PIXELS = 12_600_000
MIN_SIDE = 8


class Decoded(NamedTuple):
    """An upright picture, and the EXIF orientation under which it was stored, if it had one."""

    image: Image.Image
    orientation: int | None


def decode(
    photo: Photo,
    check: Callable[[Image.Image], None] | None = None,
    convert_samples: Callable[[bit_depth.Samples], Image.Image] = bit_depth.convert_photo_samples,
) -> Decoded:
    """Load an image upright. A decoder error is a `ValueError` for a path, and else an `OSError`.

    Args:
        check: May reject the image from its header alone.
        convert_samples: Converts an image of 9 to 16 bits. Others keep their stored mode.
    """
    if isinstance(photo, str | os.PathLike):
        if Path(photo).suffix.lower() in RAW_SUFFIXES:
            raise ValueError(f"{os.fspath(photo)} is a camera raw file; export it as JPEG or TIFF.")
        try:
            with Image.open(photo) as image:
                return _load_upright(image, check, convert_samples)
        except FileNotFoundError:
            raise
        except Exception as error:  # Decoders also raise RuntimeError, struct.error and others.
            cause = str(error) or type(error).__name__
            raise ValueError(f"Cannot read the image {os.fspath(photo)}: {cause}") from error
    if isinstance(photo, Tensor | np.ndarray):
        photo = _from_array(photo)
    if not isinstance(photo, Image.Image):
        raise TypeError(
            f"An image is a float tensor, a path, a Pillow image or a uint8 array, not a "
            f"{type(photo).__name__}."
        )
    try:
        return _load_upright(photo, check, convert_samples)
    except (OSError, ValueError):
        raise
    except Exception as error:
        raise OSError(f"Cannot decode the {photo.format} image: {error!r}") from error


def _load_upright(
    image: Image.Image,
    check: Callable[[Image.Image], None] | None,
    convert_samples: Callable[[bit_depth.Samples], Image.Image],
) -> Decoded:
    check_size(*image.size)
    if is_high_depth_color := bit_depth.is_high_depth_color(image):
        check_size(*image.size, MAX_COLOUR_PIXELS, " for 16-bit colour")
    if check:
        check(image)
    with in_turn(image.width * image.height):
        if is_high_depth_color or bit_depth.is_high_depth_gray(image):
            samples = bit_depth.read_samples(image)
            return Decoded(convert_samples(samples), samples.orientation)
        if image.format == "TIFF":
            # Loading a TIFF applies its orientation and deletes the tag.
            orientation = read_orientation(image)
            return Decoded(_load_pixels(image), orientation)
        image = _load_pixels(image)
        orientation = read_orientation(image)
        return Decoded(apply_orientation(image, orientation), orientation)


def _load_pixels(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except OSError:
        if not isinstance(image, JpegImageFile) or image.fp is None:
            raise
        image.fp.seek(0)
        if (complete_image := decode_unterminated_jpeg(image.fp.read())) is None:
            raise
        return complete_image
    return image


def check_size(width: int, height: int, most: int = MAX_PIXELS, purpose: str = "") -> None:
    if width * height > most:
        raise ValueError(
            f"{width}x{height} is over the limit of {most // 10**6} megapixels{purpose}; "
            "shrink the image first."
        )


def open_photo(photo: Photo) -> Image.Image:
    """Decode to upright, 8-bit RGB, composited over black."""
    return transparency.flatten_alpha(open_photo_with_alpha(photo), transparency.BLACK)


def open_photo_with_alpha(photo: Photo) -> Image.Image:
    """Decode to upright, 8-bit RGB, or RGBA if any pixel is not opaque."""
    return convert_to_color(decode(photo).image)


def convert_to_color(image: Image.Image) -> Image.Image:
    """Convert a decoded `image` to RGB, or to RGBA if any pixel is not opaque."""
    if image.mode in ("I", "F"):
        raise ValueError(
            f"A 32-bit image (mode {image.mode}) has no known white; save it as 8-bit."
        )
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if any(image.getchannel("A").histogram()[:255]):
            return image
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(array: Tensor | np.ndarray) -> Image.Image:
    if array.dtype not in (torch.uint8, np.uint8):
        raise TypeError(
            f"The image has dtype {array.dtype}. Pass a photo as uint8, or the model's own input "
            "as a floating-point torch tensor."
        )
    shape = tuple(array.shape)
    if isinstance(array, Tensor):
        channels_first = len(shape) == 3 and shape[0] <= 4 < shape[2]
        # Pillow would gather a transposed array's bytes several times as slowly.
        array = (torch.stack([*array], dim=-1) if channels_first else array).cpu().numpy()
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(
            f"A uint8 photo has shape (H, W), (H, W, 3) or (H, W, 4), or (3, H, W) as a tensor; "
            f"got {shape}."
        )
    return Image.fromarray(array)


def to_pixels(
    photo: Image.Image, size: Sequence[int], device: torch.device | str = "cpu"
) -> Tensor:
    """Stretch to (height, width), as the field's test scripts do: (1, C, H, W) in [0, 1]."""
    return to_tensor(photo.resize((size[1], size[0]), Image.Resampling.BILINEAR), device)


def to_tensor(photo: Image.Image, device: torch.device | str = "cpu") -> Tensor:
    """(1, C, H, W) in [0, 1]."""
    channels_last = upload(torch.from_numpy(np.atleast_3d(np.array(photo))), device)
    return channels_last.permute(2, 0, 1)[None].contiguous() / 255


def to_bytes(pixels: Tensor) -> Tensor:
    """From [0, 1] to the nearest of the 256 levels, as uint8."""
    return pixels.mul(255).round_().byte()


def split(images: Images) -> list[Photo]:
    """One entry per image, whether given alone, in a batch or in a list."""
    if isinstance(images, Tensor | np.ndarray):
        entries = list(images) if images.ndim == 4 else [images]
    elif isinstance(images, Sequence) and not isinstance(images, str | bytes):
        entries = list(images)
    else:
        entries = [images]
    if not entries:
        raise ValueError("The batch holds no image.")
    return entries


def check_model_input(image: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """One image as (1, 3, H, W), and in float32 on the CPU, where reading it needs no wait."""
    if image.ndim == 4 and len(image) == 1:
        image = image[0]
    if image.ndim != 3 or len(image) != 3 or min(image.shape[1:]) < MIN_SIDE:
        raise ValueError(
            f"A float tensor must have shape (B, 3, H, W) or (3, H, W), at least {MIN_SIDE} pixels "
            f"a side; got images of shape {tuple(image.shape)}. Move the channels first with "
            "permute, or repeat a grey channel three times."
        )
    if image.device != device:
        raise ValueError(
            f"The image is on device {image.device} and the model on {device}; "
            f"pass image.to('{device}')."
        )
    if device.type == "cpu" and image[0].numel() > MAX_TENSOR_PIXELS:
        raise ValueError(
            f"The model runs at a float tensor's own size, and {image.shape[2]}x{image.shape[1]} "
            f"is over the limit of {MAX_TENSOR_PIXELS / 10**6} megapixels on a CPU. Shrink it, or "
            "pass the photo as uint8 with host=Host(size=...), which may be any size."
        )
    # A clone is an ordinary tensor even when the original was made in inference mode.
    own = image.detach().clone()[None]
    if not (values := own.cpu().float()).isfinite().all():
        raise ValueError("The image has NaN or infinite pixels; replace them with nan_to_num.")
    return own, values
