"""Faults as cameras make them: how they are made, told, replayed and evaluated."""

import io

import numpy as np
import pytest
import torch
from networks import Wrapped, block, resize, to_input
from PIL import Image
from torch import Generator, nn
from torchvision.transforms.functional import to_pil_image

from camotta import Adapter, Config, Host, evaluate
from camotta.evaluation import Degradation, scene
from camotta.imaging import camera, faults, photos
from camotta.imaging.diagnosis import diagnose
from camotta.imaging.restorer import FIRST, Reconstructor
from camotta.imaging.tone import repair_tone
from camotta.methods import Replay, replay

pytestmark = pytest.mark.usefixtures("unguided")


@pytest.fixture(scope="module")
def picture():
    return repair_tone(scene(256, 5000)[0][None])


@pytest.mark.parametrize("kind", camera.KINDS)
def test_faults_are_seeded_8_bit_and_ordered(picture, kind):
    spoiled = [Degradation(f"{kind}:{severity}")(picture, seed=1) for severity in (1, 3, 5)]
    assert torch.equal(spoiled[0], Degradation(f"{kind}:1")(picture, seed=1))
    assert all(torch.equal(image, (image * 255).byte() / 255) for image in spoiled)
    errors = [(resize(image, picture) - picture).square().mean() for image in spoiled]
    assert 0 < errors[0] < errors[1] < errors[2]
    assert Degradation(f"{kind}:5")(picture[..., :8, :9]).shape == (1, 3, 8, 9)


