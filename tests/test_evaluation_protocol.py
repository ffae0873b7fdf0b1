"""What `evaluate` shows its methods, what a report records of that, and what may be merged."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from released_models import CONFIG, HOST, FixedDetector

import camotta
from camotta.evaluation import Report, merge, scores
from camotta.imaging import masks
from camotta.methods import Replay
from camotta.result import as_saved

RELEASED = Path(__file__).parent / "released/0.3.0"
UNGUIDED_CONFIG = camotta.Config(guide=None, affinity_width=4, precision="float32")

pytestmark = pytest.mark.filterwarnings("ignore:.*holds work of camotta")


@pytest.fixture
def pair(folder):
    """A photo that is larger than `HOST.size` and not square, and its mask."""
    paths = folder / "Imgs/0.png", folder / "GT/0.png"
    for path in paths:
        Image.open(path).resize((90, 70), Image.Resampling.NEAREST).save(path)
    return paths


@pytest.fixture
def released_output(tmp_path):
    return shutil.copytree(RELEASED / "evaluate", tmp_path / "released")


def evaluate_unadapted(data, conditions="clean", **options):
    return camotta.evaluate(
        FixedDetector(), data, conditions, iters=1, host=HOST, methods={}, **options
    )


def test_clean_scores_equal_those_of_adapt_on_the_file(model, pair):
    adapter = camotta.Adapter(model, HOST, UNGUIDED_CONFIG)
    methods = {"adapter": adapter, "function": lambda photo, iters: adapter(photo, iters)}
    ground_truth = np.asarray(masks.open_mask(pair[1]))

    def compute_scores(iters):
        levels = as_saved(adapter(pair[0], iters), ground_truth.shape)
        return scores.score(levels, ground_truth, scores.METRICS)

    report, resized_report = (
        camotta.evaluate(model, [pair], "clean", order=order, methods=methods, iters=1, host=HOST)
        for order in (None, "after")
    )

    assert [record.scores for record in report.records] == list(map(compute_scores, (0, 1, 1)))
    assert resized_report.records[1].condition == "clean after resizing"
    assert resized_report.records[1].scores != compute_scores(1)


def test_size_limit_for_degradation_does_not_apply_to_clean(pair, monkeypatch):
    monkeypatch.setattr("camotta.evaluation.scoring.MOST_PIXELS", 100)
    assert not evaluate_unadapted([pair], ["clean", "noise:1"]).failures


def test_tables_state_order_of_degradation_and_resizing(pair, tmp_path):
    evaluate_unadapted([pair], ["clean", "noise:1", "dusk:1"], output=tmp_path / "out")
    report = merge([tmp_path / "out"])
    for text in (report.to_markdown(), report.to_latex(), str(report)):
        assert "clean (original images)" in text
        assert "noise:1 (degraded after resizing)" in text
        assert "dusk:1 (degraded before resizing)" in text


def test_released_directory_keeps_its_clean_protocol(released_output):
    stored_records = [
        x for x in Report.load(released_output).records if x[1:3] == ("clean", "none")
    ]
    for _ in range(2):
        with pytest.warns(UserWarning, match="resized images first"):
            report = evaluate_unadapted(RELEASED / "data", output=released_output)
        assert report.records == stored_records
        assert "clean (resized first)" in report.to_markdown()

    report = evaluate_unadapted(RELEASED / "data", output=released_output, order="before")

    assert {record.condition for record in report.records} == {"clean before resizing"}
    expected_records = evaluate_unadapted(RELEASED / "data").records
    assert [x.scores for x in report.records] == [x.scores for x in expected_records]


def test_merge_rejects_clean_scores_of_both_protocols(pair, released_output):
    with pytest.raises(ValueError, match=r"'clean' \(resized first and original images\)"):
        merge({"old": released_output, "new": evaluate_unadapted({"other": [pair]})})
    merged = merge([released_output, evaluate_unadapted({"other": [pair]}, "noise:2")])
    assert {row.data_set for row in merged.rows} == {"data", "other"}


def extract_pooled_pixels(image):
    return torch.nn.functional.avg_pool2d(image, 14)


def test_merge_rejects_runs_with_different_guides(model, pair, tmp_path):
    adapters = {
        "guided": camotta.Adapter(model, HOST, CONFIG, method=Replay(guide=extract_pooled_pixels)),
        "unguided": camotta.Adapter(model, HOST, UNGUIDED_CONFIG),
    }
    for name, adapter in adapters.items():
        options = {"methods": {"camotta": adapter}, "iters": 1, "output": tmp_path / name}
        camotta.evaluate(model, {name: [pair]}, "clean", host=HOST, **options)
        report, expected_guide = Report.load(tmp_path / name), adapter.run(pair[0], 1).guide
        assert report.guides == {"camotta": expected_guide}
        assert f"guide: {expected_guide}" in str(report)

    with pytest.raises(
        ValueError, match=r"guide weights of 'camotta'.*extract_pooled_pixels.*none"
    ):
        merge([tmp_path / name for name in adapters])
    merged = merge({name: tmp_path / name for name in adapters})
    assert merged.guides.keys() == {"guided + camotta", "unguided + camotta"}


def test_released_report_takes_guide_from_its_settings(released_output):
    assert "dinov2" in Report.load(released_output).guides["camotta"]


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_directory_resumes_if_settings_lack_a_config_field(model, pair, tmp_path, command):
    def run_command(**changes):
        adapter = camotta.Adapter(model, HOST, camotta.Config(guide=None, **changes))
        if command == "predict":
            return camotta.predict(adapter, pair[0], tmp_path / "out", 0)
        options = {"methods": {"camotta": adapter}, "iters": 0, "output": tmp_path / "out"}
        return camotta.evaluate(model, [pair], "clean", host=HOST, **options).records

    expected = run_command()
    stored = json.loads((path := tmp_path / "out/settings.json").read_text())
    del stored[command]["parts"]["run" if command == "predict" else "method camotta"]["config.zoom"]
    path.write_text(json.dumps(stored))

    assert run_command(zoom=False) == expected
    with pytest.raises(ValueError, match=r"another config\.zoom"):
        run_command(zoom=True)
