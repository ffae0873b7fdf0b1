"""SFNet's equations, backbones and files."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from networks import Tiny
from scipy import ndimage

import camotta
from camotta import SFNet
from camotta.models import decoder
from camotta.models.sfnet import FILE_NAME
from camotta.models.weights import load_checkpoint
from camotta.training.supervision import sfnet_loss

VIT = "test_vit.r160_in1k"


@pytest.fixture
def small():
    torch.manual_seed(0)
    return SFNet(VIT, size=64, width=8).eval()


@pytest.mark.parametrize("backbone", ["pvt_v2_b0", "resnet18", "res2net50_26w_4s", VIT])
def test_backbones_at_any_size(backbone):
    model = SFNet(backbone, width=8)
    for size in [(64, 64), (71, 45)]:
        assert model(torch.randn(2, 3, *size)).shape == (2, 1, *size)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("boundary", [False, True])
def test_each_row_of_table_2_learns_everywhere(attention, boundary, scenes):
    torch.manual_seed(0)
    model = SFNet("resnet10t", width=16, attention=attention, boundary=boundary)
    # On a map no wider than a dilation, batch norm cancels the bias before that convolution.
    image, mask = (F.interpolate(x[:1], 256) for x in scenes)
    sfnet_loss(model.maps(image), mask, every_stage=True).backward()
    # Of the backbone only the stem: timm starts each residual branch with a scale of zero.
    weights = dict(model.decoder.named_parameters(), stem=next(model.backbone.parameters()))
    slopes = {name: p.grad.abs().max().item() for name, p in weights.items()}
    # Rounding alone leaves about 1e-9 where the true gradient is zero.
    assert not {name: slope for name, slope in slopes.items() if not 2e-8 < slope < np.inf}
    names = " ".join(name for name, _ in model.decoder.named_parameters())
    assert ("attention" in names, "guidance" in names) == (attention, boundary)


def test_eq_1_to_7():
    torch.manual_seed(0)
    msda, x = decoder.MultiScaleDynamicAttention(8), torch.randn(2, 8, 9, 11)
    msda.scale_weights.data, msda.alpha.data = torch.tensor([0.2, -1, 3]), torch.tensor(0.3)
    mixed = sum(w * conv(x) for w, conv in zip(msda.scale_weights, msda.scales, strict=True))
    low = F.adaptive_avg_pool2d(mixed, 1)
    channel = mixed * msda.channel(low).sigmoid()
    cues = [channel.mean(1, True), channel.max(1, True).values, msda.detail(mixed - low)]
    spatial = channel * msda.spatial(torch.cat(cues, 1)).sigmoid()
    torch.testing.assert_close(msda(x), 0.3 * channel + 0.7 * spatial)


def test_eq_10_and_11():
    x = torch.randn(1, 1, 9, 12, generator=torch.Generator().manual_seed(0))
    amplitude = np.abs(np.fft.fft2(x.numpy(), norm="ortho"))
    expected = np.where(amplitude > amplitude.mean(), 1.5 * amplitude, amplitude)
    np.testing.assert_allclose(decoder.enhanced_amplitude(x, 0.5), expected, atol=1e-5)
    slopes = (ndimage.sobel(x[0, 0].numpy(), axis, mode="nearest") for axis in (0, 1))
    np.testing.assert_allclose(decoder.sobel_magnitude(x)[0, 0], np.hypot(*slopes), atol=1e-3)


def test_eq_17():
    mask = torch.zeros(1, 1, 64, 64)
    mask[..., 16:48, 16:48] = 1
    outline = F.max_pool2d(mask, 3, 1, 1) + F.max_pool2d(-mask, 3, 1, 1)
    right, edge = 60 * mask - 30, 60 * outline - 30
    assert sfnet_loss(decoder.Maps(right, right, edge, [-right]), mask) < 1e-4
    assert sfnet_loss(decoder.Maps(right, -right, edge, []), mask) == pytest.approx(1, abs=1e-3)
    unsure = decoder.Maps(right, right, 0 * edge, [])
    assert sfnet_loss(unsure, mask) == pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.filterwarnings("ignore:Overwriting")
def test_a_hijacked_registry_still_gives_timms_pvt():
    import timm

    def pvt_v2_b0(**_):
        raise AssertionError("this is another project's network")

    timm.models.register_model(pvt_v2_b0)
    try:
        network = SFNet("pvt_v2_b0").backbone.network
    finally:
        timm.models.register_model(timm.models.pvt_v2_b0)
    assert network.pretrained_cfg["hf_hub_id"] == "timm/pvt_v2_b0.in1k"


def test_a_saved_folder_keeps_weights_size_and_fit(small, folder, noisy):
    plain = camotta.adapt(small, noisy, 2)
    small.camotta_fit = camotta.Adapter(small, seed=3).fit(folder, steps=4).fitted
    small.save_pretrained(folder / "saved")
    loaded = SFNet.from_pretrained(folder / "saved")
    assert loaded.camotta_host.size == (64, 64)
    assert torch.equal(camotta.adapt(loaded, noisy, 2), camotta.adapt(small, noisy, 2))
    assert not torch.equal(camotta.adapt(loaded, noisy, 2), plain)


def test_a_hub_id_loads(small, tmp_path, monkeypatch):
    small.save_pretrained(tmp_path)
    repositories = {"lab/sfnet": tmp_path}
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda id_, file: repositories[id_] / file
    )
    assert SFNet.from_pretrained("lab/sfnet").settings == small.settings


def test_a_file_of_any_name_loads(small, tmp_path):
    small.save_pretrained(tmp_path)
    path = (tmp_path / FILE_NAME).rename(tmp_path / "mine.safetensors")
    torch.testing.assert_close(SFNet.from_pretrained(str(path)).state_dict(), small.state_dict())
    with pytest.raises(FileNotFoundError, match=r"no .*other\.safetensors\. Give"):
        SFNet.from_pretrained(str(tmp_path / "other.safetensors"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's cache, and a function that moves the small ViT's main branch to new weights."""
    repository = tmp_path / "hub" / f"models--timm--{VIT}"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(commit):
        for name in ("refs", f"snapshots/{commit}"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(commit)
        weights = SFNet(VIT, size=160, width=8).backbone.network.state_dict()
        safetensors.torch.save_file(weights, repository / f"snapshots/{commit}/model.safetensors")

    return publish


def test_a_saved_model_keeps_its_backbone_when_the_hubs_moves_on(hub, tmp_path):
    hub("a" * 40)
    (model := SFNet(VIT, pretrained=True, size=64, width=8)).save_pretrained(tmp_path)
    hub("b" * 40)
    assert SFNet(VIT, pretrained=True, size=64, width=8).backbone.revision == "b" * 40
    torch.testing.assert_close(SFNet.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_the_shipped_backbone_is_asked_for_by_its_commit(monkeypatch):
    asked = Mock(side_effect=OSError)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", asked)
    with pytest.raises(OSError, match="Hugging Face"):
        SFNet.from_pretrained()
    assert re.fullmatch("[0-9a-f]{40}", asked.call_args.kwargs["revision"])


def test_bad_folders_name_the_cause(small, tmp_path):
    with pytest.raises(FileNotFoundError, match="save_pretrained"):
        SFNet.from_pretrained(tmp_path)
    small.settings["width"] = 16
    small.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"does not fit.*another shape"):
        SFNet.from_pretrained(tmp_path)
    (tmp_path / FILE_NAME).write_bytes((tmp_path / FILE_NAME).read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        SFNet.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no backbone 'resnet19'"):
        SFNet("resnet19")


def test_no_network_at_first_use(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "camotta", "demo"]
    run = subprocess.run(command, env=offline, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    assert "Connect to the network once" in run.stderr
    assert "Traceback" not in run.stderr


def test_a_tuned_backbone_is_saved_and_the_hubs_is_not(shipped, tmp_path):
    shipped.save_pretrained(tmp_path)
    assert (tmp_path / FILE_NAME).stat().st_size < 20e6
    shipped.backbone.network.cls_token.data += 1e-4
    shipped.save_pretrained(tmp_path)
    loaded = SFNet.from_pretrained(tmp_path).backbone.network
    assert torch.equal(loaded.cls_token, shipped.backbone.network.cls_token)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("nested", [False, True])
def test_checkpoints_as_people_save_them(model, tmp_path, prefix, nested):
    weights = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    extras = {"best": np.float64(0.8), "args": argparse.Namespace(lr=1), "rng": torch.ones(3)}
    torch.save({"state": {"net": weights}, **extras} if nested else weights, tmp_path / "a.pth")
    safetensors.torch.save_file(weights, tmp_path / "a.safetensors")
    for name in ("a.pth", "a.safetensors"):
        load_checkpoint(fresh := Tiny(), tmp_path / name)
        torch.testing.assert_close(fresh.state_dict(), model.state_dict())


def test_bad_checkpoints_run_no_code_and_load_nothing(model, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights, path, fresh = model.state_dict(), tmp_path / "a.pth", Tiny()
    cases = {
        "could run code": {"model": weights, "extra": Payload()},
        "1 missing, such as 'head.bias'": {k: v for k, v in weights.items() if k != "head.bias"},
        "1 unknown": weights | {"extra": torch.ones(1)},
        "several sets": {"model": weights, "ema": weights},
        "no state dict": [1],
    }
    for message, content in cases.items():
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            load_checkpoint(fresh, path)
    torch.save(weights, path)
    for content in (path.read_bytes()[:-300], b"", json.dumps({}).encode()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged|no checkpoint"):
            load_checkpoint(fresh, path)
    assert not (tmp_path / "ran").exists()
    assert not torch.equal(fresh.head.weight, model.head.weight)


def test_the_sfnet_of_0_2_ships_unchanged(shipped):
    file = Path(camotta.__file__).parent / "weights/sfnet-1.safetensors"
    assert hashlib.sha256(file.read_bytes()).hexdigest().startswith("86f0a5d025b341ec")
    assert SFNet.from_pretrained("sfnet-1").camotta_fit.hrr == "hrr-1"
