"""Read and apply the EXIF orientation tag."""

from PIL import ExifTags, Image

ORIENTATION = ExifTags.Base.Orientation

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_orientation(image: Image.Image) -> int | None:
    """Return the orientation, 1 to 8, or None if the tag is absent or cannot be parsed.

    A PNG must be loaded first, or its decoder errors would be taken for metadata errors.
    """
    try:
        value = image.getexif()[ORIENTATION]
        # Some writers store the tag as BYTE, ASCII or RATIONAL instead of SHORT.
        orientation = int(value[0] if isinstance(value, bytes | tuple) else value)
    except (
        Exception
    ):  # Pillow raises many types for malformed metadata; the pixels are still valid.
        return None
    return orientation if 1 <= orientation <= 8 else None


def apply_orientation(image: Image.Image, orientation: int | None) -> Image.Image:
    """Return `image` upright, without metadata that would rotate it a second time.

    `ImageOps.exif_transpose` copies upright images, and serializes all other tags again, which
    fails if any of them has an unexpected type.
    """
    if orientation not in _TRANSPOSITIONS:
        return image
    upright = image.transpose(_TRANSPOSITIONS[orientation])
    upright.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return upright
