"""Draw what cameras and editors draw over a photo."""

from PIL import ImageDraw, ImageFont

CAPTION = "CAM07   11C   2026-03-14   02:41:09"


def draw_text(image, position, height, color):
    ImageDraw.Draw(image).text(position, CAPTION, color, ImageFont.load_default(height))


def draw_bar(image, color, text_color, side, fraction=0.07):
    turns = {"bottom": 0, "left": 90, "top": 180, "right": 270}[side]
    image = image.rotate(turns, expand=True)
    height = round(fraction * image.height)
    top = image.height - height
    ImageDraw.Draw(image).rectangle((0, top, image.width, image.height), color)
    draw_text(image, (4, top + 0.1 * height), 0.7 * height, text_color)
    return image.rotate(-turns, expand=True)


def draw_border(image, color, horizontal_fraction, vertical_fraction):
    left, top = round(horizontal_fraction * image.width), round(vertical_fraction * image.height)
    bordered = image.copy()
    bordered.paste(color, (0, 0, *image.size))
    bordered.paste(image.crop((left, top, image.width - left, image.height - top)), (left, top))
    return bordered


def draw_timestamp(image, color, top_fraction):
    image = image.copy()
    draw_text(image, (0.03 * image.width, top_fraction * image.height), image.height / 22, color)
    return image


def draw_logo(image, color):
    image = image.copy()
    box = [
        fraction * side
        for fraction, side in zip((0.83, 0.03, 0.97, 0.17), image.size * 2, strict=True)
    ]
    ImageDraw.Draw(image).ellipse(box, color, "white", 3)
    return image


OVERLAYS = {
    "white bar": lambda image: draw_bar(image, "white", "black", "bottom"),
    "black bar": lambda image: draw_bar(image, "black", "white", "top"),
    "blue bar": lambda image: draw_bar(image, "blue", "yellow", "left", 0.1),
    "gray bar": lambda image: draw_bar(image, "gray", "white", "right"),
    "white border": lambda image: draw_border(image, "white", 0.04, 0.04),
    "letterbox": lambda image: draw_border(image, "black", 0, 0.12),
    "white timestamp": lambda image: draw_timestamp(image, "white", 0.92),
    "orange timestamp": lambda image: draw_timestamp(image, "orange", 0.02),
    "red logo": lambda image: draw_logo(image, "red"),
    "bar and logo": lambda image: draw_logo(draw_bar(image, "white", "black", "bottom"), "orange"),
}
