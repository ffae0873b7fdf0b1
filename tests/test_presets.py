"""Presets, and prompts that follow the image."""

import numpy as np
import pytest
import torch
from lookalikes import BOX, LOOKALIKES, MEAN, STD, gamma_copy, lookalike, maps, named
from networks import Tiny, snapshot, to_input
from published import PUBLISHED
from test_hosts import build
from torchvision.transforms.functional import to_pil_image

import camotta
from camotta import Adapter, Config, Host, HostError, adapt
from camotta.engine.trainer import Trainer
from camotta.hosts import presets, probe, prompts
from camotta.hosts.normalisation import IMAGENET, UNIT
from camotta.imaging.degradations import Degradation
from camotta.imaging.pictures import Picture
from camotta.imaging.windows import Window

SMALL = Host(size=64)


@pytest.fixture
def photo(scenes):
    return to_pil_image(Degradation("noise:2")(scenes[0][:1])[0].mul(255).round().byte())


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_detector_is_recognised_as_itself_alone(name, monkeypatch):
    real = PUBLISHED[name]
    expected = real.preset and (real.preset, getattr(camotta.hosts, real.preset)())
    models = [real.skeleton(class_name) for class_name in real.classes.split()]
    # The first match wins, so a second one shows only in the other order.
    for order in (list, reversed):
        monkeypatch.setattr(presets, "_SIGNATURES", dict(order(presets._SIGNATURES.items())))
        assert [presets.recognise(model) for model in models] == [expected] * len(models)


def test_every_signature_has_a_published_detector_and_a_lookalike():
    names = {preset.__name__ for preset in presets._SIGNATURES}
    assert names == {real.preset for real in PUBLISHED.values()} - {None} == set(LOOKALIKES)
    assert all(presets.recognise(lookalike(name).model)[0] == name for name in names)


def test_a_name_alone_is_not_enough():
    assert presets.recognise(named("Network", Tiny.forward, "resnet RS3")) is None


def test_an_edited_model_does_not_get_the_originals_map(noisy):
    model = lookalike("sinet_v2").model
    type(model).forward = lambda self, image: maps(self, image, 5)
    with pytest.raises(HostError, match="several maps"):
        adapt(model, noisy)
    type(model).forward = Tiny.forward
    torch.testing.assert_close(adapt(model, noisy, iters=0), model(noisy).sigmoid())


def test_what_the_user_says_wins(noisy):
    model = lookalike("camoformer").model
    host = Host(mean=IMAGENET.mean, std=IMAGENET.std, output=2)
    assert (Adapter(model, host).host.channels, Adapter(model, host).host.size) == (
        "rgb",
        (384,) * 2,
    )
    torch.testing.assert_close(adapt(model, noisy, 0, host=host), model(noisy)[2].sigmoid())


def test_camoformer_gets_bgr_with_its_own_statistics(photo):
    model, own, _ = lookalike("camoformer")
    bgr = (np.asarray(photo)[..., ::-1] - [124.55, 118.90, 102.94]) / [56.77, 55.97, 57.50]
    image = torch.tensor(bgr).permute(2, 0, 1)[None].float()
    torch.testing.assert_close(adapt(model, photo, 0, host=SMALL), own(image))
    seen = Adapter(model).run(image, 0).image[0].movedim(0, -1)
    np.testing.assert_allclose(255 * seen, np.asarray(photo), atol=1e-3)


@pytest.mark.parametrize(("darkest", "brightest"), [(1, 60), (150, 255), (0, 60)])
def test_dual_sam_gets_the_gamma_copy_of_each_photo(darkest, brightest):
    # Unequal channels tell the weights of grey apart, and unequal photos tell whose mean is taken.
    ramp = torch.linspace(0, 1, 64).expand(64, 64) ** torch.tensor([0.3, 1, 4]).view(3, 1, 1)
    levels = (darkest + (brightest - darkest) * torch.stack([ramp, ramp.flip(0) / 2])).round()
    seen = []

    def model(image, gamma_image, *_):
        seen.extend(STD * x + MEAN for x in (image, gamma_image))
        return [[torch.zeros(2, 8, 64, 64)]]

    camotta.hosts.dual_sam().forward(model, (levels - MEAN) / STD)
    # Its own copies are rounded to 8 bits.
    torch.testing.assert_close(seen, [levels, gamma_copy(levels).round()], atol=0.51, rtol=0)


@pytest.mark.parametrize(("convention", "cause"), [(UNIT, r"in \[0, 1\]"), (IMAGENET, "ImageNet")])
def test_a_tensor_of_another_convention_is_named(noisy, convention, cause):
    with pytest.raises(HostError, match=f"{cause}.*BGR"):
        adapt(lookalike("camoformer").model, convention.apply(IMAGENET.undo(noisy)))


def test_a_faint_normalised_image_inside_the_unit_range_is_taken(model, scenes):
    faint = to_input((0.52 + 0.1 * scenes[0][:1]).mul(255).round() / 255)
    assert 0 < faint.min() < faint.max() < 1
    result = Adapter(model, Host(mean=IMAGENET.mean, std=IMAGENET.std)).run(faint, 1)
    torch.testing.assert_close(result.image, IMAGENET.undo(faint))


