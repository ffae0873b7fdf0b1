"""`evaluate` on several data sets, on torch's, and with its masks saved."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import Wrapped, to_input
from PIL import Image
from reference_scores import pysodmetrics
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from camotta import Adapter, Host, HostError, evaluate
from camotta.evaluation import Report
from camotta.evaluation.scores import ALL_METRICS

pytestmark = pytest.mark.usefixtures("unguided")


@pytest.fixture
def sets(folder):
    """Two data sets whose files have the same names, and other pictures."""
    for number in range(6):
        for kind in ("Imgs", "GT"):
            (place := folder / "AB"[number // 3] / kind).mkdir(parents=True, exist_ok=True)
            picture = Image.open(folder / kind / f"{number}.png")
            picture.resize((80, 56), Image.NEAREST).save(place / f"{number % 3}.png")
    return {name: folder / name for name in "AB"}


class Red:
    def __init__(self):
        self.calls = 0

    def __call__(self, photo, iters):
        self.calls += 1
        return photo[None, :1] / 255


@pytest.fixture
def red():
    return Red()


@pytest.fixture
def run(model, red):
    usual = {"conditions": "clean", "iters": 0, "host": Host(size=64), "methods": {"red": red}}
    return lambda data, **options: evaluate(model, data, **usual | options)


def scores(report):
    return [record.scores for record in report.records]


def test_each_data_set_scores_as_it_does_alone(run, sets, folder):
    options = {"conditions": "noise:1", "metrics": "all"}
    both, alone = run(sets, **options), [run(each, **options) for each in sets.values()]
    assert scores(both) == scores(alone[0]) + scores(alone[1])
    assert both.curves == alone[0].curves | alone[1].curves
    assert [record.image for record in both.records[::6]] == ["A/0.png", "B/0.png"]
    assert {row.data_set for row in both.rows} == {"A", "B"}
    (folder / "B/Imgs/1.png").write_text("no picture")
    with pytest.warns(UserWarning, match="left out"):
        report = run(list(sets.values()))
    assert list(report.failures) == ["B/1.png"]
    assert {row.data_set: row.count for row in report.rows} == {"A": 3, "B": 2}
    with pytest.raises(ValueError, match="Two data sets are named 'A'"):
        run([sets["A"], folder / "other/A"])


def test_more_data_sets_and_metrics_redo_only_what_they_must(run, red, sets, folder):
    def calls(data, **options):
        before = red.calls
        report = run(data, output=folder / "out", **options)
        return red.calls - before, report

    assert calls(sets["A"], metrics=["mae"])[0] == 3
    assert calls(sets, metrics=["mae", "max_f", "adaptive_e"])[0] == 3
    assert calls({"renamed": sets["B"]}, metrics=["max_e"])[0] == 0
    assert calls(sets, metrics=["s_measure"])[0] == 6
    count, report = calls(sets, metrics=["s_measure", "mae"])
    assert (count, scores(report)) == (0, scores(run(sets, metrics=["s_measure", "mae"])))
    with pytest.raises(ValueError, match=r"file A/0\.png"):
        calls({"A": sets["B"]})


def test_saved_masks_give_the_reported_scores_in_pysodmetrics(run, sets, folder):
    options = {"conditions": ["clean", "blur:1"], "metrics": "all", "save_masks": True}
    report = run(sets, output=folder / "out", **options)
    for series in report.series:
        maps = folder / "out/masks" / series.condition.replace(":", "-") / series.method
        truths = sorted(sets[series.data_set].glob("GT/*"))
        files = [(maps / series.data_set / truth.name, truth) for truth in truths]
        means, curves = pysodmetrics([[np.array(Image.open(x)) for x in pair] for pair in files])
        own = [row for row in report.rows if (row.data_set, *row[:2]) == series]
        assert {row.metric: row.after for row in own} == pytest.approx(means, abs=1e-7)
        np.testing.assert_allclose(report.curves[series], curves, atol=1e-9)
    assert len(report.rows) == 8 * len(ALL_METRICS)
    assert Report.load(folder / "out").series == report.series


def test_masks_resume_and_replace_no_file(run, red, sets, folder):
    options = {"output": folder / "out", "save_masks": True}
    run(sets, output=folder / "out")
    (mine := folder / "out/masks/clean/red/B/1.png").parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(FileExistsError, match=r"1\.png would be overwritten"):
        run(sets, **options)
    assert mine.read_text() == "mine"
    mine.unlink()
    run(sets, **options)
    before, calls = mine.read_bytes(), red.calls
    mine.unlink()
    run(sets, **options)
    assert (mine.read_bytes(), red.calls) == (before, calls + 1)
    with pytest.raises(ValueError, match="needs an output folder"):
        run(sets, save_masks=True)
    with pytest.raises(ValueError, match="data set's own folders"):
        run(sets, output=sets["A"], save_masks=True)


def test_names_lead_nowhere_but_into_the_folder(run, red, sets, folder):
    options = {"output": folder / "out", "save_masks": True}
    run({"..": sets["A"]}, methods={"../x": red}, **options)
    found = {path.parent.relative_to(folder / "out") for path in folder.glob("out/masks/**/*.png")}
    assert found == {Path("masks/clean/none/--"), Path("masks/clean/-.-x/--")}
    with pytest.raises(ValueError, match="'a:b' and 'A/B' would share a folder"):
        run(sets, methods={"a:b": red, "A/B": red}, **options)


def test_another_detectors_maps_are_a_method(run, sets, folder):
    first = run(sets, output=folder / "out", save_masks=True)
    shutil.rmtree((maps := folder / "out/masks/clean/red") / "B")
    options = {"methods": {"theirs": maps}, "output": folder / "again"}
    report = run(sets, conditions=["clean", "blur:1"], **options)
    (theirs,) = (key for key in report.series if key.method == "theirs")
    assert theirs[:2] == ("A", "clean")
    assert report.curves[theirs] == first.curves[theirs._replace(method="red")]
    with pytest.raises(ValueError, match="need the condition 'clean'"):
        run(sets, conditions="blur:1", **options)
    shutil.copy(maps / "A/0.png", maps / "A/1.png")
    with pytest.raises(ValueError, match=r"another map A/1\.png"):
        run(sets, **options)
    (maps / "A/1.png").unlink()
    with pytest.raises(ValueError, match=r"no map for 1 images, such as A.1\.png"):
        run(sets, **options)


class Streamed(IterableDataset):
    def __init__(self, entries):
        self.entries = entries

    def __iter__(self):
        return iter(self.entries)


@pytest.fixture
def pairs(folder):
    return [(folder / f"Imgs/{k}.png", folder / f"GT/{k}.png") for k in range(3)]


def tensors(pairs):
    arrays = [
        np.stack([np.atleast_3d(Image.open(x)) for x in xs]) for xs in zip(*pairs, strict=True)
    ]
    return [torch.from_numpy(each).movedim(-1, 1) / 255 for each in arrays]


def test_torch_data_sets_score_as_their_files(run, pairs):
    (images, masks), names = tensors(pairs), [image.stem for image, _ in pairs]
    named = list(zip(to_input(images), masks, names, strict=True))
    dicts = [{"img": Image.open(a), "gt": Image.open(b), "name": str(a)} for a, b in pairs]
    options = {"conditions": "noise:1", "metrics": ["mae"]}
    expected = [(record.image, record.scores) for record in run(pairs, **options).records]
    for data in (named, dicts, DataLoader(named, 2), Streamed(dicts)):
        assert [(r.image, r.scores) for r in run(data, **options).records] == expected
    with pytest.raises(RuntimeError, match="Switch off shuffling"):
        run(DataLoader(named * 4, 2, shuffle=True, generator=torch.Generator().manual_seed(0)))
    with pytest.raises(TypeError, match="Entry 0 has no mask"):
        run(TensorDataset(images, torch.arange(3)))


class Lazy:
    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return [Image.open(io.BytesIO(path.read_bytes())) for path in self.pairs[index]]


def test_a_data_sets_unreadable_entries_are_left_out(run, model, pairs):
    pairs[0][0].write_text("no picture")
    pairs[1][0].write_bytes(pairs[1][0].read_bytes()[:200])
    with pytest.warns(UserWarning, match="is left out"):
        assert list(run(Lazy(pairs)).failures) == ["00000.png", "00001.png"]
    with pytest.warns(UserWarning, match="left out"), pytest.raises(ValueError, match="No image"):
        Adapter(model).fit(Lazy(pairs[:2]))


def test_a_data_sets_tensors_are_what_the_model_takes(run, model, pairs):
    images, masks = (each[..., :48] for each in tensors(pairs))
    plain, seen = Wrapped(model, torch.clone), []
    plain.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
    data = TensorDataset(2 * images - 1, masks)
    report = evaluate(plain, data, "clean", iters=0, metrics=["mae"])
    torch.testing.assert_close(seen[-1], 2 * images[-1:] - 1)
    assert report.records[-1].image == "00002.png"
    assert "std (0.5, 0.5, 0.5)" in report.protocol["normalisation"]
    with pytest.raises(HostError, match="'ours' would give the model ImageNet's"):
        run(data, methods={"ours": Adapter(model)})


def test_a_data_set_resumes_and_is_known_by_its_content(run, red, pairs, folder):
    images, masks = tensors(pairs)
    for _ in range(2):
        run({"own": TensorDataset(to_input(images), masks)}, output=folder / "out")
    assert red.calls == 3
    with pytest.raises(ValueError, match=r"another content.*own/00000\.png"):
        run({"own": TensorDataset(to_input(images.flip(-1)), masks)}, output=folder / "out")


def test_an_entrys_prompts_follow_its_photo(model, pairs):
    def method(photo, iters, box):
        boxes.append(box.tolist())
        return photo[None, :1] / 255

    boxes, host = [], Host(size=(16, 32), prompts={"box": "box"})
    data = [(*pairs[0], {"box": [8, 8, 32, 64], "species": "frog"})]
    prompted = Wrapped(model, lambda y, box: y)
    report = evaluate(prompted, data, ["clean", "noise:1"], methods={"m": method}, host=host)
    assert boxes == [[8, 8, 32, 64], [4, 2, 16, 16]] and "prompted" not in report.protocol


def test_scores_without_histograms_resume_and_gain_curves(run, red, sets, folder):
    options = {"output": folder / "out", "metrics": ["mae"]}
    run(sets["A"], **options)
    lines = map(json.loads, (journal := folder / "out/records.jsonl").read_text().splitlines())
    journal.write_text("".join(f"{json.dumps(dict([*x.items()][:5]))}\n" for x in lines))
    with pytest.raises(ValueError, match="'max_f' among the metrics"):
        run(sets["A"], **options).plot_curves()
    assert red.calls == 3
    assert len(run(sets["A"], **options | {"metrics": ["max_f"]}).curves) == 2
