"""Decode a JPEG file whose scan data is complete but whose end-of-image marker is missing."""

import io

from PIL import Image, ImageChops

_END_OF_IMAGE = b"\xff\xd9"
# Arbitrary entropy-coded data, followed by each of the 8 restart markers.
_PADDING = b"".join(bytes(range(1, 255)) + bytes([0xFF, 0xD0 + index]) for index in range(8))
# An interrupted copy leaves zeros, which libjpeg accepts as scan data.
_ZERO_FILL = bytes(64)


def decode_unterminated_jpeg(data: bytes) -> Image.Image | None:
    """Return the loaded image, or None if `data` lacks more than the marker.

    libjpeg fills missing blocks with gray and Pillow discards its warning. The scan is complete
    if padding before the marker changes no pixel.
    """
    if data.endswith(_ZERO_FILL):
        return None
    data = data.removesuffix(b"\xff")
    image, padded_image = (
        Image.open(io.BytesIO(data + padding + _END_OF_IMAGE)) for padding in (b"", _PADDING)
    )
    try:
        return None if ImageChops.difference(image, padded_image).getbbox() else image
    except OSError:
        return None
