"""Which changes make a model another one, and what an adapter file keeps."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import safetensors.torch
import torch
from networks import Tiny, Wrapped, snapshot
from torch import nn

from camotta import Adapter, Host, SFNet
from camotta.files import write_tensors
from camotta.storage.identity import Fingerprint, Identity

pytestmark = pytest.mark.usefixtures("unguided")


def stored(model, host=None):
    fingerprint = Identity(model, host or Host()).fingerprint
    return Fingerprint.parse(json.loads(json.dumps(vars(fingerprint))))


def one_step(model):
    optimiser = torch.optim.Adam(model.parameters(), 1e-5)
    model(torch.rand(2, 3, 32, 32)).mean().backward()
    optimiser.step()


class Mirrored(Tiny):
    def forward(self, image):
        return super().forward(image).flip(-1)


CHANGES = {
    "one small step": (one_step, "holds other weights"),
    "statistics": (lambda m: m.train()(torch.rand(2, 3, 32, 32)), "running_mean"),
    "turned kernel": (lambda m: (w := m.decoder[0].weight.data).copy_(w.flip(-1)), "decoder.0"),
    "ReLU6": (lambda m: m.decoder.__setitem__(2, nn.ReLU6()), "ReLU6, not a ReLU"),
    "no activation": (lambda m: m.decoder.__setitem__(2, nn.Identity()), "same weights"),
    "padding": (lambda m: setattr(m.decoder[0], "padding_mode", "reflect"), "same weights"),
    "epsilon": (lambda m: setattr(m.stages[0][1], "eps", 1e-3), "same weights"),
    "forward": (lambda m: setattr(m, "__class__", Mirrored), "same weights"),
    "hook": (lambda m: m.head.register_forward_hook(lambda *a: a[2] * 1.01), "same weights"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named(model, name):
    torch.manual_seed(0)
    before, (change, words) = stored(model), CHANGES[name]
    change(model)
    assert words in Identity(model).difference(before)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_is_the_same_model_but_hides_no_new_forward(dtype, seed):
    torch.manual_seed(seed)
    model = Tiny()
    cast = copy.deepcopy(model).to(dtype)
    assert Identity(model).difference(stored(cast)) is None
    before = stored(model)
    assert Identity(cast).difference(before) is None
    assert Identity(cast.float()).difference(before) is None
    cast.head.register_forward_hook(lambda *arguments: -arguments[2])
    assert Identity(cast).difference(before)


def test_weights_from_a_half_precision_file_may_be_cast_but_not_tuned(model):
    for parameter in model.parameters():
        parameter.data = parameter.half().float()
    before = stored(model)
    assert Identity(copy.deepcopy(model).half()).difference(before) is None
    one_step(model)
    assert "other weights" in Identity(model).difference(before)


def test_rounding_wrappers_and_dropout_make_no_other_model(model):
    noisy = Wrapped(model, lambda y: y + torch.rand_like(y))
    before, state = stored(noisy), snapshot(noisy.train())
    assert Identity(noisy).difference(before) is None
    assert snapshot(noisy) == state
    before = stored(model)
    for parameter in model.parameters():
        parameter.data = parameter.nextafter(torch.ones(()))
    model.decoder = nn.DataParallel(model.decoder.to(memory_format=torch.channels_last))
    assert Identity(model).difference(before) is None


def test_prompted_and_fixed_size_models_are_probed(model):
    model = Wrapped(model, lambda y, box, depth: y.view(1, 1, 40, 40) * depth[:, :1] + box[0, 2])
    host = Host(size=40, prompts={"box": "box", "depth": "image"})
    before = stored(model, host)
    assert Identity(model, host).difference(before) is None
    model.inner.__class__ = Mirrored
    assert "same weights" in Identity(model, host).difference(before)


def test_a_fit_outlives_a_change_in_what_forward_captures(model):
    shift = torch.zeros(())
    host = Host(forward=lambda model, image: model(image) + shift)
    before = stored(model, host)
    shift += 1
    assert Identity(model, host).difference(before) is None


def test_a_fit_is_refused_or_set_aside_after_a_light_tuning(model, folder, noisy):
    adapter = Adapter(model).fit(folder, steps=4)
    adapter.save(folder / "adapter")
    one_step(model)
    with pytest.raises(ValueError, match="other weights"):
        Adapter.load(folder / "adapter", model)
    with pytest.warns(UserWarning, match="fit is not used"):
        adapter(noisy, 0)


def test_bound_inputs_are_kept_but_for_pictures(model, noisy, tmp_path):
    def finish(y, box, scale, range_, picture=0):
        return (y * scale + box.sum() / 99 + picture).clamp(*range_)

    inputs = {"box": [4, 4, 30, 40], "scale": torch.tensor([0.5]), "range_": (-2, 3)}
    host = Host(activation="logits", prompts={"box": "box"}, inputs=inputs)
    adapter = Adapter(model := Wrapped(model, finish), host)
    adapter.save(path := tmp_path / "adapter")
    loaded = Adapter.load(path, model)
    assert loaded.host.inputs["range_"] == (-2, 3)
    assert torch.equal(loaded(noisy, 0), adapter(noisy, 0))

    host = replace(host, inputs=inputs | {"picture": torch.ones(64, 64)})
    Adapter(model, host).save(path)
    with pytest.raises(ValueError, match=r"inputs=\{'picture'"):
        Adapter.load(path, model)
    assert Adapter.load(path, model, host).host.inputs["picture"].sum() == 64 * 64


def test_any_wrong_file_is_named(model, tmp_path):
    path = tmp_path / "sfnet.safetensors"
    headers = ["[]", "{}", '{"format_version": "x"}', '{"format_version": 1, "sfnet": 3}']
    headers += ['{"format_version": 2, "needs_forward": false}']
    writers = [partial(safetensors.torch.save_file, {}, path, {"camotta": h}) for h in headers]
    writers += [partial(torch.save, model.state_dict(), path)]
    writers += [partial(write_tensors, path, model.state_dict(), {})]
    for write in writers:
        write()
        with pytest.raises(ValueError, match=r"sfnet.safetensors is damaged, or was not written"):
            Adapter.load(path, model)
        with pytest.raises(ValueError, match=r"sfnet.safetensors is damaged, or was not written"):
            SFNet.from_pretrained(tmp_path)
    with pytest.raises(IsADirectoryError, match=r"Adapter\.save"):
        Adapter.load(tmp_path, model)


def test_a_flipped_bit_is_found(model, tmp_path):
    Adapter(model, Host(inputs={"scale": torch.ones(3)})).save(path := tmp_path / "adapter")
    path.write_bytes(path.read_bytes()[:-1] + b"\x3e")
    with pytest.raises(ValueError, match="checksum"):
        Adapter.load(path, model)
