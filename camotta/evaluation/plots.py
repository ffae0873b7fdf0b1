"""A report's figures: the changes, the curves, and the masks side by side."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from camotta.evaluation.records import Row, Series
from camotta.evaluation.tables import TITLES, one_line
from camotta.evaluation.thresholds import Curves
from camotta.figures import new_figure
from camotta.imaging import photos

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# In inches, a page's width of text holds six.
_PANEL, _GAP, _TITLE_LINE = 1.15, 0.03, 0.16
_PANEL_PIXELS = 384
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")


def _text(name: str) -> str:
    """Matplotlib reads formulas between dollars, and hides a label that begins with "_"."""
    return one_line(name).replace("$", r"\$").replace("_", " _", name.startswith("_"))


def changes(rows: Sequence[Row]) -> "Figure":
    several = len({row.data_set for row in rows}) > 1
    groups = list(dict.fromkeys((row.data_set, row.condition) for row in rows))
    methods = list(dict.fromkeys(row.method for row in rows))
    figure = new_figure(2 + 1.2 * len(groups), 4)
    axes, width = figure.subplots(), 0.8 / len(methods)
    for index, method in enumerate(methods):
        own = [row for row in rows if row.method == method]
        places = [
            groups.index((r.data_set, r.condition)) - 0.4 + (index + 0.5) * width for r in own
        ]
        gains, errors = [row.gain for row in own], [row.error for row in own]
        axes.bar(places, gains, width, yerr=errors, label=_text(method))
    labels = ["\n".join(map(_text, group if several else group[1:])) for group in groups]
    axes.set_xticks(range(len(groups)), labels, rotation=20)
    axes.set_ylabel(f"change in {TITLES[rows[0].metric].words}")
    axes.legend()
    return figure


def curves(found: Mapping[Series, Curves]) -> "Figure":
    """Data sets across; precision against recall above, and F against the threshold below."""
    data_sets = list(dict.fromkeys(series.data_set for series in found))
    methods = list(dict.fromkeys(series.method for series in found))
    figure = new_figure(1.8 + 3 * len(data_sets), 5.6)
    grid, lines = figure.subplots(2, len(data_sets), squeeze=False), {}
    for series, each in found.items():
        above, below = grid[:, data_sets.index(series.data_set)]
        dashes, colour = divmod(methods.index(series.method), _COLOURS)
        style = {"color": f"C{colour}", "linestyle": _DASHES[dashes % len(_DASHES)]}
        above.plot(each.recall, each.precision, **style)
        (lines[series.method],) = below.plot(each.f, **style)
    for name, (above, below) in zip(data_sets, grid.T, strict=True):
        above.set(title=_text(name), xlabel="Recall", ylabel="Precision")
        below.set(xlabel="Threshold", ylabel="F-measure", xlim=(0, 255))
        for axes in (above, below):
            axes.grid(alpha=0.3)
    figure.legend(lines.values(), map(_text, lines), loc="outside right upper", frameon=False)
    return figure


def masks(titles: Sequence[str], rows: Sequence[Sequence[Path | None]]) -> "Figure":
    """A row for each photo, which is its first picture and gives it its shape."""
    pictures = [[_panel(path) if path else None for path in row] for row in rows]
    heights = [_PANEL * len(row[0]) / row[0].shape[1] for row in pictures if row[0] is not None]
    captions = [_wrapped(title) for title in titles]
    below = _GAP + _TITLE_LINE * max(caption.count("\n") + 1 for caption in captions)
    width, height = len(titles) * (_PANEL + _GAP), below + sum(heights) + _GAP * len(rows)
    figure = new_figure(width, height)
    figure.set_layout_engine("none")
    figure.set_dpi(300)
    layout = {"left": 0, "right": 1, "top": 1, "bottom": below / height, "height_ratios": heights}
    layout |= {"wspace": _GAP / _PANEL, "hspace": _GAP * len(rows) / sum(heights)}
    grid = figure.subplots(len(rows), len(titles), squeeze=False, gridspec_kw=layout)
    for axes, picture in zip(grid.flat, (each for row in pictures for each in row), strict=True):
        if picture is not None:
            axes.imshow(picture, aspect="auto")
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, caption in zip(grid[-1], captions, strict=True):
        axes.set_xlabel(caption, fontsize=8, labelpad=3)
    return figure


def _wrapped(title: str) -> str:
    return "\n".join(map(_text, textwrap.wrap(title, 17)))


def _panel(path: Path) -> np.ndarray:
    picture = photos.open_photo(path)
    picture.thumbnail((_PANEL_PIXELS, _PANEL_PIXELS), Image.Resampling.BILINEAR)
    return np.asarray(picture)
