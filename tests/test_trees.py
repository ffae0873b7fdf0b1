"""`predict` on trees of photos: where results go, what they say, and what a later run redoes."""

import base64
import io
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote_to_bytes

import numpy as np
import pytest
from cards import BOX, box_of, files, photo, picture, predict, rows, stamps
from PIL import Image
from test_released_files import LATER, fixed_model
from torchvision.transforms.functional import to_pil_image

import camotta
from camotta.evaluation import Degradation
from camotta.prediction import drawing, entries, page

FIRST, SECOND = "north/DCIM/100EK113/IMG_0001", "south/DCIM/100EK113/IMG_0001"


@pytest.fixture
def tree(tmp_path):
    photo(tmp_path / f"tree/{FIRST}.JPG")
    photo(tmp_path / f"tree/{SECOND}.JPG", None)
    return tmp_path / "tree"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Page(HTMLParser):
    def __init__(self, output):
        super().__init__()
        self.tags, self.names = [], []
        self.text = (output / "results.html").read_text("utf-8")
        self.feed(self.text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if [tag for tag, _ in self.tags[-2:]] == ["figcaption", "bdi"] and data.strip():
            self.names.append(data)

    def values(self, name):
        return [attrs[name] for _, attrs in self.tags if name in attrs]


def test_the_output_mirrors_the_tree_with_a_row_for_each_photo(tree, out):
    masks, failures = predict(tree, out, overlays=True)
    assert (masks, failures) == ({tree / f"{x}.JPG": out / f"{x}.png" for x in (FIRST, SECOND)}, {})
    assert files(out / "overlays").keys() == {f"{FIRST}.jpg", f"{SECOND}.jpg"}
    marked, empty = rows(out)
    assert (marked["image"], marked["mask"]) == (f"{FIRST}.JPG", f"{FIRST}.png")
    assert (marked["status"], marked["area"], box_of(marked)) == ("bare", "0.125", BOX)
    assert (empty["area"], empty["quality"], empty["box_left"]) == ("0", "0.0000", "")


def test_a_row_tells_what_a_call_does(model, scenes, tmp_path, out, unguided):
    to_pil_image(Degradation("noise:3")(scenes[0][:1])[0]).save(path := tmp_path / "noisy.png")
    adapter = camotta.Adapter(model)
    camotta.predict(adapter, path, out, 1)
    result, (row,) = adapter.run(path, 1), rows(out)
    assert "noise" in result.faults[0]
    assert (row["status"], row["faults"]) == (result.status, "+".join(result.faults[0]))
    assert float(row["quality"]) == pytest.approx(result.quality.item(), abs=1e-4)
    assert float(row["area"]) == pytest.approx((result.mask >= 0.5).numpy().mean(), abs=1e-5)
    before, after = Page(out).values("src")
    assert before != after


def test_what_computers_leave_on_a_card_is_passed_over(tree, out):
    for name in (
        *(".Trashes/501/a.jpg", "$RECYCLE.BIN/a.jpg", "System Volume Information/a.jpg"),
        *("__MACOSX/a.jpg", "north/@eaDir/a.jpg", "north/._IMG_0001.JPG", "north/._clip.AVI"),
        *(f"{FIRST}.CR2", "north/Thumbs.db", "north/GOPR0001.THM"),
    ):
        photo(tree / name)
    (tree / "MISC").mkdir()
    os.mkfifo(tree / "pipe.jpg")
    photo(tree / "south/only.NEF")
    with pytest.warns(UserWarning, match=r"^1 raw files, such as .*only\.NEF"):
        assert not predict(tree, out).failures
    assert files(out, "*.png").keys() == {f"{FIRST}.png", f"{SECOND}.png"}


def test_links_are_followed_once_and_never_upwards(tree, out, tmp_path):
    photo(tmp_path / "beside/a.jpg")
    photo(tmp_path / "disk/b.jpg")
    links = {"north/loop": tree, "up": tmp_path, "alias": tree / "north", "self": tree / "self"}
    for name, target in (links | {"east": tmp_path / "disk", "gone.jpg": out / "no"}).items():
        (tree / name).symlink_to(target)
    with pytest.warns(UserWarning, match="gone.jpg is left out"):
        assert list(predict(tree, out).failures) == ["gone.jpg"]
    assert files(out, "*.png").keys() == {f"{FIRST}.png", f"{SECOND}.png", "east/b.png"}


def test_what_cannot_be_read_gets_a_row_and_the_rest_go_on(tree, out, monkeypatch):
    def iterdir(path, usual=Path.iterdir):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return usual(path)

    (tree / "locked").mkdir()
    (tree / f"{SECOND}.JPG").write_bytes(b"")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="is left out"):
        patch.setattr(Path, "iterdir", iterdir)
        assert list(predict(tree, out).masks) == [tree / f"{FIRST}.JPG"]
    assert [(row["image"], row["status"]) for row in rows(out)] == [
        *((f"{FIRST}.JPG", "bare"), ("locked", "unreadable"), (f"{SECOND}.JPG", "unreadable"))
    ]
    assert "Permission denied" in rows(out)[1]["error"] and "2 files could not" in Page(out).text
    photo(tree / f"{SECOND}.JPG")
    predict(tree, out)
    assert [row["status"] for row in rows(out)] == ["bare", "bare"]


