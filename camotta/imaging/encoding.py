"""Pictures as the bytes of their files."""

import io
from typing import Any

from PIL import Image


def encoded(picture: Image.Image, kind: str, **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_png(mask: Image.Image) -> bytes:
    """Pillow's default level takes longer."""
    return encoded(mask, "PNG", compress_level=3)


def within(size: tuple[int, int], side: int) -> tuple[int, int]:
    """That size, shrunk if need be to at most `side` pixels each way."""
    scale = min(side / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
