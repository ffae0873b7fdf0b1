"""Fitting, saving and loading."""

import json
import os

import pytest
import safetensors.torch
import torch
from networks import Tiny, Wrapped, snapshot, to_input
from torch.utils.data import DataLoader, Dataset, TensorDataset

from camotta import Adapter, Config, Host
from camotta.hosts.normalisation import IMAGENET
from camotta.imaging.degradations import Degradation

pytestmark = pytest.mark.usefixtures("unguided")


@pytest.fixture
def fitted(model, scenes):
    return Adapter(model, Host(size=64), seed=3).fit(to_input(scenes[0]), steps=5)


def test_fit_brings_degraded_masks_closer_to_clean_ones(model, scenes):
    clean = to_input(scenes[0])
    blurred = to_input(Degradation("blur:3")(scenes[0]))
    config = Config(flip=False, zoom=False)
    state, target = snapshot(model), model(clean).sigmoid()
    plain = Adapter(model, config=config)(blurred, iters=1)
    after = Adapter(model, config=config).fit(clean, steps=100)(blurred, iters=1)
    assert (after - target).abs().mean() < (plain - target).abs().mean()
    assert snapshot(model) == state


def test_every_form_of_data_gives_the_same_fit(model, folder, noisy):
    def mask(*data):
        return Adapter(model).fit(*data, steps=3)(noisy, iters=1)

    images, masks = (sorted((folder / name).iterdir()) for name in ("Imgs", "GT"))
    unlabelled, labelled = mask(images), mask(images, masks)
    assert not torch.equal(unlabelled, labelled)
    assert torch.equal(mask(folder), unlabelled)
    assert torch.equal(mask(str(folder / "Imgs"), folder / "GT"), labelled)
    assert torch.equal(mask(list(zip(images, masks, strict=True))), labelled)


class Dicts(Dataset):
    """It has no end but its length."""

    def __init__(self, images, masks):
        self.images, self.masks, self.reads = images, masks, 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.reads += 1
        image, mask = self.images[index % len(self)], self.masks[index % len(self)]
        return {"label": 3, "image": image, "mask": mask, "name": f"{index}.jpg"}


@pytest.fixture
def learned(model, monkeypatch):
    """The references that a fit would take its steps on."""

    def stop(method, student, call, references, *_, **__):
        raise InterruptedError(references)

    def learned(*data, seed=0, steps=8):
        with pytest.raises(InterruptedError) as caught:
            Adapter(model, seed=seed).fit(*data, steps=steps)
        return caught.value.args[0]

    monkeypatch.setattr("camotta.training.fitting.replayed", stop)
    return learned


def test_data_sets_and_loaders_give_the_references_of_their_pairs(learned, scenes):
    def held(references):
        return sorted(each.numpy().tobytes() for each in references)

    images, masks = to_input((255 * scenes[0]).round() / 255), scenes[1]
    expected, dicts = learned(images, masks), Dicts(images, masks)
    assert expected.shape[1] == 4
    assert torch.equal(learned(dicts), expected)
    assert torch.equal(learned(TensorDataset(images, torch.arange(8))), expected[:, :3])
    for data in (dicts, TensorDataset(images, masks)):
        for size in (None, 3):
            assert held(learned(DataLoader(data, size))) == held(expected)
    some = DataLoader(dicts, 2, sampler=[1, 4])
    assert held(learned(some)) == held(learned(images[[1, 4]], masks[[1, 4]]))
    with pytest.raises(TypeError, match="masks itself"):
        Adapter(Tiny()).fit(some, masks)
    with pytest.raises(TypeError, match=r"\.dataset"):
        Adapter(Tiny()).fit(DataLoader(dicts, 2, collate_fn=list))


def test_a_loader_is_shuffled_by_the_seed_and_read_no_further_than_needed(learned, scenes):
    dicts = Dicts((255 * scenes[0]).byte(), scenes[1])
    loader, state = DataLoader(dicts, 2, shuffle=True), torch.get_rng_state()
    first = learned(loader, steps=4)
    assert dicts.reads == 4 and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(learned(loader, steps=4), first)
    assert not torch.equal(learned(loader, steps=4, seed=1), first)


