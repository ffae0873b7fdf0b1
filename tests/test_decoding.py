"""Bit depths, TIFF layouts, malformed metadata and missing markers."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from camotta import refine
from camotta.imaging import masks, photos

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
# Its largest value, 51, would fit in 14 of 16 bits.
DARK_PIXELS = PIXELS // 5
TIFF_SHORT = 3
TIFF_LONG = 4


def scale_levels(pixels, bits):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def convert_to_rgb(pixels):
    return np.asarray(Image.fromarray(pixels).convert("RGB"))


def write_png(path, values, chunks=()):
    """Insert `chunks`, pairs of type and content, after the 33 bytes of signature and IHDR."""
    data = imagecodecs.png_encode(np.ascontiguousarray(values))
    inserted = b"".join(
        struct.pack(">I", len(content))
        + (body := chunk_type + content)
        + struct.pack(">I", zlib.crc32(body))
        for chunk_type, content in chunks
    )
    path.write_bytes(data[:33] + inserted + data[33:])
    return path


def write_tiff(path, values, tags=None, planar=False, byte_order="<"):
    """Write deflate-compressed uint16 `values`; `tags` maps further tag numbers to SHORT lists."""
    values = np.atleast_3d(values).astype(f"{byte_order}u2")
    height, width, channel_count = values.shape
    strips = [
        zlib.compress(x.tobytes()) for x in (values.transpose(2, 0, 1) if planar else [values])
    ]
    lengths = [len(strip) for strip in strips]
    fields = {256: [width], 257: [height], 258: [16] * channel_count, 259: [8]}
    fields |= {262: [2 if channel_count > 2 else 1], 277: [channel_count], 278: [height]}
    fields |= {273: np.cumsum([8, *lengths[:-1]]), 279: lengths, 284: [1 + planar], **(tags or {})}
    body, entries = b"".join(strips), b""
    for tag, numbers in sorted(fields.items()):
        content = struct.pack(f"{byte_order}{len(numbers)}H", *numbers)
        if len(content) > 4:
            body, content = body + content, struct.pack(f"{byte_order}I", 8 + len(body))
        entries += struct.pack(f"{byte_order}HHI4s", tag, TIFF_SHORT, len(numbers), content)
    magic = b"II" if byte_order == "<" else b"MM"
    header = magic + struct.pack(f"{byte_order}HI", 42, 8 + len(body))
    path.write_bytes(
        header + body + struct.pack(f"{byte_order}H", len(fields)) + entries + bytes(4)
    )
    return path


def write_pnm(path, values, maximum):
    header = f"P{5 if values.ndim == 2 else 6} {values.shape[1]} {len(values)} {maximum}\n"
    path.write_bytes(header.encode() + values.astype(">u2").tobytes())
    return path


@pytest.mark.parametrize("pixels", [DARK_PIXELS, DARK_PIXELS[..., 0]], ids=["color", "gray"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_open_photo_scales_by_declared_depth(tmp_path, pixels, bits):
    values, channel_count = scale_levels(pixels, bits), np.atleast_3d(pixels).shape[2]
    significant_bits = [(b"sBIT", bytes([bits] * channel_count))]
    paths = [
        write_png(tmp_path / "undeclared.png", scale_levels(pixels, 16)),
        write_png(tmp_path / "shifted.png", values << (16 - bits), significant_bits),
        write_png(tmp_path / "unshifted.png", values, significant_bits),
        write_tiff(tmp_path / "undeclared.tif", scale_levels(pixels, 16)),
        write_tiff(tmp_path / "declared.tif", values, {281: [2**bits - 1]}),
        write_tiff(tmp_path / "statistic.tif", scale_levels(pixels, 16), {281: [51 * 257]}),
        write_pnm(tmp_path / "declared.pnm", values, 2**bits - 1),
    ]
    for path in paths:
        with Image.open(path) as image:
            for source in (path, image, image):
                assert np.array_equal(photos.open_photo(source), convert_to_rgb(pixels)), path.name


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["color", "gray"])
def test_open_photo_rejects_undeclared_depth_that_would_be_black(tmp_path, pixels):
    with pytest.raises(ValueError, match=r"a\.png.*1023 of 65535.*sBIT"):
        photos.open_photo(write_png(tmp_path / "a.png", scale_levels(pixels, 10)))


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("orientation", [1, 6])
def test_open_photo_reads_16_bit_tiff_layouts(tmp_path, byte_order, orientation):
    values, gray = scale_levels(PIXELS, 16), PIXELS[..., 0]
    opaque = np.full(gray.shape, 65535)
    cases = [
        (65535 - values[..., 0], {262: [0]}, False, convert_to_rgb(gray)),
        (values, {}, True, PIXELS),
        (np.dstack([values, opaque]), {338: [2]}, True, PIXELS),
        (np.dstack([values, 0 * opaque]), {338: [0]}, False, PIXELS),
        (np.dstack([65535 - values, 0 * opaque]), {262: [5]}, False, PIXELS),
    ]
    for index, (stored, tags, planar, expected) in enumerate(cases):
        tags = tags | {274: [orientation]}
        path = write_tiff(tmp_path / f"{index}.tif", stored, tags, planar, byte_order)
        upright = np.rot90(expected, -1) if orientation == 6 else expected
        assert np.array_equal(photos.open_photo(path), upright), index


@pytest.mark.parametrize("value", [1, 255, 1023, 65535])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_masks_and_scored_maps_ignore_scale(tmp_path, value, channel_count):
    foreground = np.pad(np.ones((8, 8), np.uint16), 8)
    path = write_png(tmp_path / "a.png", np.dstack([foreground * value] * channel_count))
    assert np.array_equal(masks.open_mask(path), 255 * foreground)
    assert np.array_equal(np.asarray(masks.open_map(path)) > 0, foreground)


@pytest.mark.parametrize("peak", [0.002, 0.01, 0.06, 0.2, 0.9])
def test_refine_scales_map_by_type(tmp_path, peak):
    probabilities = np.pad(np.full((8, 24), peak), 8)
    levels = np.rint(probabilities * 65535).astype(np.uint16)
    sources = [
        *(levels, levels.astype(">u2"), np.dstack([levels] * 3), Image.fromarray(levels)),
        write_png(tmp_path / "gray.png", levels),
        write_png(tmp_path / "color.png", np.dstack([levels] * 3)),
        write_tiff(tmp_path / "gray.tif", levels),
        Image.fromarray(probabilities.astype(np.float32)),
    ]
    for index, source in enumerate(sources):
        assert float(refine(PIXELS, source, 0).max()) == pytest.approx(peak, abs=0.003), index


def test_refine_reads_8_bit_image_that_peaks_at_1_as_empty():
    levels = np.pad(np.ones((8, 24), np.uint8), 8)
    with pytest.warns(UserWarning, match="1 of 255"):
        assert refine(PIXELS, Image.fromarray(levels), 0).max() < 0.01
    assert refine(PIXELS, levels, 0).max() > 0.99


def encode_image(pixels, image_format, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def build_exif(*entries):
    """Each entry is (tag, field type, count, at most 4 bytes of value)."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


