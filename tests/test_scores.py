"""The metrics against PySODMetrics, and folders of saved maps."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from reference_scores import pysodmetrics
from scipy import ndimage

from camotta.cli import main
from camotta.evaluation import score_folder
from camotta.evaluation.scores import ALL_METRICS, METRICS, score
from camotta.imaging.masks import open_mask
from camotta.result import as_saved


def drawn(seed):
    """Masks from empty to full, with maps that are flat, faint, noisy or inverted."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(
        rng.normal(size=(rng.integers(20, 500), rng.integers(20, 50))), 3
    )
    field[: rng.integers(len(field) // 2)] = field.min()
    truth = np.uint8(255) * (field > [-9, *np.quantile(field, [0.5, 0.8, 0.97]), 9][seed % 5])
    spread, gain = 25 * (seed % 4), rng.choice([0, 0.3, 1, -0.2])
    return np.uint8((truth * gain + rng.normal(60, spread, truth.shape)).clip(0, 255)), truth


@pytest.mark.parametrize("seed", range(40))
def test_scores_in_strips_are_those_of_pysodmetrics(seed, monkeypatch):
    strip = int(2 ** np.random.default_rng(seed).uniform(7, 15))
    monkeypatch.setattr("camotta.imaging.memory._STRIP", strip)
    expected, _ = pysodmetrics([pair := drawn(seed)])
    assert score(*pair, ALL_METRICS) == pytest.approx(expected, abs=1e-7)


def test_a_folder_has_the_peaks_and_curves_of_pysodmetrics(tmp_path, capsys):
    pairs = [drawn(seed) for seed in (1, 2, 3, 6, 7, 9, 13)]
    for index, pair in enumerate(pairs):
        for name, pixels in zip(("maps", "GT"), pair, strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / name / f"{index}.png")
    pairs = [(a, np.asarray(open_mask(b))) for a, b in pairs]
    expected, curves = pysodmetrics(pairs)
    scores = score_folder(tmp_path / "maps", tmp_path / "GT", "all")
    assert scores.means == pytest.approx(expected, abs=1e-7)
    np.testing.assert_allclose(scores.curves, curves, atol=1e-9)
    peaks = [score(*pair, ["max_f"])["max_f"] for pair in pairs]
    assert np.mean(peaks) > expected["max_f"] + 0.001
    main(["score", str(tmp_path / "maps"), str(tmp_path / "GT"), "--json", "--metrics", "max_e"])
    assert json.loads(capsys.readouterr().out) == {"max_e": scores.means["max_e"], "count": 7}


def test_scoring_takes_a_few_bytes_a_pixel(monkeypatch):
    monkeypatch.setattr("camotta.imaging.memory._STRIP", 10_000)
    truth = np.pad(np.full((400, 400), 255, np.uint8), 300)
    mask = torch.rand(1, 1, 9, 9)
    tracemalloc.start()
    score(as_saved(mask, truth.shape), truth, METRICS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * truth.size


@pytest.mark.parametrize("size", [(300, 211), (17, 90), (40, 50)])
def test_a_map_saved_in_bands_is_the_whole_map(monkeypatch, size):
    monkeypatch.setattr("camotta.imaging.memory._STRIP", 700)
    mask = 0.2 + torch.rand(1, 1, 40, 50, generator=torch.Generator().manual_seed(0)) / 2
    whole = F.interpolate(mask, size, mode="bilinear")[0, 0]
    expected = 255 * (whole - whole.min()) / (whole.max() - whole.min())
    np.testing.assert_allclose(as_saved(mask, size), expected, atol=0.501)


def test_resized_maps_are_counted_and_sideways_ones_refused(tmp_path, capsys):
    truth = Image.fromarray(np.pad(np.full((20, 40), 255, np.uint8), 10))
    sizes = {"a": (60, 40), "b": (120, 80), "c": (352, 352), "d": (40, 60)}
    maps, truths = tmp_path / "maps", tmp_path / "GT"
    for folder in (maps, truths):
        folder.mkdir()
        for name, size in sizes.items():
            truth.resize(size if folder == maps else truth.size).save(folder / f"{name}.png")
    with pytest.warns(UserWarning, match="on its side"):
        means, count, failures = scores = score_folder(maps, truths)
    assert (count, scores.resized, list(failures)) == (3, 2, ["d.png"])
    assert means["mae"] < 0.02
    assert main(["score", str(maps), str(truths)]) == 1
    assert capsys.readouterr().out.split()[-4:] == ["count", "3", "resized", "2"]
    main(["score", str(maps), str(truths), "--json"])
    assert json.loads(capsys.readouterr().out)["resized"] == 2