def test_a_fit_on_a_loader_is_used(model, scenes):
    adapter = Adapter(model).fit(DataLoader(TensorDataset(to_input(scenes[0])), 4), steps=2)
    assert adapter.fitted.offsets["host.stages.0.1.weight"].any()


@pytest.mark.filterwarnings("ignore:Every image")
def test_a_faint_tensor_is_read_like_the_others(model, scenes):
    wide = (scenes[0][:1] - scenes[0][:1].min()) / (scenes[0][:1].max() - scenes[0][:1].min())
    images = to_input(torch.cat([0.5 + scenes[0][:2] / 8, 0.999 * wide]))
    guessed, told = (
        Adapter(model, host).fit(images, steps=3).fitted.offsets
        for host in (None, Host(mean=IMAGENET.mean, std=IMAGENET.std))
    )
    torch.testing.assert_close(guessed, told)


def test_fit_refuses_bad_data(model, folder):
    (folder / "GT/3.png").unlink()
    with pytest.raises(ValueError, match=r"no mask, such as .*3\.png"):
        Adapter(model).fit(folder, folder)
    with pytest.raises(ValueError, match="at least one image"):
        Adapter(model).fit([])
    with pytest.raises(FileNotFoundError, match="no folder"):
        Adapter(model).fit(folder / "absent")


def test_fit_warns_if_no_photo_is_clean(model, noisy):
    with pytest.warns(UserWarning, match="noisy or blurred"):
        Adapter(model).fit(noisy, steps=1)


def test_a_fit_is_set_aside_when_the_weights_change(fitted, model, noisy):
    model.head.weight.data.mul_(2)
    with pytest.warns(UserWarning, match="head.weight"):
        mask = fitted(noisy, iters=2)
    assert torch.equal(mask, Adapter(model, seed=3)(noisy, iters=2))


def test_round_trip(fitted, model, noisy, tmp_path):
    fitted.save(tmp_path / "adapter")
    loaded = Adapter.load(tmp_path / "adapter", torch.nn.DataParallel(model))
    assert (loaded.host, loaded.config, loaded.seed) == (fitted.host, fitted.config, 3)
    assert torch.equal(loaded(noisy, iters=2), fitted(noisy, iters=2))
    assert not torch.equal(loaded(noisy, iters=2), Adapter(model, seed=3)(noisy, iters=2))


def test_the_file_holds_none_of_the_models_weights(fitted, model, tmp_path):
    fitted.save(tmp_path / "adapter")
    stored = safetensors.torch.load_file(tmp_path / "adapter")
    weights = {f"host.{name}": p for name, p in model.named_parameters()}
    changes = {name: value for name, value in stored.items() if name.startswith("host.")}
    assert changes
    assert all(v.ndim == 1 and not v.allclose(weights[name]) for name, v in changes.items())


def test_another_model_is_refused_by_name(fitted, model, tmp_path):
    fitted.save(path := tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"for a Tiny .* this Wrapped: .*'stages.0.0.weight'"):
        Adapter.load(path, Wrapped(model, None))
    with pytest.raises(ValueError, match="other weights"):
        Adapter.load(path, Tiny())
    assert Adapter.load(path, model.half()).fitted


def test_a_forward_must_be_given_again(model, tmp_path):
    host = Host(forward=lambda model, image: [model(image)], output=(0,))
    Adapter(model, host).save(tmp_path / "adapter")
    with pytest.raises(ValueError, match="host="):
        Adapter.load(tmp_path / "adapter", model)
    assert Adapter.load(tmp_path / "adapter", model, host).host == host


def test_damaged_foreign_and_newer_files(fitted, model, tmp_path):
    fitted.save(path := tmp_path / "adapter")
    for content in (path.read_bytes()[:-99], b"", safetensors.torch.save({"x": torch.ones(1)})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or was not written"):
            Adapter.load(path, model)
    path.write_bytes(safetensors.torch.save({}, {"camotta": json.dumps({"format_version": 99})}))
    with pytest.raises(ValueError, match="format version 99"):
        Adapter.load(path, model)


def test_a_failed_save_keeps_the_old_file(fitted, tmp_path, monkeypatch):
    (path := tmp_path / "adapter").write_bytes(b"old")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fitted.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"
