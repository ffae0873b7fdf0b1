"""Masks, maps and photos as people save them. The shapes and their encodings are seeded draws."""

import struct
import warnings
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy import ndimage

from camotta.imaging import masks, photos
from camotta.imaging.orientation import ORIENTATION

WHITE, BLACK, VOC_VOID = (255, 255, 255), (0, 0, 0), (224, 224, 192)
COLOURS = [(128, 0, 0), (0, 128, 0), (0, 0, 255), (255, 255, 0), (64, 0, 128), (255, 0, 255)]


def instances(rng):
    """Two to five numbered ellipses, which may touch each other but not the border."""
    height, width = rng.integers(60, 130, 2)
    y, x = np.mgrid[:height, :width]
    while True:
        found = np.zeros((height, width), np.uint8)
        for number in range(1, (count := rng.integers(2, 6)) + 1):
            (a, b), (row, column) = rng.uniform(6, 14, 2), rng.uniform(0.3, 0.7, 2)
            found[((y - row * height) / a) ** 2 + ((x - column * width) / b) ** 2 < 1] = number
        if np.bincount(found.ravel(), minlength=count + 1).min() > 60:
            return found


def with_void(numbers, rng, void=255):
    ring = ndimage.binary_dilation(numbers, iterations=int(rng.integers(1, 4))) & (numbers == 0)
    return np.where(ring, void, numbers.astype(int))


def paletted(indices, colours, last=BLACK, **info):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8([*colours, *[BLACK] * (255 - len(colours)), last]).tobytes())
    image.info |= info
    return image


def coloured(numbers, ground):
    return np.uint8([ground, *COLOURS])[numbers]


def layered(colours, alpha):
    return np.uint8(np.dstack([np.broadcast_to(colours, (*alpha.shape, 3)), alpha]))


def keyed(values, key):
    image = Image.fromarray(values)
    image.info["transparency"] = key
    return image


def white(numbers):
    return np.uint8(255) * (numbers > 0)


def grain(numbers, rng):
    return rng.integers(0, 256, (*numbers.shape, 3))


def with_margin(numbers):
    return layered(
        white(numbers)[..., None], np.pad(np.full_like(numbers[2:-2], 255), ((2, 2), (0, 0)))
    )


def tiles(numbers, side):
    y, x = np.indices(numbers.shape) // side
    return np.unique((1 + y * 999 + x) * (numbers > 0), return_inverse=True)[1].reshape(y.shape)


def with_crumbs(numbers):
    """The first object is large, and the next sixty are single pixels."""
    found = np.sign(numbers)
    rows, columns = np.nonzero(found & ~ndimage.binary_erosion(found))
    found[rows[:60], columns[:60]] = np.arange(2, 62)
    return found


