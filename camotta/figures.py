"""The one place that imports matplotlib, which is an extra."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from camotta.imaging.filters import box_blur

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MASK_COLOUR, _TRUTH_COLOUR = "#ff2d95", "#00e5ff"


class Panel(NamedTuple):
    """A column of (B, 1 or 3, H, W) pictures in [0, 1], and the masks to outline on them."""

    title: str
    pictures: Tensor
    masks: Tensor | None = None
    truths: Tensor | None = None


def new_figure(width: float, height: float) -> "Figure":
    """A figure that pyplot does not know of, so no window opens and none is left behind."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install camotta's [plot] extra.") from error
    return Figure((width, height), layout="constrained")


def encoded(figure: "Figure", kind: str) -> bytes:
    """As a PDF, PNG or SVG file for print."""
    import matplotlib

    # IEEE and ACM refuse the Type 3 fonts that matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file := io.BytesIO(), format=kind, dpi=300)
    return file.getvalue()


def grid(panels: Sequence[Panel]) -> "Figure":
    count, _, height, width = panels[0].pictures.shape
    figure = new_figure(2.6 * len(panels), (2.5 * min(height / width, 2) + 0.4) * count)
    for index, row in enumerate(figure.subplots(count, len(panels), squeeze=False)):
        for axes, (title, pictures, masks, truths) in zip(row, panels, strict=True):
            axes.imshow(pictures[index].movedim(0, -1).cpu().numpy(), cmap="gray", vmin=0, vmax=1)
            for maps, colour, style in ((masks, _MASK_COLOUR, "-"), (truths, _TRUTH_COLOUR, ":")):
                if maps is None:
                    continue
                # A mask that follows the photo's texture would give an outline of specks.
                levels = box_blur(maps[index], max(height, width) // 150)[0].cpu().numpy()
                if levels.max() > 0.5:
                    axes.contour(levels, [0.5], colors=colour, linewidths=1.2, linestyles=style)
                    if maps is masks:
                        axes.contourf(levels, [0.5, 2], colors=colour, alpha=0.2)
            axes.set_title(title if truths is None else f"{title} (truth dotted)")
            axes.set_axis_off()
    return figure
