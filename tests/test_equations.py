"""HCL's equations against numpy, loops and worked values."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from camotta import Adapter, Config
from camotta.hcl import masking, prototypes
from camotta.hcl.affinity import AffinityGuidance, keep_top
from camotta.hcl.prototypes import VariationalFusion, View
from camotta.hcl.reconstruction import reconstruction_loss
from camotta.losses import structure_loss

PATTERNS = ["random", "round", "grid", "block"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def generator():
    return torch.Generator().manual_seed(1)


def dft(planes):
    """Eq. 1 as two matrix products."""
    rows, columns = (
        np.exp(-2j * np.pi * np.outer(range(n), range(n)) / n) for n in planes.shape[-2:]
    )
    return rows @ planes.double().numpy() @ columns


def softmax(values, axis=-1):
    return np.exp(values) / np.exp(values).sum(axis, keepdims=True)


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module.requires_grad_(False)


def linear(layer, x):
    return x @ layer.weight.numpy().T + layer.bias.numpy()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_spatial_mask_hides_a_quarter_in_whole_patches(pattern):
    image = torch.rand(1, 3, 128, 128)
    masked = masking.mask_patches(image, Config(mask_pattern=pattern), generator())
    patches = F.avg_pool2d((masked != image).float(), 16)[0, 0]
    assert patches.unique().tolist() == [0, 1]
    assert patches.sum() == 16
    expected = torch.zeros(8, 8)
    if pattern in ("block", "round"):
        assert patches[3:5, 2:6].all()
        assert not patches[[0, -1]].any()
    if pattern == "grid":
        expected[::2, ::2] = 1
        assert torch.equal(patches, expected)


def test_round_and_block_masks_differ_at_the_corners():
    image = torch.rand(1, 3, 256, 256)
    for pattern, corner_hidden in (("block", True), ("round", False)):
        masked = masking.mask_patches(image, Config(mask_pattern=pattern), generator())
        assert (masked != image)[0, 0, 64, 64] == corner_hidden


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("low", [True, False])
def test_eq_1_2_4_5_frequency_masks(pattern, low):
    image, config = torch.rand(1, 3, 63, 80), Config(mask_pattern=pattern, cutoff=0.21)
    before, after = dft(image), dft(masking.mask_band(image, config, generator(), low))
    radius = np.hypot(*np.meshgrid(np.fft.fftfreq(80), np.fft.fftfreq(63)))
    band = (radius > 0) & (radius <= 0.21) if low else radius > 0.21
    np.testing.assert_allclose(after[..., ~band], before[..., ~band], atol=1e-3)
    # Columns 0 and 40 hold their own mirror images, which the inverse transform averages.
    band[:, [0, 40]] = False
    hidden = abs(after[..., band]) < 1e-3
    np.testing.assert_allclose(after[..., band][~hidden], before[..., band][~hidden], atol=1e-3)
    assert hidden.mean() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("beta", [1.0, 2.0])
def test_eq_3_6_7_8_reconstruction_loss(beta):
    views, image = torch.rand(3, 2, 3, 9, 12), torch.rand(2, 3, 9, 12)
    expected = 0
    for weight, view in zip((1, 0.4, 0.6), views, strict=True):
        difference = (dft(view) - dft(image)) / math.sqrt(9 * 12)
        distance = np.sqrt(difference.real**2 + difference.imag**2)
        focus = distance**beta / (distance**beta).max((-2, -1), keepdims=True)
        expected += weight * (((view - image) ** 2).mean().item() + (focus * distance**2).mean())
    loss = reconstruction_loss(views, image, Config(focal_exponent=beta))
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_eq_9_to_12_affinity_guidance():
    tag = randomised(AffinityGuidance(6, 5, width=4, top_k=0.7))
    tokens, guide = torch.randn(1, 11, 6), torch.randn(1, 7, 5)

    def non_local(layer, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        query, key, value = np.split(linear(layer.project, x), 3, axis=1)
        cosines = [[q @ k / np.sqrt(q @ q * (k @ k)) for k in key.T] for q in query.T]
        return value, softmax(2 * np.array(cosines))

    x = tokens[0].numpy()
    (value, own), (_, other) = non_local(tag.host, x), non_local(tag.guide, guide[0].numpy())
    query, key, mix = np.split(linear(tag.attention, 4 * np.vstack([own, other])), 3, axis=1)
    weights = 1 / (1 + np.exp(-softmax(query @ key.T / 2) @ mix))
    weights[range(8), weights.argmin(1)] = 0
    affinity = weights[:4] * own + weights[4:] * other
    expected = x + abs(x).mean() * (affinity @ value.T).T @ tag.gate.numpy()
    np.testing.assert_allclose(tag(tokens, guide)[0], expected, atol=1e-5)


def test_eq_10_top_k():
    assert keep_top(torch.tensor([[3.0, 1, 4, 2]]), 0.5).tolist() == [[3, 0, 4, 0]]


def test_eq_12_starts_as_the_identity():
    tokens = torch.randn(1, 9, 6)
    assert torch.equal(AffinityGuidance(6, 5, 4, 0.7)(tokens, torch.randn(1, 3, 5)), tokens)


def test_eq_13_14_confidence():
    probabilities = torch.tensor([0.1, 0.1, 0.5, 0.9, 0.9, 1.0]).view(1, 1, 1, 6)
    bits = -(0.9 * math.log2(0.9) + 0.1 * math.log2(0.1))
    # The third and fourth pixels touch the edge, and count 1 + 2 times.
    expected = [1 - bits / 3, 1 - bits / 3, 0, 1 - bits, 1 - bits / 3, 1]
    got = prototypes.confidence(probabilities.logit(1e-7), edge_weight=2)
    assert got.flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_eq_15_16_prototypes():
    feature = torch.tensor([[1.0, 3, 10, 20], [2, 4, 0, 8]]).view(1, 2, 1, 4)
    weights = torch.tensor([[1, 1, 0, 0], [0, 0, 0.75, 0.25]]).view(1, 2, 1, 4)
    assert prototypes.prototypes(feature, weights).tolist() == [[[2, 3], [12.5, 2]]]


def test_eq_17_to_22_variational_fusion():
    fusion, views = randomised(VariationalFusion(5)), torch.randn(2, 1, 2, 5)
    fused, divergence = fusion(views, generator())

    sigma = (fusion.log_variance(views) + fusion.INITIAL_LOG_VARIANCE).exp().sqrt()
    posterior = Normal(views + fusion.mean(views), sigma)
    z = posterior.mean + torch.randn(views.shape, generator=generator()) * sigma
    scores = torch.exp(-fusion.temperature * fusion.weight_log_variance(z).exp())
    torch.testing.assert_close(fused, (scores[0] * z[0] + scores[1] * z[1]) / scores.sum(0))
    torch.testing.assert_close(divergence, kl_divergence(posterior, Normal(0, 1)).mean(-1).sum(0))


@pytest.mark.parametrize("confident", [True, False])
def test_eq_23_24_metric_consistency(confident):
    config = Config(variational=False, confidence=confident)
    views = [View(torch.randn(1, 4, 5, 6), 3 * torch.randn(1, 1, 5, 6)) for _ in range(2)]
    losses = prototypes.calibration_losses(*views, None, config, generator())

    pixels = [view.feature[0].flatten(1).T for view in views]
    labels = [(view.logits.flatten() > 0).long() for view in views]
    phi = prototypes.confidence(views[1].logits, 1.0).flatten()
    weights = [torch.ones(30), phi if confident else torch.ones(30)]
    each = list(zip(pixels, labels, weights, strict=True))
    centres = [sum(w[y == m] @ x[y == m] / w[y == m].sum() for x, y, w in each) for m in (0, 1)]
    for name, (x, y, w) in zip(("prototype", "prototype_rec"), each, strict=True):
        cosines = torch.stack([F.cosine_similarity(x, centre[None]) for centre in centres], 1)
        errors = F.cross_entropy(cosines / config.temperature, y, reduction="none")
        torch.testing.assert_close(losses[name], w @ errors / w.sum())


@pytest.mark.parametrize("logit", [-9.0, 9.0])
def test_eq_24_an_empty_class_gives_no_loss_and_no_nan(logit):
    view = View(torch.randn(1, 4, 5, 6, requires_grad=True), torch.full((1, 1, 5, 6), logit))
    losses = prototypes.calibration_losses(view, view, VariationalFusion(4), Config(), generator())
    sum(losses.values()).backward()
    assert losses["prototype"] == losses["prototype_rec"] == 0
    assert view.feature.grad.isfinite().all()


def test_structure_loss():
    logits, mask = torch.randn(1, 1, 40, 40), (torch.rand(1, 1, 40, 40) > 0.7).float()
    p, y = logits.sigmoid().numpy()[0, 0], mask.numpy()[0, 0]
    local = np.lib.stride_tricks.sliding_window_view(np.pad(y, 15), (31, 31)).mean((2, 3))
    w = 1 + 5 * abs(local - y)
    entropy = np.average(-np.log(np.where(y, p, 1 - p)), weights=w)
    iou = ((w * p * y).sum() + 1) / ((w * (p + y - p * y)).sum() + 1)
    assert structure_loss(logits, mask).item() == pytest.approx(entropy + 1 - iou, rel=1e-5)


def first_losses(model, image, **changes):
    result = Adapter(model, config=Config.paper(**changes)).run(image, iters=1)
    return {name: steps.item() for name, steps in result.losses.items()}


def test_eq_25_weighs_its_terms_and_omits_the_decoders(model, noisy):
    plain = first_losses(model, noisy[:1])
    weighted = first_losses(model, noisy[:1], hrr_weight=2, kl_weight=3, prototype_weight=5)
    factors = {"hrr": 2, "kl": 3, "prototype": 5, "prototype_rec": 5}
    assert weighted == pytest.approx({name: factors[name] * plain[name] for name in plain}, 1e-2)
    assert plain.keys() == factors.keys()


def test_algorithm_1_lowers_its_loss(model, noisy):
    """At the paper's rate this mask collapses, after which the losses say nothing."""
    result = Adapter(model, config=Config.paper(learning_rate=1e-4)).run(noisy[:1], iters=12)
    assert result.status == "adapted"
    losses = result.losses
    for name in ("hrr", "kl", "prototype"):
        assert losses[name][0, -3:].mean() < losses[name][0, :3].mean(), name


@pytest.mark.parametrize(
    "change",
    [
        *({name: False} for name in ("spatial", "low_frequency", "high_frequency", "affinity")),
        *({name: False} for name in ("prototypes", "confidence", "variational")),
        *({"mask_pattern": pattern} for pattern in PATTERNS[1:]),
    ],
    ids=str,
)
def test_every_switch_reaches_the_mask(model, noisy, change):
    full, changed = (
        Adapter(model, config=Config.paper(precision="float32", **fields))(noisy[:1], iters=3)
        for fields in ({}, change)
    )
    assert not torch.equal(full, changed)


def test_with_every_part_off_nothing_moves(model, noisy):
    parts = ("spatial", "low_frequency", "high_frequency", "affinity", "prototypes")
    config = Config.paper(precision="float32", **dict.fromkeys(parts, False))
    torch.testing.assert_close(Adapter(model, config=config)(noisy, 2), model(noisy).sigmoid())
