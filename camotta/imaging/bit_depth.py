"""Read images with 9 to 16 bits per sample, and scale them by the depth that the file declares."""

import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin, TiffImagePlugin

from camotta.imaging.orientation import apply_orientation, read_orientation

_UINT16_MAX = 65535
_PNG_SIGNATURE_LENGTH = 8
_PNG_CRC_LENGTH = 4
_TIFF_MAX_SAMPLE_VALUE = 281
_TIFF_SMAX_SAMPLE_VALUE = 341
_TIFF_WHITE_IS_ZERO = 0
_TIFF_PLANAR = 2
_TIFF_PREMULTIPLIED_ALPHA = (1,)
# Below this fraction of the full scale, an image has at most 4 levels in 8 bits.
_MIN_PEAK_FRACTION = 1 / 64


class Samples(NamedTuple):
    """The upright pixels of a high-bit-depth image.

    Attributes:
        values: uint16 array of shape (H, W, channels), in which 0 is black.
        mode: The 8-bit Pillow mode with the same channels.
        full_scale: The value of white.
        orientation: The EXIF orientation that was applied.
    """

    values: np.ndarray
    mode: str
    full_scale: int
    orientation: int | None

    @property
    def colors(self) -> np.ndarray:
        """`values` without the alpha channel."""
        return self.values[..., : 1 if self.mode in ("L", "LA") else 3]


def is_high_depth_gray(image: Image.Image) -> bool:
    # Pillow scales a PGM file by its maxval to 16 bits, and stores that in mode "I".
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def is_high_depth_color(image: Image.Image) -> bool:
    """Return whether `image` is an unloaded PNG or TIFF file that Pillow would cut to 8 bits."""
    if image.mode not in ("RGB", "RGBA") or not (tiles := getattr(image, "tile", None)):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0] > 8
    return image.format == "PNG" and ";16" in tiles[0].args


def read_samples(image: Any) -> Samples:
    """Decode a high-depth gray or color Pillow image, and leave an unloaded one unloaded."""
    data = b""
    if getattr(image, "tile", None):
        image.fp.seek(0)
        data, frame_index = image.fp.read(), image.tell()
        image = Image.open(io.BytesIO(data))
        image.seek(frame_index)
    tags = getattr(image, "tag_v2", {})
    # Loading a TIFF applies its orientation and deletes the tag.
    orientation = read_orientation(image)
    if is_high_depth_gray(image):
        upright = image if tags else apply_orientation(image, orientation)
        values, mode = np.asarray(upright).astype(np.uint16, copy=False)[..., None], "L"
    else:
        values, mode = _decode_color(data, image, tags, orientation)
    if image.format == "PNG" and data:
        full_scale = _get_png_full_scale(data, values[..., : 1 if mode[0] == "L" else 3])
    else:
        full_scale = _get_tiff_full_scale(tags, values)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO:
        values = full_scale - values
    if mode == "L" and "transparency" in image.info:
        alpha = np.uint16(_UINT16_MAX) * (values != image.info["transparency"])
        values, mode = np.dstack([values, alpha]), "LA"
    return Samples(values, mode, full_scale, orientation)


def _decode_color(
    data: bytes, image: Image.Image, tags: Any, orientation: int | None
) -> tuple[np.ndarray, str]:
    # Imported here, so that programs that read only 8-bit images do not load its codecs.
    import imagecodecs

    if tags:
        values, mode = imagecodecs.tiff_decode(data, index=image.tell()), image.mode
        if tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _TIFF_PLANAR:
            values = np.moveaxis(values, 0, -1)
        if tags.get(TiffImagePlugin.EXTRASAMPLES, ())[:1] == _TIFF_PREMULTIPLIED_ALPHA:
            mode = "RGBa"
    else:
        values = imagecodecs.png_decode(data)
        mode = {2: "LA", 3: "RGB", 4: "RGBA"}[values.shape[2]]
    values = values[..., : Image.getmodebands(mode)]
    if orientation not in (None, 1):
        channels = map(Image.fromarray, np.moveaxis(values, -1, 0))
        values = np.dstack([apply_orientation(channel, orientation) for channel in channels])
    return values, mode


def _get_tiff_full_scale(tags: Any, values: np.ndarray) -> int:
    """Use (S)MaxSampleValue if it is a bit depth; otherwise it is only a statistic."""
    for tag in (_TIFF_MAX_SAMPLE_VALUE, _TIFF_SMAX_SAMPLE_VALUE):
        maximum = np.max(tags.get(tag, 0))
        if maximum in [2**bits - 1 for bits in range(8, 17)] and values[..., :3].max() <= maximum:
            return int(maximum)
    return 2 ** min(tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0], 16) - 1


def _get_png_full_scale(data: bytes, colors: np.ndarray) -> int:
    """Use the sBIT chunk if the samples are not scaled up to 16 bits, as PNG requires them to be.

    Scaled samples below `2**bits` have 0 or 1 in their padding bits.
    """
    for chunk_type, content in _read_png_header_chunks(data):
        if chunk_type == b"sBIT" and 8 <= (bits := max(content[: colors.shape[2]])) < 16:
            padding_mask = 2 ** (16 - bits) - 1
            if colors.max() < 2**bits and (colors & padding_mask).max() > 1:
                return 2**bits - 1
    return _UINT16_MAX


def _read_png_header_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    file = io.BytesIO(data)
    file.seek(_PNG_SIGNATURE_LENGTH)
    chunks = iter(PngImagePlugin.ChunkStream(file).read, None)
    for chunk_type, offset, length in itertools.takewhile(lambda x: x[0] != b"IDAT", chunks):
        yield chunk_type, data[offset : offset + length]
        file.seek(offset + length + _PNG_CRC_LENGTH)


def scale_to_8_bits(samples: Samples) -> Image.Image:
    """Map `samples.full_scale` to 255, whatever the largest value is."""
    levels = np.rint(np.arange(_UINT16_MAX + 1) * (255 / samples.full_scale))
    lookup_table = levels.clip(0, 255).astype(np.uint8)
    channels = [Image.fromarray(lookup_table[x]) for x in np.moveaxis(samples.values, -1, 0)]
    image = Image.merge(samples.mode, channels)
    return image.convert("RGBA") if samples.mode == "RGBa" else image


def convert_photo_samples(samples: Samples) -> Image.Image:
    """Scale to 8 bits, unless that would erase the content."""
    peak = int(samples.colors.max())
    if 0 < peak < _MIN_PEAK_FRACTION * samples.full_scale:
        raise ValueError(
            f"its largest sample is {peak} of {samples.full_scale}, so it is black in 8 bits. If "
            "it has fewer significant bits, scale it to the full range, or declare them with "
            "PNG's sBIT chunk or TIFF's MaxSampleValue tag."
        )
    return scale_to_8_bits(samples)


def convert_probability_samples(samples: Samples) -> Image.Image:
    """Return mode "I;16" or an 8-bit mode, in which the type's maximum is a probability of 1."""
    if samples.mode == "L" and samples.full_scale == _UINT16_MAX:
        return Image.fromarray(samples.values[..., 0])
    return scale_to_8_bits(samples)


def convert_label_samples(samples: Samples) -> Image.Image:
    """Keep small values distinct, for masks and maps whose absolute scale has no meaning."""
    if samples.mode in ("L", "LA") and (samples.values[..., 1:] > 0).all():
        return Image.fromarray(samples.values[..., 0])
    fits_8_bits = samples.colors.max() <= 255
    return scale_to_8_bits(samples._replace(full_scale=255) if fits_8_bits else samples)
