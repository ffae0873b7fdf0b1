"""Output folders: whose results they hold, whose files, and what custom methods may do."""

import copy
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from networks import Tiny, Wrapped, to_input
from PIL import Image
from timm.layers import BatchNormAct2d
from torch import nn

from camotta import (
    Adapter,
    Config,
    Host,
    Recipe,
    Stream,
    background,
    evaluate,
    files,
    predict,
    train,
)
from camotta.evaluation import Tent
from camotta.resuming.descriptions import of_method
from camotta.training.loop import Loop

pytestmark = pytest.mark.usefixtures("unguided")

HOST = Host(size=32)
RECIPE = Recipe(size=32, epochs=2, batch_size=2, learning_rate=1e-2, precision="float32")


@pytest.fixture
def data(folder):
    for path in folder.glob("*/[4-7].png"):
        path.unlink()
    return folder


def scores(model, data, conditions="clean", **methods):
    options = {"iters": 0, "host": HOST, "metrics": ["mae"], "output": data / "out"}
    return evaluate(model, data, conditions, methods=methods or None, **options)


def masks(adapter, data, **inputs):
    return predict(adapter, data, data / "out", 0, **inputs)


def red(photo, iters, power=1):
    return (photo[None, :1] / 255) ** power


@dataclass
class Powered:
    power: float

    def __call__(self, photo, iters):
        return red(photo, iters, self.power)


def closing_over(options):
    return lambda photo, iters: red(photo, iters, options.powers["red"])


def through(network):
    return lambda photo, iters: network(to_input(photo[None] / 255)).sigmoid()


def shifted(model, shift):
    model = copy.deepcopy(model)
    model.head.bias.data += shift
    return model


METHODS = {
    "method: code": lambda _, k: [lambda p, iters: red(p, 0), lambda p, iters: 1 - red(p, 0)][k],
    "power: 1, not 2": lambda _, k: lambda photo, iters, power=1 + k: red(photo, iters, power),
    "keywords": lambda _, k: partial(red, **[{}, {"power": 2}][k]),
    "power: 0.5, not 1.5": lambda _, k: Powered(k + 0.5),
    "self.power": lambda _, k: Powered(k + 1).__call__,
    r"options.powers\['red'\]": lambda _, k: closing_over(SimpleNamespace(powers={"red": 1 + k})),
    "network.model: its 'head.bias'": lambda model, k: through(shifted(model, k / 100)),
    "algorithm.rate: 1, not 2": lambda model, k: Tent(model, HOST, rate=1 + k),
    "model: its 'head.bias'": lambda model, k: Tent(shifted(model, k), HOST),
    "host.channels": lambda m, k: Tent(m, replace(HOST, channels=["rgb", "bgr"][k])),
    "config.top_k: 0.5, not 1": lambda m, k: Adapter(m, HOST, Config(top_k=[0.5, 1][k])),
    "method: Adapter, not Stream": lambda model, k: [Adapter, Stream][k](model, HOST),
    "steps: 5, not 6": lambda model, k: Stream(model, HOST, steps=5 + k),
}


@pytest.mark.parametrize("field", METHODS)
def test_a_method_resumes_and_another_is_refused_by_field(model, data, field):
    make = partial(METHODS[field], model)
    assert scores(model, data, m=make(0)).records == scores(model, data, m=make(0)).records
    with pytest.raises(ValueError, match=f"another {field}.*method m"):
        scores(model, data, m=make(1))


def test_a_method_that_counts_and_logs_resumes(model, data):
    class Logged:
        total = 0

        def __init__(self):
            self.log, self.state, self.file = [], {"power": 2}, (data / "log").open("a")

        def __call__(self, photo, iters):
            Logged.total += 1
            self.log.append(photo)
            self.state["calls"] = self.state.get("calls", 0) + 1
            return red(photo, iters, self.state["power"])

    first, second = Logged(), Logged()
    with first.file, second.file:
        scores(model, data, m=first)
        scores(model, data, ["clean", "blur:1"], m=first)
        scores(model, data, ["clean", "blur:1"], m=second)
        assert Logged.total == 8
        second.state["power"] = 3
        with pytest.raises(ValueError, match=r"state\['power'\]: 2, not 3"):
            scores(model, data, m=second)


def described():
    names, token = {"a", "b", "c", "d"}, object()
    return of_method(
        lambda p, iters: (p in {"x", "y", "z"}, names, token, Powered(2), partial(red))
    )


def test_a_description_is_the_same_in_another_process():
    code = "import json, test_resuming; print(json.dumps(test_resuming.described()))"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    env = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": paths}
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True)
    assert json.loads(run.stdout) == described()


