"""What research scripts leave in a checkpoint beside the weights."""

import argparse
import collections
import datetime
import pathlib
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from networks import Tiny

from camotta.models.legacy_checkpoint import read_legacy_checkpoint
from camotta.models.weights import load_checkpoint

EXTRAS = {
    "scalars": [np.float16(1), np.int32(2), np.bool_(True), np.str_("best"), np.float64(0.1)],
    "arrays": [np.eye(3), np.zeros(0, np.uint8), np.array([{}, None]), np.random.get_state()],
    "paths": [pathlib.Path("runs/a"), pathlib.PureWindowsPath("D:/runs")],
    "options": [argparse.Namespace(out=pathlib.Path("a")), types.SimpleNamespace(rate=np.ones(2))],
    "times": [datetime.datetime.now(datetime.UTC), datetime.timedelta(3)],
    "logs": [collections.defaultdict(list, loss=[1.0]), collections.deque([1, 2], 5), range(3)],
    "version": torch.__version__,
}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("name", EXTRAS)
def test_plain_data_beside_the_weights(model, tmp_path, name, zipped):
    content, path = {name: EXTRAS[name], "net": model.state_dict()}, tmp_path / "a.pth"
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    if not zipped:
        path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    allowed = set(torch.serialization.get_safe_globals())
    load_checkpoint(fresh := Tiny(), path)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_config_whose_package_is_not_installed(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        kind = type("EasyDict", (dict,), {"__module__": "easydict"})
        patch.setitem(sys.modules, "easydict", types.SimpleNamespace(EasyDict=kind))
        (config := kind(net=model.state_dict(), data=kind(size=352))).seed = 1
        torch.save(config, tmp_path / "a.pth")
    load_checkpoint(fresh := Tiny(), tmp_path / "a.pth")
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("counted", ["file", "model"])
def test_a_flop_counters_buffers(model, tmp_path, counted):
    fresh = Tiny()
    for module in (model if counted == "file" else fresh).modules():
        module.register_buffer("total_ops", torch.zeros(1, dtype=torch.float64))
        module.register_buffer("total_params", torch.zeros(1, dtype=torch.float64))
    torch.save(torch.nn.DataParallel(model).state_dict(), tmp_path / "a.pth")
    load_checkpoint(fresh, tmp_path / "a.pth")
    torch.testing.assert_close(dict(fresh.named_parameters()), dict(model.named_parameters()))


def test_a_call_inside_an_array_is_named_and_not_made(model, tmp_path):
    class Writes:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 1)

    torch.save({"net": model.state_dict(), "log": np.array([Writes()])}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match=r"numpy\.save, which could run code"):
        load_checkpoint(Tiny(), tmp_path / "a.pth")
    assert not (tmp_path / "ran.npy").exists()


def save_legacy_checkpoint(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_legacy_checkpoint_preserves_dtypes_views_and_shared_storage(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    expected = {
        "base": base,
        "view": base[1:, ::2].T,
        "empty": torch.zeros(0),
        "step": torch.tensor(7),
    }
    expected |= {"half": base.bfloat16(), "flags": base > 5, "sparse": torch.eye(3).to_sparse()}
    loaded = read_legacy_checkpoint(save_legacy_checkpoint(expected, tmp_path / "a.pth"))
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)
    assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].data_ptr()


def test_legacy_checkpoint_saved_on_a_gpu_loads_on_the_cpu(model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    path = save_legacy_checkpoint(model.state_dict(), tmp_path / "a.pth")
    assert b"cuda:3" in path.read_bytes()
    load_checkpoint(fresh := Tiny(), path)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())


def test_legacy_checkpoint_does_not_run_pickled_code(model, tmp_path):
    class FileWriter:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 1)

    path = save_legacy_checkpoint({"net": model.state_dict(), "log": FileWriter()}, tmp_path / "a")
    with pytest.raises(ValueError, match=r"numpy\.save, which could run code"):
        load_checkpoint(Tiny(), path)
    assert not (tmp_path / "ran.npy").exists()


@pytest.mark.parametrize("kept_fraction", [0.002, 0.01, 0.05, 0.5, 0.9999])
def test_truncated_legacy_checkpoint_raises_value_error(model, tmp_path, kept_fraction):
    path = save_legacy_checkpoint(model.state_dict(), tmp_path / "a.pth")
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"a\.pth (is damaged or incomplete|holds)"):
        load_checkpoint(Tiny(), path)


def test_export_archive_error_gives_a_working_conversion(model, noisy, tmp_path, monkeypatch):
    torch.export.save(torch.export.export(model, (noisy,)), path := tmp_path / "a.pt2")
    with pytest.raises(ValueError, match=r"is a torch\.export archive") as caught:
        load_checkpoint(Tiny(), path)
    monkeypatch.chdir(tmp_path)
    exec(str(caught.value).partition("weights with ")[2])
    load_checkpoint(fresh := Tiny(), "weights.pth")
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())


def test_torchscript_archive_error_names_the_format(model, tmp_path):
    torch.save(model.state_dict(), path := tmp_path / "a.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a/constants.pkl", b"")
    with pytest.raises(ValueError, match=r"is a TorchScript archive.*torch\.jit\.load"):
        load_checkpoint(Tiny(), path)
