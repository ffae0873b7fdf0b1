"""Data sets with a directory per sequence, and PASCAL VOC's layout."""

import cards
import pytest
from PIL import Image

import camotta
from camotta.evaluation import score_folder
from camotta.imaging import folders

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Stems repeat across sequences, and each sample has its own box, so a wrong pairing scores badly.
SAMPLES = {
    ("bear", "0"): (0, 8, 16, 24),
    ("bear", "1"): (24, 8, 40, 24),
    ("fox", "0"): (48, 8, 64, 24),
}
LAYOUTS = {
    "MoCA-Mask": ("{sequence}/Imgs/{stem}.jpg", "{sequence}/GT/{stem}.png"),
    "nested": ("set/{sequence}/Frame/{stem}.jpg", "set/{sequence}/GT/{stem}.png"),
    "DAVIS": ("JPEGImages/480p/{sequence}/{stem}.jpg", "Annotations/480p/{sequence}/{stem}.png"),
    "VOC": ("JPEGImages/{sequence}{stem}.jpg", "SegmentationClass/{sequence}{stem}.png"),
}


def write_mask(path, box):
    path.parent.mkdir(parents=True, exist_ok=True)
    mask = Image.new("L", (64, 48))
    mask.paste(255, box)
    mask.save(path)


def write_dataset(root, layout):
    for (sequence, stem), box in SAMPLES.items():
        image_name, mask_name = (x.format(sequence=sequence, stem=stem) for x in LAYOUTS[layout])
        cards.photo(root / image_name, box)
        write_mask(root / mask_name, box)
        if layout == "VOC":
            for name in ("SegmentationObject", "SegmentationClassAug"):
                write_mask(root / name / f"{sequence}{stem}.png", (0, 40, 8, 48))
            (root / "Annotations").mkdir(exist_ok=True)
            (root / "Annotations" / f"{sequence}{stem}.xml").write_text("<annotation/>")
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_predict_score_and_evaluate_read_layout(tmp_path, layout):
    root = write_dataset(tmp_path / "data", layout)
    mask_paths, _ = cards.predict(root, tmp_path / "maps", overlays=True)
    assert [path.suffix for path in mask_paths] == [".jpg"] * 3

    options = {
        "methods": {"saved": tmp_path / "maps"},
        "output": tmp_path / "out",
        "metrics": "mae",
    }
    report = camotta.evaluate(cards.red_finder(), root, "clean", save_masks=True, **options)

    assert [(row.method, row.count) for row in report.rows] == [("saved", 3), ("none", 3)]
    assert max(row.after for row in report.rows) < 0.001
    for directory in ("maps", "out/masks/clean/none/data"):
        scores = score_folder(tmp_path / directory, root, "mae")
        assert (scores.count, scores.means["mae"]) == (3, pytest.approx(0, abs=0.001))


@pytest.mark.parametrize("template", ["{}/{}.png", "{}/Pred/{}.png"])
def test_score_folder_pairs_maps_by_sequence(tmp_path, template):
    root = write_dataset(tmp_path / "data", "MoCA-Mask")
    for key, box in SAMPLES.items():
        write_mask(tmp_path / "maps" / template.format(*key), box)
    (root / "bear/loop").symlink_to(root)
    for sequence in ("bear", "fox"):
        write_mask(root / f"__MACOSX/{sequence}/GT/0.png", cards.BOX)
    assert score_folder(tmp_path / "maps", root, "mae")[:2] == ({"mae": 0}, 3)


def test_train_reports_each_unreadable_frame_of_same_name(tmp_path):
    root = write_dataset(tmp_path, "MoCA-Mask")
    for path in root.glob("*/Imgs/0.jpg"):
        path.write_bytes(b"")
    recipe = camotta.Recipe(epochs=1, batch_size=1, precision="float32")
    with pytest.warns(UserWarning, match="is left out"):
        assert len(camotta.train(cards.red_finder(), root, recipe=recipe).failures) == 2


@pytest.mark.parametrize("held_out_name", ["Test", "val", "TestDataset_per_sq"])
def test_labelled_rejects_pooling_of_splits(tmp_path, held_out_name):
    for name in ("train", held_out_name):
        write_dataset(tmp_path / name, "MoCA-Mask")
    with pytest.raises(ValueError, match=f"splits 'train' and '{held_out_name}'"):
        folders.labelled(tmp_path)


def test_labelled_reports_sequence_without_masks(tmp_path):
    cards.photo(write_dataset(tmp_path, "MoCA-Mask") / "owl/Imgs/0.jpg")
    with pytest.warns(UserWarning, match="1 files have no partner.*owl"):
        assert len(folders.labelled(tmp_path)) == 3