def test_predict_tells_layers_inputs_and_streams_apart(model, data):
    model = Wrapped(model, lambda y, depth: y)
    host, depth = replace(HOST, prompts={"depth": "image"}), data / "depth.png"
    Image.new("L", (9, 9), 1).save(depth)
    masks(Adapter(model, host), data, depth=depth)
    masks(Adapter(model, host, Config(images_at_once=2)), data, depth=depth)
    with pytest.raises(ValueError, match="another type: Adapter, not Stream"):
        masks(Stream(model, host), data, depth=depth)
    model.inner.decoder[2] = nn.Identity()
    with pytest.raises(ValueError, match="another model: it has the same weights"):
        masks(Adapter(model, host), data, depth=depth)
    Image.new("L", (9, 9), 2).save(depth)
    with pytest.raises(ValueError, match=r"another inputs\['depth'\]"):
        masks(Adapter(model, host), data, depth=depth)


def test_a_new_field_and_a_new_version_resume(model, data, monkeypatch):
    first, path = scores(model, data), data / "out/settings.json"
    stored = json.loads(path.read_text())
    del stored["evaluate"]["parts"]["method camotta"]["config.zoom"]
    path.write_text(json.dumps(stored))
    old = files.versions()
    monkeypatch.setattr(files, "versions", lambda: {"camotta": "9.0", "torch": "3.0"})
    with pytest.warns(UserWarning, match="resumed with camotta 9.0"):
        assert scores(model, data).records == first.records
    versions = json.loads(path.read_text())["evaluate"]["versions"]
    assert versions == {"camotta": [old["camotta"], "9.0"], "torch": [torch.__version__, "3.0"]}


def test_results_without_their_settings_are_refused(model, data):
    scores(model, data)
    masks(Adapter(model, HOST), data)
    (data / "out/settings.json").unlink()
    with pytest.raises(FileExistsError, match="no record of the settings"):
        scores(model, data)
    with pytest.raises(FileExistsError, match=r"0\.png"):
        masks(Adapter(model, HOST), data)


def test_a_failed_run_neither_blocks_its_folder_nor_owns_later_files(model, data):
    with pytest.raises(ValueError, match="values from"):
        scores(model, data, m=lambda photo, iters: photo[:1])
    assert len(scores(model, data, m=red).records) == 8
    with pytest.raises(ValueError, match="matches nothing"):
        masks(Adapter(model, replace(HOST, output="mask")), data)
    (data / "out/2.png").write_text("mine")
    with pytest.raises(FileExistsError, match=r"2\.png"):
        masks(Adapter(model, HOST), data)
    (data / "out/2.png").unlink()
    assert len(masks(Adapter(model, HOST), data).masks) == 4


@pytest.mark.parametrize(
    "text", ["", "mine", "[1]", '{"format_version": 1}', '{"format_version": 2}']
)
def test_other_peoples_files_are_refused_by_name_and_left(model, data, text):
    names = {
        "report.json report.csv settings.json records.jsonl": lambda: scores(model, data),
        "1.png settings.json": lambda: masks(Adapter(model, HOST), data),
        "model.safetensors history.json checkpoint.safetensors": (
            lambda: train(model, data, data / "out", recipe=RECIPE)
        ),
    }
    (data / "out").mkdir()
    for listed, run in names.items():
        for name in set(listed.split()) - ({"records.jsonl"} if not text else set()):
            (path := data / "out" / name).write_text(text)
            with pytest.raises((ValueError, FileExistsError), match=name):
                run()
            assert (os.listdir(data / "out"), path.read_text()) == ([name], text)  # noqa: PTH208
            path.unlink()


def test_an_edited_report_is_kept_and_a_damaged_record_is_named(model, data):
    first, (records, report) = (
        scores(model, data),
        sorted((data / "out").glob("re*.[jc]s[ov]*"))[:2],
    )
    report.write_bytes(report.read_bytes() + b"my notes")
    with pytest.raises(FileExistsError, match=r"report\.csv"):
        scores(model, data)
    report.unlink()
    lines = records.read_text().splitlines(keepends=True)
    for bad in ("\0\0\n", "[]\n", '{"image": 1}\n', lines[2].replace("mae", "mse")):
        records.write_text("".join([*lines[:2], bad, *lines[3:]]))
        with pytest.raises(ValueError, match=r"records\.jsonl is damaged.* line 3"):
            scores(model, data)
    records.write_text("".join(lines[:2] + lines[3:]))
    assert [r.scores for r in scores(model, data).records] == [r.scores for r in first.records]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p: p.logit(1e-3), "values from -.*sigmoid"),
        (lambda p: p * torch.nan, "NaN"),
        (lambda p: torch.cat([1 - p, p], 1), r"shape \(1, 2, 64, 64\)"),
        (lambda p: p.flatten(), r"shape \(4096,\)"),
        (lambda p: (p, p), "a tuple"),
    ],
)
def test_what_is_no_map_of_probabilities_is_refused(model, data, spoil, words):
    with pytest.raises(ValueError, match=f"'m' returned {words}"):
        scores(model, data, m=lambda photo, iters: spoil(red(photo, iters)))


