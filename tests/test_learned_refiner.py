"""The learned refiner: crops, deference to the detector, the weights file and the recipe."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from test_refinement import disc, iou, painted

import camotta
from camotta import Adapter, Config, refine
from camotta.imaging.filters import gaussian_blur
from camotta.imaging.pictures import Picture
from camotta.imaging.summaries import summarise
from camotta.refinement import weights
from camotta.refinement.crops import select_object_windows
from camotta.refinement.deference import defer_to_detector
from camotta.refinement.domain import DomainDetector, compute_descriptors
from camotta.refinement.network import arrange_tokens, compare_local_prototypes, flatten_tokens

RECIPES = Path(__file__).parents[1] / "recipes"
CPU = torch.device("cpu")


def select_windows(*discs):
    mask = sum(disc(*arguments, side=512) for arguments in discs)
    (summary,) = summarise(mask[None, None] - 0.5)
    return select_object_windows(Picture(torch.zeros(1, 3, 512, 512)), summary)


def contains_disc(window, x, y, radius):
    mask = disc(x, y, radius, side=512)
    return window.part(mask).sum() == mask.sum()


def test_distant_objects_get_a_crop_each_in_order_of_area():
    small, large = (430, 420, 25), (80, 90, 40)
    first, second = select_windows(small, large)
    assert contains_disc(first, *large) and contains_disc(second, *small)
    assert max(*first.extent, *second.extent) < 160


def test_neighboring_objects_share_a_crop():
    discs = (200, 250, 50), (310, 250, 35)
    (window,) = select_windows(*discs)
    assert all(contains_disc(window, *arguments) for arguments in discs)


def test_stray_fragment_does_not_widen_the_crop():
    assert select_windows((100, 100, 50), (480, 480, 5)) == select_windows((100, 100, 50))


@pytest.mark.parametrize("position", [0, 255, 511])
def test_single_pixel_gets_a_crop(position):
    (window,) = select_windows((position, position, 0))
    assert contains_disc(window, position, position, 0)


def test_flatten_tokens_inverts_arrange_tokens():
    tokens = torch.arange(2 * 9 * 12.0).view(2, 9, 12)
    maps = arrange_tokens(tokens, 2)
    assert maps.shape == (2, 3, 6, 6)
    assert torch.equal(maps[0, :, 0, 2], tokens[0, 1, :3])
    assert torch.equal(flatten_tokens(maps, 2), tokens)


@pytest.mark.parametrize("contrast", [1, -1])
def test_local_prototypes_find_the_edge_beside_a_displaced_mask(contrast):
    columns = torch.arange(16).expand(1, 1, 16, 16)
    scores = compare_local_prototypes(contrast * (columns < 7).float(), 20.0 * (columns < 9) - 10)
    assert torch.equal((scores > 0)[..., 5:11], (columns < 7)[..., 5:11])


def test_domain_detector_gives_no_weight_to_images_outside_the_subspace():
    generator = torch.Generator().manual_seed(0)
    basis, other_basis = torch.randn(2, 20, 4 * 384, generator=generator)

    def draw_levels(directions, count):
        levels = torch.randn(count, 20, generator=generator) @ directions
        return (levels + torch.randn(levels.shape, generator=generator)).view(count, 1, 4, 384)

    detector = DomainDetector()
    detector.fit(*(compute_descriptors(draw_levels(basis, 300)) for _ in range(2)))
    background = torch.full((100, 1, 4, 4), -1.0)
    assert detector(draw_levels(basis, 100), background).mean() > 0.85
    assert not detector(draw_levels(other_basis, 100), background).any()
    assert not detector(draw_levels(basis, 100), -background).any()


def test_object_that_the_detector_left_out_stays_background():
    found, omitted = (12 * disc(x, 56, 15)[None, None] - 6 for x in (28, 84))
    logits = defer_to_detector(found.maximum(omitted), found, torch.ones(1, 1))
    assert torch.equal(logits > 0, found > 0)


@pytest.mark.parametrize(("domain_weight", "is_kept"), [(0, True), (0.7, True), (1, False)])
def test_rejected_object_is_kept_outside_the_training_domain(domain_weight, is_kept):
    base_logits = 8 * disc(56, 56, 10)[None, None] - 6
    rejection = torch.full_like(base_logits, -9)
    logits = defer_to_detector(rejection, base_logits, torch.full((1, 1), float(domain_weight)))
    assert torch.equal(logits > 0, (base_logits > 0) & is_kept)


def test_forced_logits_are_kept():
    base_logits = 60 * disc(56, 56, 20)[None, None] - 30
    logits = defer_to_detector(-base_logits / 6, base_logits, torch.ones(1, 1))
    assert torch.equal(logits > 0, base_logits > 0)


def test_boundary_of_a_small_object_has_the_resolution_of_its_crop(guide_weights):
    truth = disc(400, 500, 40, side=896)
    coarse_mask = gaussian_blur(truth[None, None, 8::16, 8::16], 1).clamp(0, 1)
    image = painted(truth)
    assert iou(refine(image, coarse_mask, 0), truth) < 0.85
    assert iou(refine(image, coarse_mask), truth) > 0.93


def test_weights_file_gives_the_same_mask_and_another_name(guide_weights, model, folder):
    image, path = folder / "Imgs/1.png", folder / "refiner.safetensors"
    weights.save_network(weights.load_network("cod", CPU), path)
    shipped, from_file, rules = (
        Adapter(model, config=Config(refiner=refiner)).run(image, 2)
        for refiner in ("cod", path, "unrestricted")
    )
    assert shipped.status == "adapted"
    assert torch.equal(from_file.mask, shipped.mask)
    assert not torch.equal(rules.mask, shipped.mask)
    names = [result.refiner.split()[0] for result in (shipped, from_file, rules)]
    assert names == ["cod", "file", "unrestricted"]


def test_unrestricted_refiner_reads_no_trained_weights(guide_weights, model, folder, monkeypatch):
    monkeypatch.setattr(weights, "_SHIPPED_PATH", folder / "missing.safetensors")
    image = folder / "Imgs/1.png"
    assert Adapter(model, config=Config(refiner="unrestricted")).run(image, 2).status == "adapted"
    with pytest.raises(FileNotFoundError):
        Adapter(model)(image, 2)


@pytest.mark.parametrize(
    ("refiner", "error", "message"),
    [
        ("COD", FileNotFoundError, "'cod', 'unrestricted' or a file.*got 'COD'"),
        (__file__, ValueError, "train_refiner"),
        (Path(camotta.__file__).parent / "weights/sfnet.safetensors", ValueError, "train_refiner"),
        (None, ValueError, r"Config\(refiner=\) must be"),
    ],
    ids=["unknown name", "not safetensors", "other weights", "None"],
)
@pytest.mark.parametrize("radius", [0, 20], ids=["empty mask", "object"])
def test_invalid_refiner_raises_an_error(guide_weights, refiner, error, message, radius):
    mask = disc(50, 50, radius) * bool(radius)
    with pytest.raises(error, match=message):
        refine(painted(mask), mask, config=Config(refiner=refiner))


def test_predict_rejects_a_directory_of_other_refiner_weights(guide_weights, model, folder):
    path, network = folder / "refiner.safetensors", weights.RefinerNetwork()
    adapter = Adapter(model, config=Config(refiner=path))
    weights.save_network(network, path)
    camotta.predict(adapter, folder / "Imgs/0.png", folder / "out", 1)
    network.decoder.head.bias.data += 1
    weights.save_network(network, path)
    with pytest.raises(ValueError, match="refiner"):
        camotta.predict(adapter, folder / "Imgs", folder / "out", 1)


def test_recipe_resumes_to_the_weights_of_an_uninterrupted_run(guide_weights, folder, monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    monkeypatch.setattr("refiner_training.cache.GRID_SIDE", 10)
    monkeypatch.setattr("refiner_training.cache.VIEW_SIDE", 160)
    monkeypatch.setattr("refiner_training.detectors._EPOCH_COUNT", 1)
    monkeypatch.setattr("refiner_training.optimization._CHECKPOINT_INTERVAL", 1)
    from refiner_training.objective import RefinerObjective

    def run_recipe(name):
        options = ["-o", folder / name, "--work", folder / "work", "--steps", 3, "--batch-size", 2]
        monkeypatch.setattr(sys, "argv", ["train_refiner", *map(str, [folder, *options])])
        runpy.run_path(str(RECIPES / "train_refiner.py"), run_name="__main__")
        return weights.load_network(str(folder / name), CPU).state_dict()

    expected_weights = run_recipe("uninterrupted")
    assert expected_weights["decoder.head.weight"].any()
    (folder / "work/checkpoint.pt").unlink()
    steps, forward = [], RefinerObjective.forward

    def interrupt_once(objective, batch, step):
        steps.append(step)
        if steps == [0, 1, 2]:
            raise KeyboardInterrupt
        return forward(objective, batch, step)

    monkeypatch.setattr(RefinerObjective, "forward", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_recipe("resumed")
    torch.testing.assert_close(run_recipe("resumed"), expected_weights, atol=0, rtol=0)
    assert steps == [0, 1, 2, 2]
    mask = refine(
        folder / "Imgs/0.png", folder / "GT/0.png", config=Config(refiner=folder / "resumed")
    )
    assert mask.isfinite().all()
