"""Bars, borders, timestamps and logos change neither the diagnosis nor the correction."""

import functools

import pytest
import torch
from overlay_images import OVERLAYS
from torchvision.transforms.functional import to_pil_image

from camotta.imaging.diagnosis import diagnose
from camotta.imaging.filters import gaussian_blur
from camotta.imaging.overlays import detect_overlays
from camotta.imaging.photos import to_pixels
from camotta.imaging.restorer import Reconstructor
from camotta.imaging.scenes import scene
from camotta.imaging.tone import repair_tone

# Each with the degradation that must be found.
DEGRADATIONS = {
    "night": ("tone", lambda image: 0.2 * image.mean(1, keepdim=True).expand_as(image)),
    "fog": ("tone", lambda image: 0.25 * image + 0.55),
    "infrared": ("grey", lambda image: image.mean(1, keepdim=True).expand_as(image)),
    "defocus": ("blur", lambda image: gaussian_blur(image, 5)),
}
CENTER = (..., slice(45, -45), slice(45, -45))


@functools.cache
def generate_scene(seed=5000):
    return repair_tone(scene(448, seed)[0][None])


@functools.cache
def restore_scene(degradation, overlay=None):
    photo = to_pil_image(DEGRADATIONS[degradation][1](generate_scene())[0].clamp(0, 1))
    pixels = to_pixels(OVERLAYS[overlay](photo) if overlay else photo, (224, 224))
    network = Reconstructor.shared(torch.device("cpu"))
    return diagnose(pixels), network(network.prepare(pixels))[0].clamp(0, 1)


@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_overlay_changes_neither_diagnosis_nor_restoration(degradation, overlay):
    expected_diagnosis, expected_restoration = restore_scene(degradation)
    diagnosis, restoration = restore_scene(degradation, overlay)
    assert DEGRADATIONS[degradation][0] in diagnosis.faults
    assert diagnosis.faults == expected_diagnosis.faults
    assert (diagnosis.toned - expected_diagnosis.toned)[CENTER].abs().mean() < 0.03
    assert (restoration - expected_restoration)[CENTER].abs().mean() < 0.03


@pytest.mark.parametrize("seed", range(5000, 5004))
def test_scene_without_overlays_is_used_whole(seed):
    assert detect_overlays(generate_scene(seed)).scene.all()


def test_bright_object_on_a_dark_background_is_not_a_stamp():
    image = 0.1 * generate_scene()
    image[..., 200:260, 200:260] = 0.9
    assert not diagnose(image).retoned


@pytest.mark.parametrize("size", [(8, 8), (8, 300), (33, 9)])
def test_tiny_two_color_image_has_finite_statistics(size):
    image = torch.zeros(1, 3, *size)
    image[..., :3, :] = image[..., -3:, :] = image[..., :3] = image[..., -3:] = 1
    diagnosis = diagnose(image)
    assert diagnosis.toned.isfinite().all() and diagnosis.power.isfinite().all()
