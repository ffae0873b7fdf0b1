"""Outlines of masks: on the photo itself, and on previews for the page."""

import base64
from typing import Any

from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

from camotta.imaging.encoding import encoded, within
from camotta.prediction.entries import Preview

# Yellow between black lines shows on any background, and to the colour-blind.
_LINE, _BORDER = (255, 235, 0), (0, 0, 0)
_OVERLAY_SIDE, _PREVIEW_SIDE = 8192, 256


def marked(mask: Image.Image) -> Image.Image:
    """White where an 8-bit mask is at least one half, and black elsewhere."""
    return mask.point([0] * 128 + [255] * 128)


def overlay(photo: Image.Image, mask: Image.Image) -> Image.Image:
    size = within(photo.size, _OVERLAY_SIDE)
    drawn = photo.resize(size)
    _draw_outline(drawn, mask, _LINE, _BORDER)
    return drawn


def preview_size(photo: Image.Image) -> tuple[int, int]:
    return within(photo.size, _PREVIEW_SIDE)


def preview(photo: Image.Image, before: Image.Image | None, after: Image.Image) -> Preview:
    size = preview_size(photo)

    def outline(mask: Image.Image) -> str:
        layer = Image.new("P", size)
        layer.putpalette([0, 0, 0, *_LINE, *_BORDER])
        _draw_outline(layer, mask, 1, 2)
        return _data_url(layer, "png", transparency=0)

    small = _data_url(photo.resize(size, reducing_gap=2), "webp", quality=50, method=2)
    return Preview(*size, small, outline(before) if before else None, outline(after))


def _data_url(picture: Image.Image, kind: str, **options: Any) -> str:
    return (
        f"data:image/{kind};base64,{base64.b64encode(encoded(picture, kind, **options)).decode()}"
    )


def _draw_outline(picture: Image.Image, mask: Image.Image, line: Any, border: Any) -> None:
    """Just outside the object, so as not to hide it; along the frame where the object meets it."""
    # Any marked pixel counts, or a small animal would vanish from a preview.
    inside = marked(mask).resize(picture.size, Image.Resampling.BOX).point(lambda x: 255 * (x > 0))
    width = max(round(max(picture.size) / 400), 1)
    outside = ImageOps.invert(inside)
    ImageDraw.Draw(outside).rectangle(
        (0, 0, picture.width - 1, picture.height - 1), None, 255, width
    )
    for colour, radius in ((border, width + (width + 1) // 2), (line, width)):
        picture.paste(colour, mask=ImageChops.darker(_grown(inside, radius), outside))


def _grown(inside: Image.Image, radius: int) -> Image.Image:
    """A box blur takes the same time at any radius. One axis at a time, no pixel rounds to 0."""
    for radii in ((radius, 0), (0, radius)):
        inside = inside.filter(ImageFilter.BoxBlur(radii)).point(lambda x: 255 * (x > 0))
    return inside
