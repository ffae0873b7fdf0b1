"""Files that version 0.3.0 wrote on Python 3.14, for `released_models` and generated images.

Each adapter file holds a fit and a finished run. Training was interrupted after one of two epochs.
To keep the files small, joint training began with a restoration network of zeros.
"""

import gzip
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from networks import student_of
from released_models import (
    HOST,
    JOINT_CONFIG,
    PRESET_HOST,
    RECIPE,
    FixedDetector,
    HitNetStyleDetector,
    SideHeadDetector,
    predict_red_channel,
)

import camotta
from camotta.engine.trainer import Trainer

FIXTURE_DIRECTORY = Path(__file__).parent / "released/0.3.0"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
DEGRADED_IMAGE = FIXTURE_DIRECTORY / "data/Imgs/1.png"
ADAPTER_FILES = [("adapter", FixedDetector), ("side-head", SideHeadDetector)]

pytestmark = pytest.mark.filterwarnings("ignore:.*holds work of camotta")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "released")
    for path in directory.rglob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    monkeypatch.chdir(directory)


@pytest.fixture
def forbid_optimizer_steps(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("An optimizer step was taken."))


@pytest.fixture
def forbid_inference(monkeypatch):
    for name in ("run", "__call__"):
        monkeypatch.setattr(camotta.Adapter, name, lambda *_, **__: pytest.fail("Work was redone."))


def load_adapter(name, model_class, resave):
    adapter = camotta.Adapter.load(f"{name}.safetensors", model_class())
    if resave:
        adapter.save("resaved.safetensors")
        adapter = camotta.Adapter.load("resaved.safetensors", model_class())
    adapter.config = replace(adapter.config, guide=None, blend=0)
    return adapter


def read_stored_tensors(name, prefix):
    """Return the tensors whose key has `prefix` before its last slash, by the rest of the key."""
    stored = safetensors.torch.load_file(f"{name}.safetensors")
    paths = {key: ["", *key.split("/")] for key in stored}
    return {path[-1]: stored[key] for key, path in paths.items() if path[-2] == prefix}


def assert_offsets_are_applied(adapter, name, expected_offsets):
    student = student_of(adapter)
    offsets = {key: value - student.initial[key] for key, value in student.state().items()}
    assert expected_offsets["host.stages.0.1.weight"].any()
    torch.testing.assert_close(offsets, expected_offsets, atol=1e-6, rtol=0)
    # Offsets of the method's own networks count from these seeded values.
    expected_norms = EXPECTED[name]["initial_l1_norms"]
    norms = {key: float(student.initial[key].abs().sum()) for key in expected_norms}
    assert norms == pytest.approx(expected_norms, rel=1e-4)


@pytest.mark.parametrize("resave", [False, True])
@pytest.mark.parametrize(("name", "model_class"), ADAPTER_FILES)
def test_adapter_applies_the_whole_fit(name, model_class, resave, forbid_optimizer_steps):
    adapter = load_adapter(name, model_class, resave)
    assert (adapter.seed, adapter.host, adapter.config.affinity_width) == (7, HOST, 4)
    adapter(DEGRADED_IMAGE, 2)
    assert_offsets_are_applied(adapter, name, read_stored_tensors(name, ""))


@pytest.mark.parametrize("resave", [False, True])
@pytest.mark.parametrize(("name", "model_class"), ADAPTER_FILES)
def test_adapter_applies_the_whole_run(name, model_class, resave, forbid_optimizer_steps):
    adapter = load_adapter(name, model_class, resave)
    adapter.fitted = None
    result = adapter.run(DEGRADED_IMAGE, 2)
    assert torch.equal(result.losses["stages"][0], read_stored_tensors(name, "losses")["stages"])
    assert_offsets_are_applied(adapter, name, read_stored_tensors(name, "offsets"))


@pytest.mark.parametrize("directory", ["predict", "predict-preset"])
def test_predict_resumes_without_redoing_masks(directory, guide_weights, forbid_inference):
    if directory == "predict":
        adapter, iters = camotta.Adapter.load("adapter.safetensors", FixedDetector()), 2
    else:
        adapter, iters = camotta.Adapter(HitNetStyleDetector(), PRESET_HOST), 1
    expected_masks = {path: path.read_bytes() for path in Path(directory).glob("*.png")}
    result = camotta.predict(adapter, "data/Imgs", directory, iters)
    assert {path: path.read_bytes() for path in result.masks.values()} == expected_masks
    assert len(Path(directory, "results.csv").read_text().splitlines()) == 3
    adapter.seed += 1
    with pytest.raises(ValueError, match="another seed"):
        camotta.predict(adapter, "data/Imgs", directory, iters)


@pytest.mark.parametrize(
    ("directory", "model_class", "conditions", "options"),
    [
        ("evaluate", FixedDetector, ["clean", "noise:2"], {"host": HOST}),
        ("evaluate-preset", HitNetStyleDetector, ["blur:1"], {"host": PRESET_HOST}),
        pytest.param(
            "evaluate-custom",
            FixedDetector,
            ["blur:1"],
            {"host": HOST, "methods": {"red": predict_red_channel}},
            marks=pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="other bytecode"),
        ),
    ],
)
def test_evaluate_resumes_with_the_stored_scores(
    directory, model_class, conditions, options, guide_weights, forbid_inference
):
    expected_records = json.loads(Path(directory, "report.json").read_text())["records"]
    report = camotta.evaluate(
        model_class(), "data", conditions, iters=1, output=directory, **options
    )
    assert [record._asdict() for record in report.records] == expected_records


def test_evaluate_refuses_a_changed_custom_method():
    options = {"iters": 1, "host": HOST, "output": "evaluate-custom"}
    methods = {"red": lambda photo, iters: photo[None, 1:2] / 255}
    with pytest.raises(ValueError, match="another method: code"):
        camotta.evaluate(FixedDetector(), "data", ["blur:1"], methods=methods, **options)


@pytest.mark.parametrize(
    ("directory", "model_class", "hcl"),
    [
        ("train", FixedDetector, None),
        ("train-joint", FixedDetector, JOINT_CONFIG),
        ("train-side-head", SideHeadDetector, JOINT_CONFIG),
    ],
)
def test_train_resumes_to_the_losses_of_an_uninterrupted_run(directory, model_class, hcl):
    # The second call reads the checkpoint that the first one rewrote.
    for _ in range(2):
        history = camotta.train(model_class(), "data", directory, recipe=RECIPE, hcl=hcl).history
        losses = [row["loss"] for row in history]
        assert losses == pytest.approx(EXPECTED[directory]["losses"], abs=1e-3)
