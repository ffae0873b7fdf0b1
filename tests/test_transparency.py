"""Invisible pixels are background, and their stored colors affect no result."""

import cards
import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

import camotta
from camotta.imaging import photos, transparency

UNGUIDED_CONFIG = camotta.Config(guide=None, affinity=False, prototypes=False)
# The invisible columns cover the right half of `cards.BOX`.
FIRST_INVISIBLE_COLUMN = 28


def make_transparent_image(hidden_color, hidden_alpha=0):
    pixels = np.array(cards.picture().convert("RGBA"))
    pixels[:, FIRST_INVISIBLE_COLUMN:] = (*hidden_color, hidden_alpha)
    return Image.fromarray(pixels)


def make_variants():
    red, blue = (255, 0, 0), (0, 0, 255)
    return [make_transparent_image(red), make_transparent_image(blue, hidden_alpha=3)]


def build_foreground_model():
    """Return a model that predicts foreground everywhere, with a color-dependent confidence."""
    model = cards.red_finder()
    model[0].weight.data /= 20
    model[0].bias.data.fill_(2)
    return model


def assert_only_visible_foreground(mask):
    assert not mask[..., FIRST_INVISIBLE_COLUMN:].any()
    assert (mask[..., :FIRST_INVISIBLE_COLUMN] > 0.5).all()


@pytest.mark.parametrize("iters", [0, 1])
def test_adapter_ignores_invisible_pixels(iters):
    adapter = camotta.Adapter(build_foreground_model(), config=UNGUIDED_CONFIG)
    image, other_image = make_variants()
    result = adapter.run(image, iters)
    assert_only_visible_foreground(result.mask)
    assert_only_visible_foreground(result.before)
    for source in (other_image, np.array(image), torch.tensor(np.array(image)).movedim(-1, 0)):
        assert torch.equal(adapter(source, iters), result.mask)


@pytest.mark.parametrize("iters", [0, 1])
def test_refine_ignores_invisible_pixels(iters):
    mask, other_mask = (
        camotta.refine(image, np.ones((12, 16)), iters, config=UNGUIDED_CONFIG)
        for image in make_variants()
    )
    assert not mask[..., FIRST_INVISIBLE_COLUMN:].any()
    assert (mask[..., : FIRST_INVISIBLE_COLUMN - 1] > 0.5).all()
    assert torch.equal(mask, other_mask)


def test_predict_supports_each_encoding_of_transparency(tmp_path):
    image, directory = make_variants()[0], tmp_path / "input"
    directory.mkdir()
    image.save(directory / "lossless.webp", lossless=True, exact=True)
    image.convert("LA").save(directory / "gray.png")
    image.quantize(3).save(directory / "palette.png")
    image.convert("RGB").save(directory / "keyed.png", transparency=(255, 0, 0))
    values = np.asarray(image).astype(np.uint16) * 257
    (directory / "deep.png").write_bytes(imagecodecs.png_encode(values))
    (directory / "deep-gray.png").write_bytes(imagecodecs.png_encode(values[..., 2:].copy()))
    Image.fromarray(values[..., 1]).save(directory / "deep-keyed.png", transparency=0)

    adapter = camotta.Adapter(build_foreground_model())
    mask_paths, failures = camotta.predict(adapter, directory, tmp_path / "out", 0, overlays=True)

    assert (len(mask_paths), failures) == (7, {})
    for path in mask_paths.values():
        assert_only_visible_foreground(np.asarray(Image.open(path)) / 255)


def test_evaluate_scores_invisible_pixels_as_background():
    ground_truth = np.zeros((48, 64), bool)
    ground_truth[:, :FIRST_INVISIBLE_COLUMN] = True
    report, other_report = (
        camotta.evaluate(
            build_foreground_model(),
            [(image, ground_truth)],
            ["clean", "noise:1", "dusk:1"],
            iters=0,
        )
        for image in make_variants()
    )
    scores = [record.scores for record in report.records]
    assert scores == [record.scores for record in other_report.records]
    assert max(score["mae"] for score in scores) < 0.1


def test_fully_transparent_image_has_no_foreground():
    image = Image.new("RGBA", (64, 48), (255, 0, 0, 0))
    result = camotta.Adapter(build_foreground_model(), config=UNGUIDED_CONFIG).run(image, 1)
    assert not result.mask.any()
    assert result.quality == 0


def test_flatten_alpha_fills_margin_with_mean_and_cutout_with_black():
    pixels = np.full((20, 20, 4), 200, np.uint8)
    pixels[..., 3] = 255 * np.pad(np.ones((10, 10)), 5)
    assert transparency.flatten_alpha(Image.fromarray(pixels)).getpixel((0, 0)) == (200, 200, 200)
    pixels[..., 3] = 255 * np.tri(20, k=-1)
    assert transparency.flatten_alpha(Image.fromarray(pixels)).getpixel((0, 0)) == (0, 0, 0)


def test_translucent_pixels_are_blended_and_remain_visible():
    image = Image.new("RGBA", (8, 8), (200, 100, 0, 128))
    assert photos.open_photo(image).getpixel((0, 0)) == (100, 50, 0)
    assert transparency.get_visibility(image) is None
