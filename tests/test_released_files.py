"""Files that versions 0.1.0 and 0.2.0 wrote for `fixed_model`, from generated scenes.

To keep them small, the fits hold no offsets for HRR, and joint training began with an HRR of zeros.
"""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import camotta
from camotta.evaluation import Tent

RELEASED = Path(__file__).parent / "released"
LATER = RELEASED / "0.2.0"
HOST = camotta.Host(size=32)

pytestmark = pytest.mark.filterwarnings("ignore:.*holds work of camotta")


def fixed_model():
    """Its weights are the same bits on every machine."""
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, 2, 1)
    model = nn.Sequential(*layers, nn.GroupNorm(2, 8), nn.Conv2d(8, 1, 1))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) * 7 % 11 - 4).view_as(parameter) / 16
    return model.eval()


def test_adapter_format_1_gives_the_same_mask():
    adapter = camotta.Adapter.load(RELEASED / "adapter.safetensors", fixed_model())
    assert (adapter.seed, adapter.host.size, adapter.config.affinity_width) == (7, (64, 64), 4)
    # This is 0.2.0's mask from the fit alone, with no closer looks and no steps after it.
    adapter.config = replace(adapter.config, zoom=False, guide=None, edges=False)
    expected = np.asarray(Image.open(RELEASED / "unzoomed.png")) / 65535
    assert np.abs(adapter(RELEASED / "noisy.png", 2)[0, 0].numpy() - expected).max() < 1e-3
    adapter.fitted = None
    assert np.abs(adapter(RELEASED / "noisy.png", 2)[0, 0].numpy() - expected).max() > 3e-3


def test_results_folder_format_1_resumes(tmp_path):
    folder = shutil.copytree(RELEASED / "results", tmp_path / "results")
    stored = [json.loads(line) for line in (folder / "records.jsonl").read_text().splitlines()]
    pairs, host = [(RELEASED / "noisy.png", RELEASED / "mask.png")], camotta.Host(size=64)
    report = camotta.evaluate(
        fixed_model(), pairs, ["clean", "blur:1"], iters=1, host=host, output=folder
    )
    assert [record._asdict() for record in report.records[:2]] == stored
    assert len(report.records) == 4


@pytest.fixture
def later(tmp_path):
    folder = shutil.copytree(LATER, tmp_path / "later")
    for path in folder.rglob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    return folder


@pytest.fixture
def adapter():
    return camotta.Adapter.load(LATER / "adapter.safetensors", fixed_model())


def test_adapter_format_2_loads_and_saves_again(adapter, tmp_path):
    assert (adapter.seed, adapter.host, adapter.config.affinity_width) == (7, HOST, 4)
    adapter.save(tmp_path / "again")
    again = camotta.Adapter.load(tmp_path / "again", fixed_model())
    assert "host.1.weight" in again.fitted.offsets
    torch.testing.assert_close(again.fitted.offsets, adapter.fitted.offsets)
    (other := fixed_model())[0].weight.data *= 1.1
    with pytest.raises(ValueError, match=r"'0\.weight' holds other weights"):
        camotta.Adapter.load(LATER / "adapter.safetensors", other)


def test_masks_of_format_1_resume(adapter, later):
    other = camotta.Adapter(adapter.model, HOST, camotta.Config(affinity_width=4), 7)
    with pytest.raises(ValueError, match=r"another config\.precision: 'float32', not 'auto'"):
        camotta.predict(other, later / "data", later / "masks", 1)
    written = (later / "masks/0.png").stat().st_mtime_ns
    with pytest.warns(UserWarning, match=r"camotta 0\.2\.0 or earlier"):
        camotta.predict(adapter, later / "data", later / "masks", 1)
    assert (later / "masks/0.png").stat().st_mtime_ns == written
    assert (later / "masks/1.png").exists()
    adapter.fitted = None
    with pytest.raises(ValueError, match="another fit"):
        camotta.predict(adapter, later / "data", later / "masks", 1)


def grey(photo, iters):
    return photo[None, :1] / 255


def test_scores_of_format_1_resume_one_method_at_a_time(adapter, later):
    def run(**methods):
        options = {"iters": 1, "host": HOST, "metrics": ["mae"], "output": later / "scores"}
        return camotta.evaluate(fixed_model(), later / "data", "clean", methods=methods, **options)

    stored = json.loads((later / "scores/report.json").read_text())["records"]
    assert len(run(grey=grey).records) == 4
    with pytest.raises(ValueError, match=r"Tent\(rate=1e-05\), not Tent\(rate=0.1\)"):
        run(Tent=Tent(fixed_model(), HOST, rate=0.1))
    report = run(fitted=adapter, Tent=Tent(fixed_model(), HOST), grey=grey)
    assert [record._asdict() for record in report.records] == stored


@pytest.mark.parametrize(
    ("name", "hcl", "losses"),
    [
        ("alone", None, [1.57148, 1.51311]),
        ("joint", camotta.Config.paper(affinity_width=4), [5.14376, 5.04196]),
    ],
)
def test_checkpoints_of_format_1_resume(later, name, hcl, losses):
    """`losses` are those of a run of 0.2.0 that was not interrupted."""
    recipe = camotta.Recipe(
        size=32, epochs=2, batch_size=2, learning_rate=1e-2, precision="float32"
    )

    def run(hcl):
        return camotta.train(fixed_model(), later / "data", later / name, recipe=recipe, hcl=hcl)

    with pytest.raises(ValueError, match=r"another (config.top_k|model layout)"):
        run(camotta.Config.paper(affinity_width=4, top_k=0.5))
    for _ in range(2):
        assert [row["loss"] for row in run(hcl).history] == pytest.approx(losses, abs=1e-3)


def test_sfnet_format_1_loads_with_its_fit(later):
    model = camotta.SFNet.from_pretrained(later)
    assert model.camotta_fit.seed == 3
    assert model.camotta_fit.offsets_for(model, model.camotta_host) == {"fusion.temperature": 0.25}
    mask = camotta.adapt(model, later / "data/Imgs/0.png", 0)
    assert mask.mean() == pytest.approx(0.44099, abs=1e-4)
