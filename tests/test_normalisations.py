"""Seeded draws of what a float tensor may hold, and how it is read."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from camotta import Adapter, Config, Host, HostError
from camotta.hosts.normalisation import BYTES, CENTRED, IMAGENET, SIGNED, UNIT, Normalisation
from camotta.hosts.preparation import prepare
from camotta.imaging.references import generated_references
from camotta.imaging.scenes import scene
from camotta.imaging.tone import repair_tone

pytestmark = pytest.mark.usefixtures("unguided")

USUAL = [IMAGENET, UNIT, CENTRED, SIGNED, BYTES]


@pytest.fixture(scope="module")
def pictures():
    """Each fills [0, 1], as a well-exposed photo does."""
    stack = torch.stack([scene(64, 2000 + number)[0] for number in range(6)])
    low, high = stack.flatten(1).quantile(torch.tensor([0.01, 0.99]), dim=1)[..., None, None, None]
    return ((stack - low) / (high - low)).clamp(0, 1).split(1)


def read(tensor, host=None):
    return prepare(tensor, nn.Identity(), host or Host(), tensor.device)


def off_the_grid(pixels, dice):
    mode = dice.choice(["bilinear", "bicubic", "area"])
    pixels = F.interpolate(pixels, (dice.randint(40, 96), dice.randint(40, 96)), mode=mode)
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(dice.getrandbits(31)))
    return pixels + dice.choice([0, 0.05, 0.15]) * noise


@pytest.mark.parametrize("seed", range(40))
def test_8_bit_levels_tell_any_usual_normalisation(pictures, seed):
    dice = random.Random(seed)
    truth, contrast = dice.choice(USUAL), dice.uniform(0.1, 1)
    pixels = dice.choice(pictures) * contrast + dice.uniform(0, 1 - contrast)
    pixels = pixels.mul(255).round() / 255
    prepared = read(truth.apply(pixels).to(dice.choice([torch.float32, torch.float64])))
    assert prepared.known and prepared.normalisation == truth
    torch.testing.assert_close(prepared.pixels, pixels)


@pytest.mark.parametrize("seed", range(40))
def test_off_the_grid_the_truth_is_among_the_guesses(pictures, seed):
    dice = random.Random(seed)
    truth, contrast = dice.choice(USUAL), dice.uniform(0.1, 1)
    pixels = off_the_grid(dice.choice(pictures), dice) * contrast + dice.uniform(0, 1 - contrast)
    guessed, told = read(truth.apply(pixels)), read(truth.apply(pixels), Host(None, *truth))
    assert not guessed.known and truth in guessed.guesses
    assert told.known
    torch.testing.assert_close(told.pixels, pixels.clamp(0, 1))


@pytest.mark.parametrize("seed", range(60))
def test_a_guess_leaves_a_sound_image_as_it_is_or_is_refused(pictures, seed):
    dice = random.Random(seed)
    mean, std = dice.choice([0, 0.45, 0.5]), dice.choice([0.1, 0.2, 0.25, 0.5, 1])
    unusual = Normalisation((mean,) * 3, (std,) * 3)
    truth = dice.choice([*USUAL, unusual, unusual])
    pixels = off_the_grid(dice.choice(pictures), dice)
    try:
        prepared = read(truth.apply(pixels))
    except HostError as error:
        assert truth not in USUAL and "mean=" in str(error)
    else:
        fed = prepared.normalisation.apply(repair_tone(prepared.pixels))
        assert (truth.undo(fed).clamp(0, 1) - pixels.clamp(0, 1)).abs().mean() < 0.02


@pytest.mark.parametrize("brightness", [0.1, 1])
@pytest.mark.parametrize("noise", [0.08, 0.38])
def test_unclipped_noise_is_not_taken_for_a_wider_range(pictures, brightness, noise):
    grain = noise * torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    for picture in pictures:
        assert IMAGENET in read(IMAGENET.apply(brightness * picture + grain)).guesses
        with pytest.raises(HostError, match="mean="):
            read((picture - 0.5) / 0.125)


class Knowing(nn.Module):
    """Knows each generated scene's animal, but only if the scene comes as it expects."""

    def __init__(self, expected):
        super().__init__()
        references = generated_references((32, 32)) / 255
        self.register_buffer("scenes", expected.apply(references[:, :3]))
        self.register_buffer("animals", 20 * references[:, 3:] - 10)
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 1, 1))

    def forward(self, image):
        error, nearest = (self.scenes - image[0]).abs().mean((1, 2, 3)).min(0)
        return self.animals[nearest].where(error < 0.01, -10) + self.layers(image) / 99


@pytest.mark.parametrize(
    ("takes", "read_as"), [(IMAGENET, IMAGENET), (CENTRED, CENTRED), (UNIT, UNIT), (BYTES, UNIT)]
)
def test_the_model_settles_a_range_that_suits_several(pictures, takes, read_as):
    tensor = 0.051 + 0.4 * pictures[0][..., :32, :32]
    result = Adapter(Knowing(takes), config=Config(learning_rate=0)).run(tensor, 1)
    torch.testing.assert_close(result.image, read_as.undo(tensor))
