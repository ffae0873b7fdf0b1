import csv
import json

import numpy as np
import py_sod_metrics as sod
import pytest
import torch
from networks import to_input
from PIL import Image
from scipy import ndimage

from camotta import Adapter, Config, evaluate, methods
from camotta.evaluation import (
    Degradation,
    FlipAndScale,
    MaskedReconstruction,
    Report,
    StatisticMixing,
    Tent,
)
from camotta.evaluation.records import Record
from camotta.evaluation.scores import METRICS, score
from camotta.imaging.corruptions import KINDS
from camotta.imaging.masks import open_mask

pytestmark = pytest.mark.usefixtures("unguided")


@pytest.mark.parametrize("kind", KINDS)
def test_degradations_are_seeded_8_bit_and_ordered(kind, scenes):
    clean = scenes[0][:2, :, :61]
    spoiled = [Degradation(f"{kind}:{severity}")(clean, seed=1) for severity in (1, 3, 5)]
    assert torch.equal(spoiled[0], Degradation(f"{kind}:1")(clean, seed=1))
    assert all(torch.equal(image, (image * 255).byte() / 255) for image in spoiled)
    errors = [(image - clean).square().mean() for image in spoiled]
    assert 0 < errors[0] < errors[1] < errors[2]


def test_the_three_main_degradations_against_their_definitions(scenes):
    image, step = scenes[0][:1], 0.51 / 255
    blurred = ndimage.gaussian_filter(image.numpy(), (0, 0, 3, 3), mode="nearest")
    np.testing.assert_allclose(Degradation("blur:3")(image), blurred, atol=step)
    mean = image.numpy().mean((2, 3), keepdims=True)
    faint = (image.numpy() - mean) * 0.2 + mean
    np.testing.assert_allclose(Degradation("contrast:3")(image), faint, atol=step)
    grey = torch.full((1, 3, 200, 200), 0.5)
    assert Degradation("noise:2")(grey).std() == pytest.approx(0.12, abs=0.002)


@pytest.mark.parametrize("name", ["smog:1", "noise", "noise:6", "blur:12", "noise:1+", ""])
def test_unknown_conditions(name):
    with pytest.raises(ValueError, match="KIND:SEVERITY"):
        Degradation(name)


def test_scores_are_those_of_pysodmetrics(scenes):
    prediction, truth = ((255 * maps[0, 0]).byte().numpy() for maps in scenes)
    measures = sod.Smeasure(), sod.Emeasure(), sod.WeightedFmeasure(), sod.MAE()
    results = {}
    for measure in measures:
        measure.step(prediction, truth)
        results |= measure.get_results()
    expected = results["sm"], results["em"]["curve"].mean(), results["wfm"], results["mae"]
    assert tuple(score(prediction, truth, METRICS).values()) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["empty", "full", "last row"])
def test_scores_are_finite_for_any_mask(kind):
    truth = np.full((20, 20), 255 * (kind == "full"), np.uint8)
    truth[-1] |= np.uint8(255 * (kind == "last row"))
    scores = score(truth, truth, METRICS)
    assert np.isfinite(list(scores.values())).all()
    assert scores["s_measure"] > 0.9


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_a_mask_of_ones_is_not_empty(scenes, dtype):
    mask = scenes[1][0, 0].numpy()
    assert np.array_equal(open_mask(Image.fromarray(mask.astype(dtype))), 255 * mask)


def test_worked_statistics():
    pairs = {"a": (0.5, 0.6), "b": (0.7, 0.67), "c": (0.6, 0.62)}
    records = [
        Record(image, "clean", method, 2.0, {"s_measure": value, "mae": value})
        for image, values in pairs.items()
        for method, value in zip(("none", "ours"), values, strict=True)
    ]
    s, mae = Report({}, records).rows[-2:]
    assert s[3:10] == pytest.approx((3, 0.6, 0.63, 0.03, 0.037859, 1 / 3, 2), abs=1e-6)
    assert mae.worse == pytest.approx(2 / 3)


def test_files_table_and_plot(model, folder):
    for name in ("Imgs", "GT"):
        (folder / name / "0.png").rename(folder / name / "=1+é.png")
    (folder / "GT/7.png").unlink()
    with pytest.warns(UserWarning, match=r"1 files have no partner.*7\.png"):
        report = evaluate(model, folder, ["noise:3"], iters=2, output=folder / "out")
    assert all(words in str(report) for words in ("resize", "weighted F before", "noise:3", "±"))
    with (folder / "out/report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 14
    assert rows[-1]["image"] == "'=1+é.png"
    stored = json.loads((folder / "out/report.json").read_text())
    assert stored["summary"][-1]["after"] == report.rows[-1].after
    assert len(report.plot().axes[0].patches) == 1


def test_an_interrupted_run_resumes(model, folder):
    adapter, calls = Adapter(model), []

    def method(photo, iters):
        calls.append(photo)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return adapter(photo, iters)

    def run(**options):
        return evaluate(model, folder, "noise:2", methods={"m": method}, iters=1, **options)

    with pytest.raises(KeyboardInterrupt):
        run(output=folder / "out")
    with (folder / "out/records.jsonl").open("a") as file:
        file.write('{"image": "3.p')
    resumed = run(output=folder / "out")
    assert len(calls) == 4 + 5
    assert [r.scores for r in resumed.records] == [r.scores for r in run().records]


def test_results_of_other_settings_are_not_mixed(model, folder):
    options = {"conditions": ["clean"], "output": folder / "out", "metrics": ["mae"], "iters": 1}
    evaluate(model, folder, **options)
    for change in ({"iters": 2}, {"seed": 1}, {"config": Config(flip=False)}):
        with pytest.raises(ValueError, match="another output folder"):
            evaluate(model, folder, **options | change)
    model.head.bias.data += 1
    with pytest.raises(ValueError, match="another model"):
        evaluate(model, folder, **options)


@pytest.mark.parametrize("baseline", [FlipAndScale, StatisticMixing, Tent, MaskedReconstruction])
def test_a_bound_baseline_is_the_method_of_its_name(model, noisy, baseline):
    method = getattr(methods, baseline.__name__)()
    assert torch.equal(baseline(model)(noisy, iters=1), Adapter(model, method=method)(noisy, 1))


def test_tent_lowers_the_entropy(model, noisy):
    before, after = (Tent(model, rate=1e-3)(noisy[0], iters) for iters in (0, 10))
    entropies = [torch.distributions.Bernoulli(p).entropy().mean() for p in (before, after)]
    assert entropies[1] < entropies[0]


def test_full_mixing_is_batch_statistics(model, scenes):
    image = to_input(scenes[0][:1])
    mixed = StatisticMixing(model, share=1)(image[0])
    model.train().dropout.eval()
    assert (mixed - model(image).sigmoid()).abs().mean() < 0.01


@pytest.mark.parametrize("seed", range(12))
def test_our_s_measure_is_that_of_pysodmetrics(seed):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=rng.integers(20, 90, 2)), 4)
    truth = np.uint8(255) * (field > np.quantile(field, [0.1, 0.5, 0.99][seed % 3]))
    prediction = truth * rng.uniform(-0.2, 1) + rng.normal(40, 30 * (seed % 4), truth.shape)
    prediction = prediction.clip(0, 255).astype(np.uint8)
    expected = sod.Smeasure().cal_sm(*sod.utils.prepare_data(prediction, truth))
    assert score(prediction, truth, ["s_measure"])["s_measure"] == pytest.approx(expected)
