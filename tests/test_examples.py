"""The examples and the docs' snippets, run as a reader would run them."""

import importlib
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import camotta
from camotta.evaluation import scene

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TINY = ["--model", f"{ROOT}/tests/networks.py:Tiny", "--size", "64"]


def in_new_process(folder, *words):
    return subprocess.check_output([sys.executable, *words], cwd=folder, text=True)


def example(name):
    (path,) = ROOT.glob(f"*/{name}.py")
    return path


def test_the_demo_improves_its_mask(shipped, tmp_path):
    printed = in_new_process(tmp_path, "-m", "camotta", "demo")
    before, after = map(float, re.findall(r"\d\.\d+", printed))
    assert after > before
    assert "non-commercial" in printed
    assert Image.open(tmp_path / "camotta-demo.png").width == 5 * 448


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script as `python` would, but with torch already imported. Gives what it printed."""

    def run(name, *options):
        monkeypatch.syspath_prepend(example(name).parent)
        monkeypatch.setattr(sys, "argv", [name, *options])
        runpy.run_path(str(example(name)), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def few_steps(monkeypatch):
    """For tests that ask whether code runs, and not what it gains."""
    steps = camotta.Method.steps
    monkeypatch.setattr(camotta.Method, "steps", lambda *args: min(steps(*args), 2))


@pytest.fixture
def figures_of(model, run, monkeypatch):
    """Runs an example on the tests' detector and its tinted scenes, to spare the training."""

    def tinted(size, seed):
        picture, mask = scene(size, seed)
        return picture.lerp(torch.tensor([0.9, 0.2, 0.2]).view(3, 1, 1), 0.6 * mask), mask

    def figures(name, *options):
        return [*map(float, re.findall(r"\d\.\d+", run(name, "--size", "64", *options)))]

    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("models.train_small_detector", lambda *_: model)
    monkeypatch.setattr("camotta.evaluation.scene", tinted)
    return figures


def test_a_photo_is_adapted(figures_of, tmp_path):
    before, after = figures_of("adapt_photo", "--condition", "noise:4")
    assert after > before
    assert (tmp_path / "small_detector.png").exists()


def test_the_loop_example_repairs_noisy_frames(figures_of):
    bare, adapted, streamed = figures_of(
        "inference_loop", "--frames", "6", "--condition", "noise:4"
    )
    assert max(adapted, streamed) < 0.8 * bare


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("own_method", "--size 32 --training-steps 8 --images 2 --iters 1", "| ours "),
        ("fit_third_party", "--images 8 --steps 5", "after fit"),
        ("benchmark_loss", "--repeats 2 --shapes 2x3x35x41", "2x3x35x41 | camotta"),
    ],
)
def test_scripts_that_need_no_data_run(run, few_steps, name, options, expected):
    assert expected in run(name, *options.split())


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_use_documented_names_only(path):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for module, names in re.findall(r"from (camotta\S*) import (.*)", path.read_text()):
        assert set(names.split(", ")) <= set(importlib.import_module(module).__all__)
        assert all(re.search(rf"[`.]{name}[`(]", manual) for name in names.split(", "))


def test_the_benchmark(tmp_path):
    options = ["--calls", "1", "--steps", "2", "--methods", "baseline", "paper"]
    printed = in_new_process(tmp_path, example("benchmark"), *TINY, *options)
    assert "Plain PyTorch / `Config.paper()`" in printed


def test_the_robustness_table(folder, run, few_steps):
    options = ["--test", ".", "--images", "2", "--set-aside", "0", "--suites", "noise"]
    assert "Won back" in run("robustness", *TINY, *options)


def test_the_tables_for_clean_photos(folder, run):
    options = ["--test", ".", "--images", "2", "--set-aside", "0", "--ablate"]
    assert "| no TAG |" in run("clean_photos", *TINY, *options)


def snippets(page):
    """Blocks marked `py` instead of `python` need a download or another project's code."""
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore:Every image")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_snippets(page, model, noisy, folder, few_steps, monkeypatch):
    monkeypatch.chdir(folder)
    for name in ("Imgs", "GT"):
        shutil.copytree(name, f"data/{name}")
    Image.open("Imgs/0.png").save("photo.jpg")
    shutil.copy("GT/0.png", "depth.png")
    scope = {"camotta": camotta, "model": model, "x": noisy, "image": noisy, "frames": noisy}
    for snippet in snippets(page):
        exec(snippet, scope)
    assert 0 <= scope["mask"].min() <= scope["mask"].max() <= 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:=]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(
            r"^#+ (.*)", target.read_text("utf-8") if anchor else "", re.MULTILINE
        )
        slugs = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
        assert not anchor or anchor in slugs, f"{file}#{anchor}"