def test_later_photos_and_overlays_are_added_without_redoing_the_rest(tree, out, monkeypatch):
    predict(tree, out)
    done, read, usual = stamps(out), [], entries.file_digest
    monkeypatch.setattr(entries, "file_digest", lambda path: read.append(path) or usual(path))
    added = [photo(tree / f"{FIRST}.bmp"), photo(tree / "west/IMG_0001.JPG")]
    predict(tree, out)
    assert sorted(path for path in read if tree in path.parents) == added
    assert stamps(out).items() > done.items()
    assert stamps(out).keys() - done == {f"{FIRST}.bmp.png", "west/IMG_0001.png"}
    table = rows(out)
    monkeypatch.delattr(camotta.Adapter, "run")
    predict(tree, out, overlays=True)
    assert (len(files(out / "overlays")), rows(out)) == (4, table)


def test_another_photo_under_a_known_name_is_refused_until_its_results_are_gone(tree, out):
    predict(tree, out, overlays=True)
    os.utime(tree / f"{FIRST}.JPG", (0, 0))
    predict(tree, out)
    photo(tree / f"{SECOND}.JPG")
    for name in (f"{SECOND}.png", f"overlays/{SECOND}.jpg"):
        with pytest.raises(ValueError, match=f"another photo than .*{SECOND}"):
            predict(tree, out)
        (out / name).unlink()
    # As if another process had made the first mask.
    (out / "predictions.jsonl").rename(out / "predictions-1.jsonl")
    predict(tree, out)
    assert [row["area"] for row in rows(out)] == ["0.125", "0.125"]


@pytest.mark.parametrize(
    ("names", "inputs", "expected"),
    [
        ("Imgs/a GT/a Edge/a GT_Instance/a", ".", "a"),
        ("x/Imgs/a x/GT/a y/Imgs/a y/GT/a", ".", "x/Imgs/a y/Imgs/a"),
        ("photos/a more/b", ".", "photos/a more/b"),
        ("masks/a edge/a", ".", "masks/a edge/a"),
        ("x/a y/b", "x y", "a b"),
        ("x/a y/a", "x y", "x/a y/a"),
        ("x/a y/a", "x/a.jpg y/a.jpg x", "x/a y/a"),
        ("x/DCIM/a y/DCIM/b", "x y", "x/DCIM/a y/DCIM/b"),
    ],
)
def test_where_masks_go(tmp_path, out, names, inputs, expected):
    for name in names.split():
        photo(tmp_path / f"in/{name}.jpg")
    predict([tmp_path / "in" / name for name in inputs.split()], out)
    assert files(out, "*.png").keys() == {f"{name}.png" for name in expected.split()}


