"""Tables, figures and merged reports."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from camotta import Host, evaluate
from camotta.cli import main
from camotta.evaluation import Report, merge
from camotta.evaluation.records import Record


def report(protocol=None, **scores):
    """Takes `SET_METHOD=(S, MAE)`."""
    records = [
        Record(f"{name.split('_')[0]}/a.jpg", "clean", name.split("_")[1], 1.0, values)
        for name, pair in scores.items()
        for values in [dict(zip(("s_measure", "mae"), pair, strict=True))]
    ]
    return Report(protocol or {}, records)


def cells(text):
    lines = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line] for line in lines if "---" not in line[0]]


def test_the_table_has_methods_down_and_the_best_in_bold():
    table = report(A_none=(0.7, 0.1), A_x=(0.8, 0.2), B_none=(0.5001, 0.3), B_x=(0.5004, 0.2))
    assert cells(table.to_markdown()) == [
        ["Method", "A S", "A MAE", "B S", "B MAE"],
        ["none", "0.700", "**0.100**", "**0.500**", "0.300"],
        ["x", "**0.800**", "0.200", "**0.500**", "**0.200**"],
    ]
    latex = table.to_latex()
    assert r"x & \textbf{0.800} & 0.200 & \textbf{0.500} & \textbf{0.200} \\" in latex
    assert r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}" in latex and "{lcccc}" in latex
    assert cells(table.to_markdown(metrics=["mae"]))[0] == ["Method", "A MAE", "B MAE"]
    with pytest.raises(ValueError, match="holds no 'max_f'"):
        table.to_latex(metrics=["max_f"])


@pytest.mark.parametrize(
    ("name", "markdown", "latex"),
    [
        ("a_b & 5% #1", r"a_b \& 5% #1", r"a\_b \& 5\% \#1"),
        (r"\input{x}", r"\\input{x}", r"\textbackslash{}input\{x\}"),
        ("[1] _a_|*b*", r"\[1\] \_a\_\|\*b\*", r"{[}1{]} \_a\_\textbar{}{*}b{*}"),
        ("<b>$x$", r"\<b\>\$x\$", r"\textless{}b\textgreater{}\$x\$"),
        ("λ≤1\n\n--e\u0301", "λ≤1 --é", r"$\lambda$$\leq$1 -{}-é"),
        ("\udce9", r"\\udce9", r"\textbackslash{}udce9"),
    ],
)
def test_names_stay_text(name, markdown, latex):
    records = [Record(f"{name}/a", name, method, 1.0, {"mae": 0.5}) for method in ("none", name)]
    table = Report({}, records)
    assert table.to_markdown().count(markdown) == 4
    assert table.to_latex().count(latex) == 3
    assert str(table).count(markdown) == 6


def test_runs_of_one_model_share_their_rows():
    a, b = report(A_none=(0.7, 0.1), A_x=(0.8, 0.1)), report(A_none=(0.7, 0.1), A_y=(0.6, 0.1))
    merged = merge([a, b, report(B_none=(0.4, 0.1), B_x=(0.5, 0.1))], {"x": "Ours"})
    assert cells(merged.to_markdown(metrics="s_measure"))[1:] == [
        ["none", "0.700", "0.400"],
        ["Ours", "**0.800**", "**0.500**"],
        ["y", "0.600", "-"],
    ]


def test_each_named_model_is_its_own_methods_baseline(tmp_path):
    a = report({"size": 32}, A_none=(0.7, 0.1), A_x=(0.8, 0.1))
    b = report({"size": 64}, A_none=(0.3, 0.1), A_x=(0.5, 0.1))
    merge({"P": a, "Q": [b]}).to_json(tmp_path / "both.json")
    merged = merge([tmp_path / "both.json"])
    gains = {row.method: row.gain for row in merged.rows if row.metric == "s_measure"}
    assert gains == pytest.approx({"P": 0, "P + x": 0.1, "Q": 0, "Q + x": 0.2})
    assert merged.protocol == {"size": "32 for P; 64 for Q"}


def test_what_cannot_be_compared_is_not_merged(tmp_path):
    a = report({"weights": "a"}, A_none=(0.7, 0.1), A_x=(0.8, 0.1))
    other_photo = Report({}, [record._replace(image="A/b.jpg") for record in a.records])
    (tmp_path / "report.json").write_text('{"protocol": {}, "records": [{"image": 1}]}')
    cases = {
        "differ in their weights": report({"weights": "b"}, B_none=(0.7, 0.1)),
        "disagree on 'x'.*0.8000 and 0.9000": report(A_none=(0.7, 0.1), A_x=(0.9, 0.1)),
        "other images of 'A'": other_photo,
        r"report\.json is damaged": tmp_path,
    }
    for words, other in cases.items():
        with pytest.raises(ValueError, match=words):
            merge([a, other])
    for words, names in {"'z' to rename": {"z": "y"}, "same name": {"x": "none"}}.items():
        with pytest.raises(ValueError, match=words):
            merge([a], names)


def test_a_released_report_is_read():
    old = Report.load(Path(__file__).parent / "released/0.2.0/scores")
    lines = cells(merge({"Net": old}, {"data": "CAMO"}).to_markdown())
    assert lines[:3] == [["Method", "CAMO MAE"], ["Net", "0.439"], ["Net + fitted", "**0.418**"]]


def test_the_spread_runs_from_the_best_change_to_the_worst():
    records = [
        Record(f"{gain}.jpg", "clean", method, 1.0, {"mae": 0.5 - (method == "x") * gain / 100})
        for gain in (3, -2, 9, 0, 5)
        for method in ("none", "x")
    ]
    table = Report({}, records, saved=dict.fromkeys(Report({}, records).series))
    assert table.spread(3) == ["9.jpg", "3.jpg", "-2.jpg"]


def red(photo, iters):
    return photo[None, :1] / 255


def test_the_figures_show_what_was_saved_even_after_a_move(model, folder):
    options = {"methods": {"_$red": red}, "host": Host(size=32), "output": folder / "out"}
    pairs = [(folder / f"Imgs/{k}.png", folder / f"GT/{k}.png") for k in range(3)]
    with pytest.raises(ValueError, match="save_masks=True"):
        evaluate(model, {"A": pairs}, "clean", **options).plot_masks()
    evaluate(
        model, {"A": pairs, "B": pairs[:1]}, ["clean", "contrast:5"], save_masks=True, **options
    )
    found = Report.load(moved := shutil.move(folder / "out", folder / "moved"))
    panels = found.plot_masks(["2", "B/0.png"], "contrast:5").axes
    assert [axes.get_xlabel() for axes in panels[4:]] == ["Image", "GT", "none", r" _\$red"]
    photo, truth, _, mask = (axes.images[0].get_array()[..., 0] for axes in panels[:4])
    assert photo.std() < 8 and np.array_equal(truth, Image.open(pairs[2][1]))
    assert np.array_equal(mask, Image.open(moved / "masks/contrast-5/_$red/A/2.png"))
    with pytest.raises(ValueError, match=r"could be A/0\.png or B/0\.png"):
        found.plot_masks("0")
    curves, drawn = found.curves["B", "clean", "none"], found.plot_curves().axes
    assert np.array_equal(drawn[1].lines[0].get_data(), [curves.recall, curves.precision])
    assert np.array_equal(drawn[3].lines[0].get_ydata(), curves.f)


def test_from_two_runs_to_a_papers_files(folder, monkeypatch, capsys, unguided):
    monkeypatch.chdir(folder)
    for number, kind in np.ndindex(2, 2):
        (place := Path("AB"[number], ("Imgs", "GT")[kind])).mkdir(parents=True)
        shutil.copy(f"{place.name}/{number}.png", place)
    options = "--model networks:Tiny --size 32 --iters 0 --conditions clean --device cpu"
    assert main(f"evaluate A Own=B -o one --save-masks --baselines Tent {options}".split()) == 0
    table = cells(Path("one/report.md").read_text())
    assert (table[0][5], [line[0] for line in table[1:]]) == ("Own S", ["none", "Tent", "camotta"])
    assert main(f"evaluate A -o two --maps T=one/masks/clean/Tent {options}".split()) == 0
    assert main(["report", "one", "two"]) == 1
    assert "A=a B=b" in capsys.readouterr().err
    command = "report P=one Q=two --rename camotta=Ours --metrics mae -o paper"
    assert main(f"{command} --figures svg".split()) == 0
    names = [line[0] for line in cells(capsys.readouterr().out)[1:]]
    assert names == ["P", "P + Tent", "P + Ours", "T", "Q", "Q + Ours"]
    assert {path.name for path in Path("paper").glob("*.svg")} == {
        "curves-clean.svg",
        "masks-clean.svg",
    }
    Path("paper/report.tex").write_text("edited")
    assert main(command.split()) == 1
    assert Path("paper/report.tex").read_text() == "edited"
    own = Path("one/report.json").read_bytes()
    assert main(["report", "P=one", "-o", "one"]) == 0
    assert Path("one/report.json").read_bytes() == own