def test_a_mixture_is_in_physical_order_however_it_is_written(picture):
    assert torch.equal(*(Degradation(x)(picture) for x in ("dusk:3+shake:3", "shake:3+dusk:3")))
    # The sensor's noise comes after the lens, so a blur leaves it sharp.
    grey = torch.full((1, 3, 200, 200), 0.6)
    alone, blurred = (
        Degradation(x)(grey).std((2, 3)).mean() for x in ("dusk:3", "dusk:3+unfocused:5")
    )
    assert float(blurred) == pytest.approx(float(alone), rel=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_shake_spreads_a_point_along_a_path_that_grows_with_the_photo(seed):
    def trail(side):
        point = torch.zeros(1, 1, side, side)
        point[..., side // 2, side // 2] = 1
        light = camera.shake(point, 5, Generator().manual_seed(seed))[0, 0]
        assert light.sum() == pytest.approx(1, abs=1e-3)
        places = (light > 1e-4).nonzero().float()
        return (places.amax(0) - places.amin(0)).norm()

    assert trail(400) == pytest.approx(16, abs=3.5) and trail(800) == pytest.approx(32, abs=3.5)


def test_held_out_kinds_and_strengths_are_never_replayed(picture, monkeypatch):
    asked, generator = [], Generator().manual_seed(0)
    monkeypatch.setattr(camera, "photograph", lambda x, given, _: asked.extend(given.items()) or x)
    for fault in faults.FAULTS * 20:
        fault(picture[..., :16, :16], generator)
    assert set(camera.KINDS) - {kind for kind, _ in asked} == {"rain", "misted", "glare"}
    assert 3.9 < max(severity for _, severity in asked) <= 4


@pytest.mark.parametrize(
    ("condition", "fault"),
    [
        *(("clean", None), ("noise:2", "noise"), ("blur:2", "blur"), ("contrast:3", "tone")),
        *(("shake:4", "blur"), ("unfocused:3", "blur"), ("turbid:3", "tone"), ("fog:4", "tone")),
        *(("dusk:4", "noise"), ("infrared:3", "grey"), ("recompressed:3", "jpeg")),
    ],
)
def test_each_fault_is_told(picture, condition, fault):
    photo = to_pil_image(photos.to_bytes(Degradation(condition)(picture)[0]))
    found = diagnose(photos.to_pixels(photo, (224, 224)), photo).faults
    assert fault in found if fault else found == ()


@pytest.mark.parametrize(("quality", "coarse"), [(12, True), (30, True), (75, False), (95, False)])
def test_only_coarse_jpeg_counts(picture, quality, coarse):
    to_pil_image(picture[0]).save(file := io.BytesIO(), "JPEG", quality=quality)
    photo = photos.open_photo(np.array(Image.open(file)))
    assert ("jpeg" in diagnose(photos.to_pixels(photo, (224, 224)), photo).faults) == coarse


def test_a_cast_is_taken_only_out_of_a_flat_image(picture):
    assert repair_tone(Degradation("turbid:3")(picture)).mean((2, 3)).std() < 0.03
    blue = picture * torch.tensor([0.4, 0.9, 1]).view(3, 1, 1)
    assert torch.equal(repair_tone(blue), blue)


def test_hrr_undoes_camera_faults_better_than_the_first_did(picture):
    def likeness(network, spoiled):
        restored = network(network.prepare(resize(spoiled, picture)))[0]
        return torch.cat([restored, picture]).diff().flatten(1).corrcoef()[0, 1]

    spoiled = [Degradation(f"{x}:3")(picture) for x in ("shake", "unfocused", "recompressed")]
    networks = Reconstructor.pretrained(), Reconstructor.pretrained(FIRST)
    now, first = (sum(likeness(network, x) for x in spoiled) for network in networks)
    assert now > first


def test_one_run_serves_every_fault_and_no_clean_photo_waits(model, picture):
    replayed = []
    method = Replay(faults=[lambda image, _: replayed.append(1) or image.flip(1)])
    adapter = Adapter(model, Host(size=224), method=method)
    assert adapter.run(to_input(picture), 1).status == "no steps" and not replayed
    counts = []
    for condition in ("noise:3", "shake:4", "infrared:3"):
        result = adapter.run(to_input(Degradation(condition)(picture)), 1)
        assert result.losses["hrr"].shape == (1, Config().replay_factor)
        counts.append(len(replayed))
    assert counts[0] == counts[-1] > 0


def test_the_last_bit_of_the_gradients_does_not_change_the_mask(model, noisy, monkeypatch):
    first, step, dice = Adapter(model)(noisy, 10), torch.optim.AdamW.step, Generator()

    def rounded_otherwise(optimiser):
        for p in (p for group in optimiser.param_groups for p in group["params"]):
            if p.grad is not None:
                p.grad *= 1 + 2**-23 * torch.randint(-1, 2, p.shape, generator=dice)
        step(optimiser)

    monkeypatch.setattr(torch.optim.AdamW, "step", rounded_otherwise)
    assert 0 < (Adapter(model)(noisy, 10) - first).abs().max() < 0.01


class Deep(nn.Module):
    """Its norm layers' scales are small, so one rate moves them far further."""

    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(block(3, 8, 2), *(block(8, 8) for _ in range(11)))
        self.head = nn.Conv2d(8, 1, 1)
        for stage in self.stages:
            stage[1].weight.data /= 40
            stage[1].momentum = None

    def forward(self, image):
        return self.head(self.stages(image))


def test_the_rate_finds_its_level(scenes, noisy, monkeypatch):
    def error_after(model):
        losses = Adapter(model, config=Config(precision="float32")).run(noisy[0], 4).losses
        return losses["stages"][0, 2:].mean()

    torch.manual_seed(0)
    (deep := Deep())(to_input(scenes[0]))
    levelled = error_after(deep.eval())
    monkeypatch.setattr(replay, "rate_factor", lambda *_: 1)
    assert levelled < 0.9 * error_after(deep)


def test_evaluate_degrades_before_or_after_resizing_and_says_which(model, folder):
    def seen(conditions, **options):
        shapes = []

        def method(photo, iters):
            shapes.append(photo.shape[1:])
            return photo[None, :1] / 255

        pair, methods = [(folder / "Imgs/0.png", folder / "GT/0.png")], {"m": method}
        options |= {"host": Host(size=32), "metrics": ["mae"], "methods": methods}
        return str(evaluate(Wrapped(model, torch.clone), pair, conditions, **options)), shapes

    text, shapes = seen(["noise:1", "shake:1", lambda x: x.sqrt()])
    assert shapes == [(32, 32), (64, 64), (64, 64)]
    assert "before resizing: shake:1, <lambda>" in text and "after resizing: noise:1" in text
    text, shapes = seen(["noise:1", "shake:1"], order="before")
    assert shapes == [(64, 64)] * 2 and "| noise:1 before resizing " in text
    assert seen({"small": lambda x: x[..., :9, :9]}, order="after")[1] == [(32, 32)]
    with pytest.raises(ValueError, match="'bytes' must return a float tensor in"):
        seen({"bytes": lambda x: 255 * x})
    with pytest.raises(ValueError, match="share a name"):
        seen([lambda x: x, lambda x: x / 2])


def test_a_function_as_a_condition_is_seeded_and_known_by_its_code(model, folder):
    def run(sigma, output):
        conditions = {"grain": lambda x: x + sigma * torch.randn_like(x)}
        report = evaluate(
            model, folder, conditions, methods={}, metrics=["mae"], output=folder / output
        )
        return [record.scores for record in report.records]

    assert run(0.1, "a") == run(0.1, "b") != run(0.2, "c")
    with pytest.raises(ValueError, match=r"sigma: 0\.1, not 0\.2"):
        run(0.2, "a")
