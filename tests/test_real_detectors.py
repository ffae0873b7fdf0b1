"""Two trained detectors on real photos. Skipped without the data."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import camotta
from camotta import Adapter, Config
from camotta.evaluation.scores import METRICS, score
from camotta.imaging import folders, masks
from camotta.isolation.context import isolated
from camotta.methods.finishing import finished
from camotta.refinement.guide import Guide
from camotta.result import as_saved, probabilities

EXAMPLES = Path(__file__).parents[1] / "examples"


def spread(shared, count):
    sets = [folders.labelled(shared / "data/test" / name) for name in ("CAMO", "COD10K")]
    return [pairs[i * len(pairs) // (count // 2)] for pairs in sets for i in range(count // 2)]


def mean_scores(pairs, methods):
    """Each method's S-measure, E-measure, weighted F and negated MAE, on whole photos."""
    scores = {name: [] for name in methods}
    for pair in pairs:
        truth = np.asarray(masks.open_mask(pair[1]))
        for name, method in methods.items():
            found = score(as_saved(method(pair[0]), truth.shape), truth, METRICS)
            scores[name].append([-x if key == "mae" else x for key, x in found.items()])
    return {name: np.mean(rows, 0) for name, rows in scores.items()}


@pytest.fixture(scope="module")
def adapter(detectors):
    """Its steps on references serve every degraded photo of these tests."""
    return Adapter(detectors.resnet_fpn(), camotta.Host(size=224))


@pytest.fixture(scope="module")
def shared_guide_passes(guide_weights):
    """Ablations of one photo show the guide the same two views, and other tests the whole one."""
    run, known = Guide.__call__, {}

    def remembered(guide, view):
        if (key := hash(view.numpy().tobytes())) not in known:
            known[key] = run(guide, view)
        return known[key]

    with patch.object(Guide, "__call__", remembered):
        yield


def test_each_refiner_helps_a_model(shared, adapter, shared_guide_passes):
    def ablated(_, **settings):
        """From the views of the default's last call."""
        (looked,), steps, *_ = last.call_args.args
        with isolated(looked.seen.logits.device):
            (seen,) = finished([looked], steps, Config(refiner="unrestricted", **settings), None)
        return probabilities(seen.logits, looked.sample.image.size, False, seen.edges)

    methods = {"bare": partial(adapter, iters=0), "default": adapter, "rules": ablated}
    methods["no TAG"] = partial(ablated, affinity=False)
    methods["no steps"] = partial(ablated, prototype_rate=0)
    with patch("camotta.methods.replay.finished", wraps=finished) as last:
        means = mean_scores(spread(shared, 32), methods)
    assert (means["default"] - means["rules"] > [0.03, 0.02, 0.04, 0]).all(), means
    assert (means["rules"] - means["bare"] > [0.03, 0.03, 0.08, 0]).all(), means
    for ablation in ("no TAG", "no steps"):
        assert (means["rules"] - means[ablation] > [-0.002, 0.005, 0.01, 0]).all(), means


def test_refine_helps_a_leading_detectors_maps(shared, shared_guide_passes):
    saved = {path.stem: path for path in (shared / "data/predictions").glob("*/*.png")}

    def refined(photo, iters=30, refiner="unrestricted", **settings):
        config = Config(refiner=refiner, **settings)
        return camotta.refine(photo, saved[photo.stem], iters, config=config)

    methods = {"default": partial(refined, refiner="cod"), "rules": refined}
    methods["bare"] = partial(refined, iters=0)
    means = mean_scores(
        spread(shared, 24), methods | {"no steps": partial(refined, prototype_rate=0)}
    )
    assert (means["default"] - means["bare"] > [0.01, 0, 0.015, 0]).all(), means
    for other in ("bare", "no steps"):
        assert (means["rules"] - means[other] > [0.002, -0.002, 0.004, 0]).all(), means


def test_the_default_wins_back_some_of_the_noise(shared, adapter):
    options = {"methods": {"camotta": adapter}, "host": adapter.host, "metrics": ["s_measure"]}
    report = camotta.evaluate(adapter.model, spread(shared, 12), "noise:3", **options)
    (row,) = (row for row in report.rows if row.method == "camotta")
    assert row.gain > 0.02, report


def test_real_oddities_are_scored(shared, adapter):
    model, host = adapter.model, adapter.host
    report = camotta.evaluate(model, shared / "data/odd", ["clean"], iters=1, host=host)
    assert len(report.records) == 12
    assert all(0 <= value <= 1 for record in report.records for value in record.scores.values())


def test_the_example_saves_its_figure(shared, tmp_path):
    photo = folders.list_images(shared / "data/test/CAMO")[0]
    model = f"{shared}/detectors/detectors.py:resnet_fpn"
    options = ["--model", model, "--photo", photo, "--size", "224", "--output", tmp_path]
    options += ["--condition", "contrast:3"]
    subprocess.run([sys.executable, EXAMPLES / "adapt_photo.py", *options], check=True)
    assert (tmp_path / "resnet_fpn.png").stat().st_size > 10_000