def test_a_mask_keeps_its_place_when_the_tree_grows_or_is_named_otherwise(tmp_path, out):
    photo(tmp_path / "in/photos/a.jpg")
    predict(tmp_path / "in", out)
    predict(tmp_path / "in/photos", out)
    photo(tmp_path / "in/more/a.jpg")
    predict(tmp_path / "in", out)
    assert [row["mask"] for row in rows(out)] == ["more/a.png", "a.png"]


def test_results_inside_the_tree_are_not_taken_for_photos(tree):
    for _ in range(2):
        assert len(predict(tree, tree / "out", overlays=True).masks) == 2
    with pytest.warns(UserWarning, match="out holds camotta's results"):
        assert len(predict(tree, tree / "other").masks) == 2


@pytest.mark.parametrize("output", [".", "north", "north/DCIM/100EK113"])
def test_no_output_goes_among_the_photos(tree, output):
    with pytest.raises((ValueError, FileExistsError), match="choose another output folder"):
        predict(tree, tree / output)
    assert len(files(tree)) == 2


@pytest.mark.parametrize(
    "name", ["results.csv", "results.html", f"{FIRST}.png", f"overlays/{FIRST}.jpg"]
)
def test_other_peoples_files_are_left(tree, out, name):
    mine = photo(out / name).read_bytes()
    with pytest.raises(FileExistsError, match=re.escape(name)):
        predict(tree, out, overlays=True)
    assert [path.read_bytes() for path in files(out).values()] == [mine]


def test_an_entry_outlives_an_editor_that_drops_the_last_newline(tree, out):
    predict(tree, out)
    done, log = stamps(out), out / "predictions.jsonl"
    log.write_text(log.read_text().rstrip())
    photo(tree / "west/a.jpg")
    predict(tree, out)
    assert stamps(out).items() > done.items() and len(rows(out)) == 3


def test_an_edited_table_is_kept_and_a_damaged_entry_is_named(tree, out):
    predict(tree, out)
    table, log = (out / "results.csv").read_bytes(), out / "predictions.jsonl"
    (out / "results.csv").write_bytes(table + b"a fox")
    with pytest.raises(FileExistsError, match=r"results\.csv"):
        predict(tree, out)
    (out / "results.csv").unlink()
    first, second = log.read_text().splitlines(keepends=True)
    log.write_text(first + "[]\n")
    with pytest.raises(ValueError, match=r"predictions\.jsonl is damaged.* line 2"):
        predict(tree, out)
    (out / f"{SECOND}.png").unlink()
    for unfinished in (second[:5], second[:99], "\0" * 9):
        log.write_text(first + unfinished)
        predict(tree, out)
        assert (out / "results.csv").read_bytes() == table
        (out / f"{SECOND}.png").unlink()


def test_names_stay_text(tree, out):
    names = ['=HYPERLINK("x")', "<img src=x onerror=alert(1)>", "a,b\nc&amp;'", "javascript:#?%41"]
    for name in (*names, "Füchsin 狐", os.fsdecode(b"\xe9")):
        photo(tree / f"{name}.jpg")
    (tree / "@<script>.jpg").touch()
    with pytest.warns(UserWarning, match="left out"):
        predict(tree, out, overlays=True)
    expected = {f"{name}.jpg" for name in (*names, "Füchsin 狐", r"\udce9")}
    cells = [cell for row in rows(out) for cell in row.values()]
    assert expected - {*cells} == {f"{names[0]}.jpg"} and f"'{names[0]}.jpg" in cells
    assert not any(cell.startswith(("=", "@")) for cell in cells)
    shown = Page(out)
    assert expected < {*shown.names}
    assert [tag for tag, _ in shown.tags].count("script") == 1
    assert all(source.startswith("data:image/") for source in shown.values("src"))
    assert len(links := shown.values("href")) == 1 + 2 * 8
    assert not any(re.search("[:#?]", link) for link in links)
    assert all((out / os.fsdecode(unquote_to_bytes(link))).is_file() for link in links)