def test_missing_and_malformed_prompts(noisy):
    model, _, inputs = lookalike("dsam")
    cases = {
        "depth=...": {"box": BOX},
        "left, top, right, bottom": inputs | {"box": [1, 2, 3]},
        "not a width and height": inputs | {"box": [30, 30, 10, 10]},
        "3 entries for 2 images": inputs | {"box": BOX.repeat(3, 1)},
        "photo or a float tensor": inputs | {"depth": 3},
    }
    for message, given in cases.items():
        with pytest.raises(HostError, match=message):
            adapt(model, noisy, **given)


def test_spider_needs_a_task_and_reads_its_prompts_once(noisy):
    model, _, inputs = lookalike("spider")
    with pytest.raises(HostError, match="task="):
        adapt(model, noisy, **inputs | {"task": None})
    passes = []
    model.bkbone_prompt.decoder.register_forward_hook(lambda *_: passes.append(1))
    adapter = Adapter(model, camotta.hosts.spider(**inputs))
    first, count = adapter(noisy, 2), len(passes)
    adapter(noisy, 3)
    assert len(passes) == count
    other = {"filter_list": [-x for x in inputs["filter_list"]]}
    assert torch.equal(adapter(noisy, 2, **other), adapt(model, noisy, 2, **inputs | other))
    assert torch.equal(adapter(noisy, 2), first)


def test_a_box_is_in_the_photos_pixels_and_holds_in_every_view(photo):
    model, large = lookalike("sam").model, photo.resize((640, 320))
    mask = adapt(model, large, 2, host=SMALL, box=[80, 60, 240, 160])[0, 0] > 0.5
    expected = torch.zeros_like(mask)
    expected[60:160, 80:240] = True
    assert (mask & expected).sum() / (mask | expected).sum() > 0.8


@pytest.mark.parametrize("seed", range(8))
def test_every_kind_of_prompt_moves_with_the_picture(seed):
    top, left, side = np.random.default_rng(seed).integers([0, 0, 36], [12, 12, 52])
    window = Window((64, 64), slice(top, top + side), slice(left, left + side), seed % 2 == 1)
    mask = torch.zeros(1, 1, 64, 64)
    mask[..., 14:30, 16:34] = 1
    host = Host(prompts={"box": "box", "point": "points", "map": "mask"})
    inputs = {"box": torch.tensor([16.0, 14, 34, 30]), "point": torch.tensor([[25.0, 22]])}
    inputs["map"] = mask[..., ::2, ::2]
    moved = prompts.moved(prompts.Call(UNIT, inputs), host, window).inputs
    box = prompts.from_mask("box", Picture(mask).view(window))[0]
    assert (moved["box"] - box).abs().max() <= 1
    assert (moved["point"] - (box[:2] + box[2:]) / 2).abs().max() <= 1
    assert (2 * prompts.from_mask("box", moved["map"]) - box).abs().max() <= 2


def test_steps_are_shared_between_boxes_and_owe_them_nothing(noisy, monkeypatch):
    model, boxes = lookalike("sam").model, [[2, 2, 30, 30], [20, 20, 60, 60]]
    alone = Adapter(model)(noisy[:1], 2, box=boxes[1:])
    adapter = Adapter(model)
    adapter(noisy[:1], 2, box=boxes[:1])
    monkeypatch.delattr(Trainer, "step")
    assert torch.equal(adapter(noisy[[0, 0]], 2, box=boxes)[1:], alone)


@pytest.mark.filterwarnings("ignore:Every image")
def test_prompted_models_fit_train_evaluate_and_reload(folder, photo):
    model = lookalike("sam").model
    with pytest.raises(HostError, match="masks="):
        Adapter(model, SMALL).fit(folder, steps=2)
    camotta.train(model, folder, host=SMALL, recipe=camotta.Recipe(epochs=2, batch_size=4))
    adapter = Adapter(model, SMALL).fit(folder, folder, steps=3)
    adapter.save(folder / "adapter")
    loaded = Adapter.load(folder / "adapter", model)
    assert torch.equal(loaded(photo, 1, box=BOX), adapter(photo, 1, box=BOX))
    report = camotta.evaluate(model, folder, "clean", host=SMALL, metrics=["mae"])
    assert "prompted: box from the true mask" in str(report)


def test_recomputing_keeps_less_and_changes_nothing(noisy, monkeypatch):
    model = build("vit")
    masks = dict.fromkeys(["spatial", "low_frequency", "high_frequency", "affinity"], False)

    def run():
        kept, adapter = [], Adapter(model, config=Config(precision="float32", **masks))
        adapter(noisy[:1], 0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.nbytes) or x, lambda x: x
        ):
            return adapter(noisy[:1], 3), sum(kept)

    (plain, plain_bytes), state = run(), snapshot(model)
    monkeypatch.setattr(probe, "_MOST_KEPT_BYTES", 0)
    lean, lean_bytes = run()
    torch.testing.assert_close(lean, plain)
    assert lean_bytes < plain_bytes / 2
    assert snapshot(model) == state