def test_a_map_may_lack_its_axes_or_be_an_array(model, data):
    report = scores(model, data, a=red, b=lambda photo, iters: red(photo, iters)[0, 0].numpy())
    assert report.rows[1].after == report.rows[2].after


def test_a_method_that_changes_the_model_moves_no_other_column(model, data):
    def vandal(photo, iters):
        model.head.weight.data *= -1
        model.train()(to_input(photo[None] / 255))
        return red(photo, iters)

    def run(**methods):
        report = evaluate(
            model, data, "clean", methods=methods, iters=0, host=HOST, metrics=["mae"]
        )
        return [record.scores for record in report.records if record.method != "vandal"]

    assert run(ours=Adapter(model, HOST)) == run(vandal=vandal, ours=Adapter(model, HOST))
    with pytest.raises(ValueError, match=r"'vandal' changed the model .*head\.weight"):
        run(other=through(model.eval()), vandal=vandal)


def test_large_photos_are_read_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    for name, side in (("small.png", 64), ("large.png", 5100)):
        Image.new("1", (side, side)).save(tmp_path / name)
    assert background.spare_threads(None, [tmp_path / "small.png", tmp_path / "absent"]) == 4
    assert background.spare_threads(None, tmp_path.iterdir()) == 0


def test_train_resumes_only_into_its_own_model(model, data, monkeypatch):
    def run(model, **options):
        train(model, data, data / "out", recipe=RECIPE, **options)
        return model.state_dict()

    def interrupted(loop, network, batch, reached, group):
        if reached.step == 3:
            raise KeyboardInterrupt
        return step(loop, network, batch, reached, group)

    start, other, step = copy.deepcopy(model), shifted(model, 0.01), Loop._step
    train(whole := copy.deepcopy(model), data, recipe=RECIPE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_step", interrupted)
        run(model)
    with pytest.raises(ValueError, match=r"another model: its 'head\.bias'"):
        run(other)
    assert torch.equal(other.head.weight, start.head.weight)
    for resumed in (run(model), run(model), run(start), run(Tiny(), replace_weights=True)):
        torch.testing.assert_close(resumed, whole.state_dict(), rtol=0, atol=0)


def test_train_tells_data_in_memory_apart(model, data, scenes):
    pairs = [((255 * photo).byte(), mask) for photo, mask in zip(*scenes, strict=True)]
    train(model, pairs[:2], data / "out", recipe=RECIPE)
    with pytest.raises(ValueError, match="another data"):
        train(model, pairs[2:4], data / "out", recipe=RECIPE)


def test_train_and_fit_go_on_without_unreadable_files(model, data):
    pairs = [(data / f"Imgs/{k}.png", data / f"GT/{k}.png") for k in range(4)]
    expected = train(copy.deepcopy(model), pairs[2:], recipe=RECIPE, validation=pairs[2:]).history
    pairs[0][0].write_bytes(pairs[0][0].read_bytes()[:200])
    pairs[1][1].write_text("no picture")
    with pytest.warns(UserWarning, match=r"left out of the fit.*[01]\.png") as caught:
        assert Adapter(model).fit(data, data, steps=3).fitted
    assert len(caught) == 2
    with pytest.warns(UserWarning, match="left out"):
        training = train(model, data, recipe=RECIPE, validation=data)
    assert (training.history, list(training.failures)) == (expected, ["0.png", "1.png"])
    with pytest.raises(ValueError, match=r"No image .* be read"):
        Adapter(model).fit(pairs[:2])


def test_layers_that_hold_modules_train_too(model, data):
    model.decoder[1] = BatchNormAct2d(10, apply_act=False)
    model.head = nn.utils.parametrizations.weight_norm(model.head)
    modes = set()
    model.head.register_forward_hook(lambda layer, *_: modes.add((layer.training, model.training)))
    train(model.eval(), data, recipe=RECIPE)
    assert model.decoder[1].num_batches_tracked == 4
    assert (True, False) in modes