ROTATED = (274, TIFF_SHORT, 1, b"\6")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entries",
    [
        [ROTATED, (282, 2, 3, b"72")],
        [ROTATED, (296, 2, 3, b"in")],
        [(271, 11, 1, b"\0\0\x80?"), ROTATED],
        [ROTATED, (34665, TIFF_LONG, 1, b"\xff\xff\xff\x7f")],
        [ROTATED, (34853, 2, 3, b"no")],
        [(274, 2, 2, b"6")],
        [(274, 1, 1, b"\6")],
    ],
)
def test_open_photo_applies_orientation_despite_malformed_tags(tmp_path, image_format, entries):
    (path := tmp_path / "a").write_bytes(
        encode_image(PIXELS, image_format, exif=build_exif(*entries))
    )
    expected = np.rot90(Image.open(io.BytesIO(encode_image(PIXELS, image_format))), -1)
    assert np.array_equal(image := photos.open_photo(path), expected)
    assert np.array_equal(photos.open_photo(image), expected)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_open_photo_ignores_unparsable_exif(tmp_path, image_format):
    (path := tmp_path / "a").write_bytes(
        encode_image(PIXELS, image_format, exif=b"Exif\0\0junk!!!!")
    )
    assert photos.open_photo(path).size == (40, 24)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_open_photo_accepts_only_missing_end_marker(tmp_path, options):
    data = encode_image(PIXELS, "JPEG", exif=build_exif(ROTATED), **options)
    expected, path = np.rot90(Image.open(io.BytesIO(data)), -1), tmp_path / "a.jpg"
    for missing_count in (1, 2):
        path.write_bytes(data[:-missing_count])
        with Image.open(path) as image:
            assert np.array_equal(photos.open_photo(image), expected)
        assert np.array_equal(photos.open_photo(path), expected)
    for missing_count in (50, 100, 200, 400):
        path.write_bytes(data[:-missing_count])
        with pytest.raises(ValueError, match=r"a\.jpg.*truncated"):
            photos.open_photo(path)
