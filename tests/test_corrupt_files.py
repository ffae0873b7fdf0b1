"""A corrupt file or packet costs only itself, and is reported."""

import io
import os
import zlib

import av
import cards
import imagecodecs
import numpy as np
import pytest
from PIL import Image

from camotta.imaging import folders, photos, videos

pytestmark = pytest.mark.filterwarnings("ignore")

# Raise this for a longer search.
MUTATION_COUNT = int(os.environ.get("CAMOTTA_TEST_MUTATIONS", 8))
# Every listed format that Pillow can also write, with a mode that it takes.
IMAGE_MODES = {
    **dict.fromkeys(
        [".avif", ".bmp", ".dds", ".dib", ".gif", ".ico", ".im", ".jp2", ".jpg"], "RGB"
    ),
    **dict.fromkeys(
        [".mpo", ".pcx", ".png", ".ppm", ".qoi", ".sgi", ".tga", ".tif", ".webp"], "RGB"
    ),
    **{".blp": "P", ".icns": "RGBA", ".msp": "1", ".xbm": "1"},
}
VIDEO_CODECS = {
    **dict.fromkeys([".mp4", ".m4v", ".mkv", ".mts", ".m2ts"], "libx264"),
    **dict.fromkeys([".mov", ".3gp"], "mpeg4"),
    **dict.fromkeys([".mpg", ".mpeg"], "mpeg2video"),
    **dict.fromkeys([".wmv", ".asf"], "wmv2"),
    **{".avi": "mjpeg", ".webm": "libvpx"},
}


def encode_image_variants(suffix):
    image, exif = cards.picture().convert(IMAGE_MODES[suffix]), Image.Exif()
    exif.update({274: 6, 271: "Camera", 282: 72.0})
    options = [{"exif": exif}]
    options += {".jpg": [{"progressive": True}], ".tif": [{"compression": "tiff_lzw"}]}.get(
        suffix, []
    )
    for each in options:
        image.save(buffer := io.BytesIO(), Image.registered_extensions()[suffix], **each)
        yield buffer.getvalue()
    if encode := {".png": imagecodecs.png_encode, ".tif": imagecodecs.tiff_encode}.get(suffix):
        yield encode(np.asarray(image).astype(np.uint16) * 257)


def corrupt_bytes(data, generator):
    """Truncate `data`, zero a block of it, or randomize bytes in its header or anywhere."""
    values, kind = np.frombuffer(data, np.uint8).copy(), generator.integers(4)
    offset = generator.integers(len(values))
    if kind == 0:
        return data[:offset]
    if kind == 1:
        values[offset : offset + 64] = 0
    else:
        indices = generator.integers(min(len(values), 300) if kind == 2 else len(values), size=4)
        values[indices] = generator.integers(256, size=4)
    return values.tobytes()


def assert_predict_finishes(tmp_path, suffix, originals):
    generator, directory = np.random.default_rng(zlib.crc32(suffix.encode())), tmp_path / "input"
    directory.mkdir()
    contents = [corrupt_bytes(x, generator) for x in originals for _ in range(MUTATION_COUNT)]
    contents += [b"", *originals]
    paths = [directory / f"{index:04}{suffix}" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)

    mask_paths, failures = cards.predict(directory, tmp_path / "output", overlays=True, every=4)

    assert mask_paths.keys() >= set(paths[-len(originals) :])
    assert paths[-len(originals) - 1].name in failures
    assert all((path in mask_paths) != (path.name in failures) for path in paths)
    assert all(path.exists() for path in mask_paths.values())
    assert {row["image"] for row in cards.rows(tmp_path / "output")} == {x.name for x in paths}


@pytest.mark.parametrize("suffix", IMAGE_MODES)
def test_predict_finishes_despite_corrupt_images(tmp_path, suffix, monkeypatch):
    # A corrupt header may declare a size that takes seconds to process.
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2**20)
    assert_predict_finishes(tmp_path, suffix, list(encode_image_variants(suffix)))


@pytest.mark.parametrize("suffix", sorted(videos.SUFFIXES))
def test_predict_finishes_despite_corrupt_videos(tmp_path, suffix):
    path = cards.video(tmp_path / f"original{suffix}", 6, VIDEO_CODECS[suffix])
    assert_predict_finishes(tmp_path, suffix, [path.read_bytes()])


@pytest.mark.parametrize("suffix", [".avi", ".mov", ".mkv"])
@pytest.mark.parametrize("lost_indices", [{0}, {3, 4}, {1, 7}])
def test_predict_keeps_frame_numbers_after_lost_packets(tmp_path, suffix, lost_indices):
    path, output_directory = cards.video(tmp_path / f"a{suffix}", 8, "mjpeg"), tmp_path / "output"
    with av.open(path) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
    data = path.read_bytes()
    for index in lost_indices:
        data = data.replace(packets[index], bytes(len(packets[index])))
    path.write_bytes(data)

    for _ in range(2):
        _, failures = cards.predict(path, output_directory, overlays=True)
        assert f"{len(lost_indices)} of its video packets" in failures[path.name]

    rows = [row for row in cards.rows(output_directory) if row["mask"]]
    expected_indices = sorted(set(range(8)) - lost_indices)
    assert [int(row["frame"]) for row in rows] == expected_indices
    assert [float(row["seconds"]) for row in rows] == [index / 10 for index in expected_indices]
    assert list(map(cards.box_of, rows)) == list(map(cards.moving, expected_indices))
    with av.open(next((output_directory / "overlays").iterdir())) as container:
        assert len(list(container.decode())) == len(expected_indices)


def test_predict_continues_after_corrupt_h264_packet(tmp_path):
    path = cards.video(tmp_path / "a.mp4", 20)
    with av.open(path) as container:
        packet = [bytes(packet) for packet in container.demux()][5]
    path.write_bytes(path.read_bytes().replace(packet, b"\xff" * len(packet)))

    _, failures = cards.predict(path, tmp_path / "output")

    numbers = [int(row["frame"]) for row in cards.rows(tmp_path / "output") if row["mask"]]
    assert list(failures) == ["a.mp4"]
    assert (len(numbers), numbers[-1]) == (19, 19)


def test_predict_reports_every_unsupported_format(tmp_path):
    directory = cards.photo(tmp_path / "input/a.jpg").parent
    cards.video(directory / "c.mp4", 1)
    skipped_names = ["b.NRW", "c.SRW", "d.CRW", "e.RWL", "f.x3f", "g.MXF"]
    for name in [*skipped_names, "h.HIF"]:
        (directory / name).write_bytes(bytes(100))

    with pytest.warns(UserWarning) as caught:
        _, failures = cards.predict(directory, tmp_path / "output")

    messages = " ".join(str(warning.message) for warning in caught)
    assert [name for name in skipped_names if name not in messages] == []
    assert list(failures) == ["h.HIF"]


def test_open_photo_rejects_thumbnail_of_raw_file(tmp_path):
    cards.picture().save(path := tmp_path / "a.NEF", "TIFF")
    assert not folders.is_picture(path)
    with pytest.raises(ValueError, match=r"a\.NEF is a camera raw file"):
        photos.open_photo(path)
