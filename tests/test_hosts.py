"""Strangers' networks: what is detected, and the contract that each must keep."""

import threading

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from lookalikes import LOOKALIKES, lookalike
from networks import Tiny, Wrapped, resize, snapshot
from torch import nn

import camotta
from camotta import Adapter, Host
from camotta.hosts.normalisation import IMAGENET, for_photos


class OnBackbone(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        self.encoder = timm.create_model(name, features_only=True, **options)
        self.head = nn.Conv2d(self.encoder.feature_info.channels()[-1], 1, 1)

    def forward(self, image):
        deepest = self.encoder(image)[-1]
        if deepest.shape[1] != self.head.in_channels:
            deepest = deepest.movedim(-1, 1)
        return resize(self.head(deepest), image)


class HomeMadeNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale, self.shift = (nn.Parameter(torch.ones(channels, 1, 1)) for _ in range(2))

    def forward(self, x):
        return (x - x.mean(1, keepdim=True)) * self.scale + self.shift


class Awkward(Tiny):
    """Cannot be deep-copied, calls layers from a lambda, has a dead layer and a functional head."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.finish = HomeMadeNorm(10)
        self.dead = nn.BatchNorm2d(3)
        self.features = lambda image: self.finish(self.decode(image) + self.decode(image / 2))

    def train(self, mode=True):
        raise AssertionError("train() and eval() are never safe")

    def forward(self, image):
        return resize(nn.functional.conv2d(self.features(image), self.head.weight), image)


def awkward():
    model = Awkward()
    for module in model.modules():
        module.training = False
    return model


def two_class(logits):
    return torch.cat([torch.zeros_like(logits), logits], dim=1)


def lraspp():
    """With no statistics of its own, its activations would vanish."""
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        weights_backbone=None, num_classes=2
    )
    for layer in model.modules():
        layer.momentum = None
    model(torch.randn(8, 3, 64, 64))
    return model


def small_vit():
    options = {"img_size": 64, "depth": 6, "embed_dim": 24, "out_indices": (5,)}
    return OnBackbone("vit_tiny_patch16_224", **options)


def small_swin():
    options = {"img_size": 64, "embed_dim": 12, "depths": (1,) * 4, "window_size": 2}
    return OnBackbone("swin_tiny_patch4_window7_224", **options)


# How to build each model, and how its own users get probabilities from its output.
MODELS = {
    "probabilities": (lambda: Wrapped(Tiny(), torch.sigmoid), lambda y: y),
    "two logits": (lambda: Wrapped(Tiny(), two_class), lambda y: y.softmax(1)[:, 1:]),
    "softmax": (lambda: Wrapped(Tiny(), lambda y: two_class(y).softmax(1)), lambda y: y[:, 1:]),
    "no channel axis": (lambda: Wrapped(Tiny(), lambda y: y[:, 0]), lambda y: y[:, None].sigmoid()),
    "nested": (
        lambda: Wrapped(Tiny(), lambda y: {"score": y.mean(), "maps": [y]}),
        lambda y: y["maps"][0].sigmoid(),
    ),
    "data parallel": (lambda: nn.DataParallel(Tiny()), torch.sigmoid),
    "compiled": (lambda: torch.compile(Tiny(), backend="eager"), torch.sigmoid),
    "no norm": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1), nn.Conv2d(4, 1, 1)), torch.sigmoid),
    "awkward": (awkward, torch.sigmoid),
    "vit": (small_vit, torch.sigmoid),
    "swin": (small_swin, torch.sigmoid),
    "pvt": (lambda: OnBackbone("pvt_v2_b0"), torch.sigmoid),
    "sfnet": (lambda: camotta.SFNet("pvt_v2_b0", width=8), torch.sigmoid),
    "smp": (lambda: smp.Unet("resnet18", encoder_weights=None), torch.sigmoid),
    "torchvision": (lraspp, lambda y: y["out"].softmax(1)[:, 1:]),
}


def build(name):
    torch.manual_seed(0)
    model = MODELS[name][0]()
    return model if name == "awkward" else model.eval()


def case(name):
    """A model, its own way from its input to probabilities, and its other inputs."""
    if name in LOOKALIKES:
        return lookalike(name)
    model = build(name)
    return model, lambda image: MODELS[name][1](model(image)), {}


@pytest.mark.parametrize("name", [*MODELS, *LOOKALIKES])
def test_contract(name, noisy):
    model, own, inputs = case(name)
    image = for_photos(Adapter(model).host).apply(IMAGENET.undo(noisy[:1]))
    with torch.no_grad():
        expected = own(image)
    for module in model.modules():
        module.training = True
    state, adapter = snapshot(model), Adapter(model)
    torch.testing.assert_close(adapter(image, iters=0, **inputs), expected)
    result = adapter.run(image, iters=2, **inputs)
    assert result.losses and all(steps.isfinite().all() for steps in result.losses.values())
    assert result.mask.shape == expected.shape
    assert not torch.equal(result.mask, expected)
    # Weight decay only shrinks, so a value that has grown had a gradient.
    (run,) = adapter._kept._work.runs.values.values()
    moves = [
        (x.abs() - run.start[k].abs()).max() for k, x in run.state.items() if k.startswith("host.")
    ]
    assert run.status == "adapted" and max(moves) > 0
    assert snapshot(model) == state


@pytest.mark.parametrize(
    ("name", "stages", "feature"),
    [
        ("vit", ["blocks.0 (24", "blocks.2 (24", "blocks.3 (24", "blocks.5 (24"], "head (24"),
        ("swin", ["0 (12", "1 (24", "2 (48", "3 (96"], "input of head (96"),
        ("smp", [f"encoder.layer{i + 1}" for i in range(4)], "segmentation_head.0 (16"),
        ("awkward", ["stages.0", "stages.1", "stages.2"], "finish (10"),
    ],
)
def test_what_is_detected(name, stages, feature, noisy, capsys):
    found = camotta.inspect(build(name), noisy)
    assert all(a in b for a, b in zip(stages, found["stages"].split(", "), strict=True))
    assert feature in found["feature"]
    assert found["stages"] in capsys.readouterr().out


def test_home_made_norms_adapt_and_dead_ones_do_not(noisy):
    # Four BatchNorms and the home-made layer, with two tensors each.
    assert "10 tensors" in camotta.inspect(awkward(), noisy)["adapts"]


@pytest.mark.parametrize("through_closure", [False, True])
def test_an_undeclared_prompt_is_never_mirrored(model, noisy, through_closure):
    prompt = torch.full((1, 1, 64, 64), -50.0)
    prompt[..., :20] = 50
    if through_closure:
        host = Host(forward=lambda model, image: model(image) + prompt)
        mask = camotta.adapt(model, noisy[:1], iters=2, host=host)
    else:
        prompted = Wrapped(model, lambda logits, prompt: logits + prompt)
        mask = camotta.adapt(prompted, noisy[:1], iters=2, prompt=prompt)
    torch.testing.assert_close(mask, prompt.sigmoid())


def test_each_image_gets_its_own_inputs(model, noisy):
    shifted = Wrapped(model, lambda logits, shift, gain: gain * logits + shift.view(-1, 1, 1, 1))
    inputs = {"shift": torch.tensor([-1.0, 2.0]), "gain": 0.5}
    expected = shifted(noisy, **inputs).sigmoid()
    torch.testing.assert_close(camotta.adapt(shifted, noisy, iters=0, **inputs), expected)


@pytest.mark.parametrize("columns", [slice(0, 20), slice(22, 42)], ids=["aside", "centred"])
def test_a_prompt_inside_the_model_is_not_moved(model, noisy, columns):
    prompt = torch.full((1, 1, 64, 64), -50.0)
    prompt[..., 22:42, columns] = 50
    mask = camotta.adapt(Wrapped(model, lambda logits: logits + prompt), noisy[:1], iters=2)
    torch.testing.assert_close(mask, prompt.sigmoid())


TAPPED = {}


def test_a_model_that_passes_features_through_containers(model, noisy):
    class Tapping(Wrapped):
        def forward(self, image):
            self.inner.decode(image)
            self.sizes.append(image.shape)
            return resize(self.inner.head(self.tapped["feature"]), image)

    tapping = Tapping(model, None)
    tapping.tapped, tapping.sizes = TAPPED, []
    model.decoder.register_forward_hook(lambda _, __, output: TAPPED.update(feature=output))
    mask = camotta.adapt(tapping, noisy, iters=0)
    assert tapping.sizes == []
    torch.testing.assert_close(mask, tapping(noisy).sigmoid())