LOSSLESS = {
    "one bit": lambda n, rng: n > 0,
    "any one value": lambda n, rng: np.uint16(n > 0) * np.uint16(rng.integers(1, 2**16)),
    "instances": lambda n, rng: n,
    "instances spread over the greys": lambda n, rng: n * (250 // n.max()),
    "instances in thousands": lambda n, rng: np.uint16(n) * 1000 + np.uint16(n > 0),
    "a hundred instances": lambda n, rng: np.uint16(tiles(n, 4)),
    "a number for each pixel": lambda n, rng: np.uint16(tiles(n, 1)),
    "an object and crumbs": lambda n, rng: with_crumbs(n),
    "1 and void": lambda n, rng: np.uint8(with_void(n > 0, rng)),
    "instances and void": lambda n, rng: np.uint8(with_void(n, rng)),
    "class numbers and void": lambda n, rng: np.uint8(with_void(n * 37, rng)),
    "a void band": lambda n, rng: np.vstack([np.full_like(n[:2], 255), n[2:]]),
    "16-bit void": lambda n, rng: np.uint16(with_void(tiles(n, 3), rng, 65535)),
    "void in RGB": lambda n, rng: Image.fromarray(np.uint8(with_void(n, rng))).convert("RGB"),
    "labels from 1": lambda n, rng: n + 1,
    "trimap": lambda n, rng: np.uint8(with_void(white(n), rng, 128)),
    "grey on white": lambda n, rng: np.uint8(np.where(n, 90, 255)),
    "stray dark pixels": lambda n, rng: np.maximum(white(n), rng.random(n.shape) < 0.01),
    "VOC": lambda n, rng: paletted(with_void(n, rng), [BLACK, *COLOURS], VOC_VOID),
    "VOC as RGB": lambda n, rng: LOSSLESS["VOC"](n, rng).convert("RGB"),
    "white void": lambda n, rng: paletted(with_void(n, rng), [BLACK, *COLOURS], WHITE),
    "palette on white": lambda n, rng: paletted(n, [WHITE, *COLOURS]),
    "palette of black on white": lambda n, rng: paletted(n > 0, [WHITE, BLACK]),
    "palette with black last": lambda n, rng: paletted(n == 0, [WHITE, BLACK]),
    "palette with no colours": lambda n, rng: paletted(with_void(n, rng), []),
    "quantised": lambda n, rng: Image.fromarray(coloured(n, (0, 90, 200))).quantize(),
    "colours on black": lambda n, rng: coloured(n, BLACK),
    "colours on white": lambda n, rng: coloured(n, WHITE),
    "black on blue": lambda n, rng: np.uint8([(0, 0, 255), BLACK])[np.sign(n)],
    "viridis": lambda n, rng: np.uint8([(68, 1, 84), (253, 231, 37)])[np.sign(n)],
    "cut-out": lambda n, rng: layered(grain(n, rng), white(n)),
    "dark cut-out": lambda n, rng: layered(grain(n, rng) // 16 * (n > 0)[..., None], white(n)),
    "grey cut-out": lambda n, rng: np.uint8(np.dstack([grain(n, rng)[..., 0], white(n)])),
    "black in alpha": lambda n, rng: layered(BLACK, white(n)),
    "translucent colours": lambda n, rng: layered(coloured(n, WHITE), (n > 0) * 100),
    "opaque": lambda n, rng: layered(coloured(n, BLACK), np.full_like(n, 255)),
    "alpha left at 0": lambda n, rng: layered(white(n)[..., None], 0 * n),
    "transparent margin": lambda n, rng: with_margin(n),
    "transparent index": lambda n, rng: paletted(n, [COLOURS[0], *[BLACK] * 5], transparency=0),
    "transparent white": lambda n, rng: keyed(~white(n), 255),
    "transparent 0, and void": lambda n, rng: keyed(np.uint8(with_void(n, rng)), 0),
}
NUMBERS = {
    "floats": lambda n, rng: np.float32(n > 0),
    "float instances": lambda n, rng: np.float32(n),
    "void over 255": lambda n, rng: np.float32(with_void(n, rng) / 255),
    "smoothed labels": lambda n, rng: np.float32(np.where(n, 0.95, 0.05)),
    "logits": lambda n, rng: np.float32(np.where(n, 1, -1) * rng.uniform(0.1, 9, n.shape)),
    "void of -1": lambda n, rng: np.int32(with_void(n, rng, -1)),
    "large numbers": lambda n, rng: np.int32(n) * 100_000,
}


def saved(picture, path, **options):
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
        path, **options
    )
    return path


@pytest.mark.parametrize("name", LOSSLESS | NUMBERS)
def test_any_lossless_encoding_gives_the_mask_back(tmp_path, name):
    for seed in range(12):
        numbers = instances(rng := np.random.default_rng(seed))
        encoded = (LOSSLESS | NUMBERS)[name](numbers, rng)
        forms = [saved(encoded, tmp_path / ("m.tif" if name in NUMBERS else "m.png"))]
        forms += [encoded, torch.from_numpy(encoded)[None]] if name in NUMBERS else []
        for form in forms:
            assert np.array_equal(masks.open_mask(form), white(numbers)), seed


@pytest.mark.parametrize("seed", range(40))
def test_soft_edges_are_cut_half_way(tmp_path, seed):
    hard = white(instances(rng := np.random.default_rng(seed)))
    shrunk = Image.fromarray(hard).reduce(2)
    large = np.pad(hard.repeat(6, 0).repeat(6, 1), 90)
    softened = [
        ndimage.gaussian_filter(hard, rng.uniform(0.4, 2.5)),
        *(ndimage.gaussian_filter(large, 25) for _ in range(seed < 4)),
        shrunk,
        shrunk.resize((shrunk.width * 3, shrunk.height * 3), Image.Resampling.NEAREST),
        Image.fromarray(hard).resize((150, 170), Image.Resampling.LANCZOS),
        Image.open(saved(hard, tmp_path / "m.jpg", quality=int(rng.integers(20, 101)))),
    ]
    for index, soft in enumerate(map(np.asarray, softened)):
        expected = white(soft > soft.max() * (128.5 / 255))
        grey = Image.fromarray(soft)
        for form in (
            soft,
            soft / 255,
            grey.convert("RGB"),
            grey.convert("P"),
            layered(WHITE, soft),
        ):
            form = (
                Image.fromarray(form)
                if np.ndim(form) == 3 and isinstance(form, np.ndarray)
                else form
            )
            assert np.array_equal(masks.open_mask(form), expected), index


@pytest.mark.parametrize("ground", [BLACK, WHITE])
@pytest.mark.parametrize("seed", range(6))
def test_colours_of_unequal_brightness_survive_jpeg(tmp_path, seed, ground):
    numbers = instances(np.random.default_rng(seed)).repeat(4, 0).repeat(4, 1)
    found = masks.open_mask(saved(coloured(numbers, ground), tmp_path / "m.jpg", quality=90))
    assert (np.asarray(found) != white(numbers)).sum() < 0.05 * (numbers > 0).sum()


def test_probabilities_that_never_reach_black_are_cut_half_way():
    ramp = np.tile(np.arange(60, 256, dtype=np.uint8), (20, 1))
    assert np.array_equal(masks.open_mask(ramp), white(ramp > 128))


def test_empty_full_and_frame_filling_masks(tmp_path):
    zeros, rng = np.zeros((20, 30), np.uint8), np.random.default_rng(0)
    hole, most = (
        np.pad(zeros[5:-5, 5:-5], 5, constant_values=1),
        np.uint8(zeros + (np.arange(30) > 2)),
    )
    cases = [
        *((each, zeros) for each in (zeros, np.uint16(zeros), paletted(zeros, [COLOURS[2]]))),
        (layered(grain(zeros, rng), zeros), zeros),
        (paletted(255 * hole, [BLACK], VOC_VOID), zeros),
        *(
            (each, zeros + 1)
            for each in (zeros + 1, ~zeros, paletted(zeros + 1, [BLACK, COLOURS[0]]))
        ),
        (Image.new("RGB", (30, 20), WHITE).quantize(), zeros + 1),
        *((each, hole) for each in (hole, paletted(hole, [BLACK, *COLOURS]))),
        *((each, most) for each in (white(most), coloured(most, BLACK))),
    ]
    for index, (encoded, expected) in enumerate(cases):
        found = masks.open_mask(saved(encoded, tmp_path / "m.png"))
        assert np.array_equal(found, white(expected)), index


def test_what_cannot_be_told_is_refused_by_name(tmp_path):
    numbers = instances(rng := np.random.default_rng(0))
    halves = np.indices(numbers.shape)[1] * 2 // numbers.shape[1]
    cases = [
        (~white(numbers), "dark object on a light"),
        (layered(BLACK, ~white(numbers)), "dark object on a light"),
        (coloured(0 * numbers, COLOURS[2]), "all of one colour"),
        (coloured(halves + 1, BLACK), "no background"),
        (np.uint8(grain(numbers, rng)), "no background"),
        (np.float32(np.where(numbers, 1, np.nan)), "NaN"),
    ]
    for encoded, words in cases:
        with pytest.raises(ValueError, match=rf"m\.tif .*{words}.*0 for the background"):
            masks.open_mask(saved(encoded, tmp_path / "m.tif"))


def png(path, size, depth, channels, rows):
    """Pillow writes no 16-bit colour, and no header without its pixels."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBB3x", *size, depth, 2 if channels == 3 else 6)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


def test_saved_maps(tmp_path):
    numbers = instances(rng := np.random.default_rng(0))
    soft = ndimage.gaussian_filter(white(numbers), 2)
    forms = (
        np.float32(soft / 255),
        np.float32(soft),
        np.int32(soft),
        layered(grain(soft, rng), soft),
    )
    for encoded in (*forms, np.dstack([soft] * 3)):
        levels = np.asarray(masks.open_map(saved(encoded, tmp_path / "m.tif")))
        assert np.allclose(levels / levels.max(), soft / soft.max(), atol=1 / 255)
    labelled = saved(paletted(numbers, [WHITE, *COLOURS]), tmp_path / "m.png")
    assert np.array_equal(masks.open_map(labelled), white(numbers))
    heat = np.dstack([soft, soft // 2, ~soft])
    for encoded, words in ((np.float32(soft) - 9, "from -9 to"), (heat, "heat map")):
        with pytest.raises(ValueError, match=words):
            masks.open_map(saved(encoded, tmp_path / "m.tif"))


def tagged(values, path, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return saved(values, path, exif=exif)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("width", [40, 60])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_photo_and_its_mask(tmp_path, orientation, width, suffix):
    stored = np.zeros((40, width), np.uint8)
    stored[3:12, 15:33] = 255
    photo = tagged(np.dstack([stored] * 3), tmp_path / f"photo{suffix}", orientation)
    own_tag = tagged(stored, tmp_path / "stored.png", orientation)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(own_tag)))
    forms = [own_tag, tagged(upright, tmp_path / "upright.png", 1)]
    if orientation > 4 and width != 40:
        forms += [stored, upright, saved(stored, tmp_path / "plain.png")]
        doubled = masks.open_pair(photo, stored.repeat(2, 0).repeat(2, 1))[1]
        assert np.array_equal(np.asarray(doubled)[::2, ::2], upright)
    else:
        with pytest.raises(ValueError, match=rf"photo\{suffix}.*the orientation {orientation}"):
            masks.open_pair(photo, stored)
        assert not np.any(masks.open_pair(photo, 0 * stored)[1])
    for form in forms:
        picture, truth = masks.open_pair(photo, form)
        assert np.array_equal(truth, upright)
        assert np.array_equal(white(np.asarray(picture)[..., 0] > 128), upright)


@pytest.mark.parametrize(
    ("read", "depth", "words"),
    [(masks.open_mask, 8, "a mask in mode RGB"), (photos.open_photo, 16, "16-bit colour")],
)
def test_limits_are_checked_before_decoding(tmp_path, read, depth, words):
    path = png(tmp_path / "m.png", (11000, 11000), depth, 3, b"")
    with pytest.raises(ValueError, match=f"120 megapixels for {words}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        read(path)


def test_a_mask_on_its_side_is_refused():
    with pytest.raises(ValueError, match="20x30 and its image 30x20"):
        masks.open_pair(Image.new("RGB", (30, 20)), np.eye(30, 20))
