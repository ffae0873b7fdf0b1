"""Find the object in a mask made of numbers, colours, a palette or an alpha channel.

Each error's message goes on from the mask's name.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageChops

from camotta.imaging import labels
from camotta.imaging.labels import DARK, border, surrounds

_VOC_VOID = (224, 224, 192)
# More than any drawing has, unless it went through JPEG.
_MANY_COLOURS = 1024
_MOST_OF_THE_BORDER = 2 / 3
_FIX = "Save it with 0 for the background and 1 for the object."
_EITHER_WAY = f"could show a dark object on a light background, or the reverse. {_FIX}"


def in_picture(image: Image.Image) -> np.ndarray:
    if image.mode == "P":
        return _in_palette(image)
    if (alpha := cut_out(image)) is not None:
        found = in_numbers(alpha)
    elif len(image.getbands()) == 1:
        found = in_numbers(np.asarray(image.convert("L") if image.mode == "1" else image))
    else:
        found = _in_colours(_visible_colours(image))
    if len(image.getbands()) > 2:
        found &= brightness(image, _VOC_VOID) > 0
    return found


def in_numbers(numbers: np.ndarray) -> np.ndarray:
    values = _whole(numbers)
    low, top = int(values.min()), int(values.max())
    if 0 < low < top and (top <= DARK or low > top / 8):
        # With no black, only the border can tell which value is the background.
        ground = values.dtype.type(np.median(border(values)))
        distance = np.maximum(values, ground) - np.minimum(values, ground)
        if not _has_plain_border(distance) and len(np.unique(border(values))) > DARK:
            # These are probabilities, which have no background value.
            return values > top * labels.HALF
        return _away_from_border(distance)
    found = labels.foreground(values)
    if top > DARK and surrounds(found) and not found.all():
        raise ValueError(_EITHER_WAY)
    return found


def cut_out(image: Image.Image) -> np.ndarray | None:
    """The alpha channel, if that is where the mask is, and not in the colours that it shows."""
    if not image.has_transparency_data or image.mode[0] == "I":
        return None
    alpha = _alpha(image)
    if not alpha.any():
        # Some scripts leave alpha at 0 under an ordinary black and white mask.
        return None if len(image.getcolors(2) or ()) == 2 else alpha
    if alpha.min() > alpha.max() / 2 or (image.mode == "L" and not image.getcolors(2)):
        return None
    shown, shades = labels.foreground(alpha), brightness(image)
    if np.ptp(shades[shown]) == 0:
        return alpha
    black = shown & (shades == 0)
    on_black = black[labels.outline(shown)].mean() > _MOST_OF_THE_BORDER
    return None if on_black or surrounds(shown) or border(black).mean() > 0.5 else alpha


def brightness(image: Image.Image, origin: tuple[int, ...] = (0, 0, 0)) -> np.ndarray:
    """The distance from a colour in the furthest channel, so that blue is as bright as white."""
    distances = (
        channel.point([abs(level - start) for level in range(256)])
        for channel, start in zip(_channels(image), origin, strict=True)
    )
    return np.asarray(functools.reduce(ImageChops.lighter, distances))


def is_grey(image: Image.Image) -> bool:
    pairs = itertools.pairwise(_channels(image))
    return all(np.asarray(ImageChops.difference(*pair)).max() <= DARK / 2 for pair in pairs)


def _channels(image: Image.Image) -> Iterator[Image.Image]:
    """Red, green and blue, one at a time, since all three of a large picture take much memory."""
    return map((image if image.mode in ("RGB", "RGBA") else image.convert("RGB")).getchannel, "RGB")


def _alpha(image: Image.Image) -> np.ndarray:
    return np.asarray((image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A"))


def _in_palette(image: Image.Image) -> np.ndarray:
    """The indices may be labels, or may have been dealt out by whatever reduced the colours."""
    indices, palette = np.asarray(image), image.getpalette() or [0, 0, 0]
    void = indices == 255
    if tuple(palette[3 * 255 :]) != _VOC_VOID and void.any():
        void &= ~labels.foreground(indices)
    if void.any():
        image = image.copy()
        image.paste(0 if void.all() else int(indices.min()), mask=Image.fromarray(void))
        indices = np.asarray(image)
    if (alpha := cut_out(image)) is not None:
        return in_numbers(alpha)
    colours, first = _visible_colours(image), tuple(palette[:3])
    if colours.getcolors(1):
        # One colour says nothing, unless it is the white of a full mask.
        return labels.foreground(indices) if indices.any() else ~void & (min(first) == 255)
    if max(first) <= DARK and not indices.all() and not is_grey(colours):
        return labels.foreground(brightness(colours), grey=False)
    if max(first) > DARK and border(indices == 0).mean() > _MOST_OF_THE_BORDER:
        if is_grey(colours) and brightness(colours).min() <= DARK and not surrounds(indices == 0):
            raise ValueError(_EITHER_WAY)
        return labels.foreground(brightness(colours, first), is_grey(colours))
    return _in_colours(colours)


def _in_colours(colours: Image.Image) -> np.ndarray:
    """Black is the background, unless another colour lies all around it."""
    shades = brightness(colours)
    if is_grey(colours):
        return in_numbers(shades)
    if colours.getcolors(1) and shades.any():
        raise ValueError(f"is all of one colour, which could be object or background. {_FIX}")
    ground = np.median([border(np.asarray(band)) for band in _channels(colours)], axis=1)
    distance = brightness(colours, tuple(ground.astype(int).tolist()))
    # Any photo has some black, so among many colours it must also reach the border.
    drawn = colours.getcolors(_MANY_COLOURS)
    has_black = shades.min() <= DARK if drawn else border(shades <= DARK).mean() > 0.25
    if has_black and not (ground.max() > DARK and surrounds(distance <= DARK)):
        return labels.foreground(shades, grey=False)
    return _away_from_border(distance)


def _has_plain_border(distance: np.ndarray) -> bool:
    """`distance` is each pixel's from the border's median."""
    return (border(distance) <= distance.max() // 8).mean() > _MOST_OF_THE_BORDER


def _away_from_border(distance: np.ndarray) -> np.ndarray:
    if not _has_plain_border(distance):
        raise ValueError(f"has no background that is black, or holds most of its border. {_FIX}")
    return labels.foreground(distance, grey=False)


def _visible_colours(image: Image.Image) -> Image.Image:
    """RGB or RGBA, and black wherever a picture that shows anything is transparent."""
    if image.has_transparency_data and (alpha := _alpha(image)).any() and not alpha.all():
        colours = image.convert("RGBA")
        colours.paste(0, mask=Image.fromarray(alpha == 0))
        return colours
    return image if image.mode in ("RGB", "RGBA") else image.convert("RGB")


def _whole(numbers: np.ndarray) -> np.ndarray:
    """As uint8 or uint16. Fractions are scaled to 255, and negative labels are void."""
    low, top = float(numbers.min()), float(numbers.max())
    if not np.isfinite([low, top]).all():
        raise ValueError(f"has NaN or infinite values. {_FIX}")
    if numbers.dtype.kind == "f" and (numbers % 1).any() and top > 0:
        # Logits, or a mask normalised to [-1, 1], change sides at 0.
        numbers = numbers > 0 if low < -top / 2 else np.rint(numbers / top * 255)
        top = 255
    elif top > 65535:
        numbers = np.ceil(numbers / top * 65535)
    kind = np.uint16 if top > 255 else np.uint8
    return (np.maximum(numbers, 0) if low < 0 else numbers).astype(kind, copy=False)