def test_the_least_trusted_come_first_and_empty_frames_give_way(tmp_path, out, monkeypatch):
    for name, red in (("a", 255), ("b", 130), ("c", 110), ("d", 30)):
        photo(tmp_path / f"in/{name}.png", red=red)
    predict(tmp_path / "in", out)
    by_quality = [row["image"] for row in sorted(rows(out), key=lambda row: row["quality"])]
    assert Page(out).names == by_quality == ["d.png", "c.png", "b.png", "a.png"]
    monkeypatch.setattr(page, "MOST_CARDS", 2)
    predict(tmp_path / "in", out)
    assert Page(out).names == ["c.png", "b.png"] and "Only 2 of 4" in Page(out).text


def test_a_turned_photo_has_an_upright_box_overlay_and_preview(tmp_path, out):
    exif = Image.Exif()
    exif[274] = 6
    picture().transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "a.png", exif=exif)
    predict(path, out, overlays=True)
    overlay = Image.open(out / "overlays/a.jpg")
    assert (box_of(rows(out)[0]), overlay.size, dict(overlay.getexif())) == (BOX, (64, 48), {})
    url = Page(out).values("src")[1]
    outline = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA")
    assert outline.getbbox() == (14, 6, 42, 26) and outline.getpixel((20, 12))[3] == 0


@pytest.mark.parametrize(
    ("box", "changed"),
    [
        ((100, 100, 200, 150), (95, 95, 205, 155)),
        ((600, 400, 601, 401), (595, 395, 606, 406)),
        ((0, 100, 6, 150), (0, 95, 11, 155)),
        ((0, 0, 1200, 800), (0, 0, 1200, 800)),
    ],
)
def test_an_outline_surrounds_the_object_and_hides_none_of_it(box, changed):
    plain, mask = picture(None, size=(1200, 800)), Image.new("L", (1200, 800), 127)
    assert drawing.overlay(plain, mask) == plain
    mask.paste(128, box)
    drawn = Image.fromarray((np.asarray(drawing.overlay(plain, mask)) != plain).any(2))
    assert drawn.getbbox() == changed
    assert not drawn.getpixel(((box[0] + box[2]) // 2, (box[1] + box[3]) // 2))
    nothing = Image.new("L", mask.size)
    preview = drawing.preview(plain, nothing, mask)
    assert preview.before != preview.after


def test_an_interrupted_run_reports_what_it_has(tree, out, monkeypatch):
    def once(*args, usual=camotta.Adapter.run):
        if calls.pop():
            raise KeyboardInterrupt
        return usual(*args)

    calls = [True, False]
    monkeypatch.setattr(camotta.Adapter, "run", once)
    with pytest.raises(KeyboardInterrupt):
        predict(tree, out)
    assert Page(out).names == [row["image"] for row in rows(out)] == [f"{FIRST}.JPG"]


def test_a_released_folder_gains_rows_and_overlays_and_keeps_its_masks(out, unguided):
    adapter = camotta.Adapter.load(LATER / "adapter.safetensors", fixed_model())
    done = stamps(shutil.copytree(LATER / "masks", out))
    with pytest.warns(UserWarning, match=r"0\.2\.0 or earlier"):
        camotta.predict(adapter, LATER / "data", out, 1, overlays=True)
    old, new = rows(out)
    assert stamps(out).items() > done.items() and len(files(out / "overlays")) == 2
    assert (old["status"], old["quality"], new["status"] != "unrecorded") == (
        "unrecorded",
        "",
        True,
    )
    area = (np.asarray(Image.open(out / "0.png")) >= 128).mean()
    assert float(old["area"]) == pytest.approx(area, abs=1e-5)
    assert Page(out).names == ["Imgs/1.png", "Imgs/0.png"]
