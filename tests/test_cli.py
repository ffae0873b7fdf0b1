"""The commands, on folders as people have them."""

import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

import camotta
from camotta.cli import main, options
from camotta.imaging import folders


@pytest.fixture
def run(model, tmp_path):
    torch.save({"model": {f"module.{k}": v for k, v in model.state_dict().items()}}, tmp_path / "w")
    own = ["--model", "networks:Tiny", "--checkpoint", tmp_path / "w", "--size", 64]
    return lambda *words: main([str(word) for word in (*words, *own, "--device", "cpu")])


def test_fit_predict_and_score(run, model, folder, capsys):
    saved = folder / "a.safetensors"
    assert run("fit", folder, "--steps", 3, "-o", saved) == 0
    assert run("fit", folder, "-o", saved) == 1
    assert run("predict", folder, "--adapter", saved, "--iters", 2, "-o", folder / "out") == 0
    expected = camotta.Adapter.load(saved, model)(folder / "Imgs/3.png", 2)[0, 0] * 255
    assert np.array_equal(Image.open(folder / "out/3.png"), expected.round())
    capsys.readouterr()
    assert main(["score", str(folder / "out"), str(folder), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert list(scores) == ["s_measure", "e_measure", "weighted_f", "mae", "count"]
    assert scores["count"] == 8 and scores["s_measure"] > 0.7


def test_train_and_inspect(run, folder, capsys):
    assert run("train", folder, "-o", folder / "out", "--epochs", 1, "--hcl") == 0
    assert (folder / "out/adapter.safetensors").exists()
    assert run("inspect", folder / "Imgs/0.png") == 0
    printed = capsys.readouterr()
    assert "stages.2" in printed.out and printed.err.count("Running on cpu\n") == 2


@pytest.mark.parametrize("command", [["predict"], ["evaluate", "--conditions", "clean"]])
def test_an_unreadable_file_is_reported_and_can_be_mended(run, folder, capsys, command):
    damaged, words = folder / "Imgs/0.png", [command[0], folder, *command[1:], "-o", folder / "out"]
    sound = damaged.read_bytes()
    damaged.write_bytes(sound[:200])
    assert run(*words) == 1
    printed = capsys.readouterr()
    assert "0.png is left out" in printed.err and " 7 " in f" {printed.out}"
    damaged.write_bytes(sound)
    assert run(*words) == 0
    assert run(*words, "--iters", 3) == 1
    assert "another iters" in capsys.readouterr().err
    shutil.copy(folder / "Imgs/1.png", damaged)
    assert run(*words) == 1


def test_predict_overwrites_nothing(run, folder, capsys):
    before = {path: path.read_bytes() for path in folder.glob("*/*")}
    assert run("predict", folder, "-o", folder / "Imgs") == 1
    assert run("predict", folder, "-o", folder / "GT") == 1
    assert {path: path.read_bytes() for path in folder.glob("*/*")} == before
    Image.open(folder / "Imgs/1.png").save(folder / "Imgs/0.JPG")
    assert run("predict", folder, "--iters", 0, "-o", folder / "out") == 0
    assert {"0.JPG.png", "0.png.png", "1.png"} < {path.name for path in folder.glob("out/*")}


def test_a_failed_write_leaves_no_part_and_resumes(run, folder, monkeypatch, capsys):
    calls, fsync = iter(range(99)), os.fsync

    def filling_up(file):
        if next(calls) > 3:
            raise OSError("No space left on device")
        fsync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling_up)
        assert run("predict", folder, "--iters", 0, "-o", folder / "out") == 1
    assert "No space" in capsys.readouterr().err
    assert len(list(folder.glob("out/*.png"))) == 1 and not list(folder.glob("out/.*"))
    assert run("predict", folder, "--iters", 0, "-o", folder / "out") == 0
    assert len(list(folder.glob("out/*.png"))) == 8


def test_bad_models_name_the_cause(folder, capsys):
    cases = {"nowhere:build": "Cannot import", "networks:Nope": "'Nope'", "os:getcwd": "not a str"}
    for name, message in cases.items():
        assert main(["inspect", str(folder / "Imgs/0.png"), "--model", name]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_named(folder, capsys, device):
    words = ["inspect", str(folder / "Imgs/0.png"), "--model", "networks:Tiny", "--device", device]
    assert main(words) == 1
    assert f"Cannot run on {device}; choose another --device" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "chosen"), [(None, "cuda:3"), ("cuda", "cuda:3"), ("cuda:0", "cuda:0")]
)
def test_each_process_takes_its_own_gpu(monkeypatch, given, chosen):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    assert options._device(given) == torch.device(chosen)


def test_names_in_any_case_with_accents_and_strays(folder):
    (folder / "Imgs").rename(images := folder / "IMAGES")
    (folder / "GT").rename(masks := folder / "Ground_Truth")
    (images / "0.png").rename(images / "Café frog.PNG")
    (masks / "0.png").rename(masks / unicodedata.normalize("NFD", "café Frog.png"))
    for stray in ("Thumbs.db", "._1.png", "notes.txt"):
        (images / stray).write_text("x")
    assert len(folders.labelled(folder)) == 8
    shutil.copy(masks / "1.png", masks / "1.bmp")
    with pytest.raises(ValueError, match=r"ambiguous: 1\.bmp, 1\.png"):
        folders.labelled(folder)


def test_predict_takes_or_reports_every_photo(run, folder, capsys):
    photo = Image.open(folder / "Imgs/0.png")
    for name in ("a.TGA", "b.jp2", "c.pcx", "Imgs/d.gif"):
        photo.save(folder / name)
    photo.save(folder / "download", "JPEG")
    for name in ("LICENSE", "features.h5", "paper.pdf", "phone.heic"):
        (folder / name).write_text("not a picture")
    assert run("predict", folder, "--iters", 0, "-o", folder / "out") == 1
    assert capsys.readouterr().err.count("is left out") == 1
    assert {path.stem for path in folder.glob("out/*.png")} == {*"01234567abcd", "download"}
    assert folders.list_images(folder, folders.MASK_FOLDERS) == sorted(folder.glob("GT/*"))


def test_the_published_maps_score_as_in_pysodmetrics(shared, capsys):
    folders = shared / "data/predictions/AINet-CAMO", shared / "data/test/CAMO/GT"
    assert main(["score", *map(str, folders), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out).values()
    assert [round(value, 4) for value in scores] == [0.8380, 0.9080, 0.7896, 0.0567, 250]
