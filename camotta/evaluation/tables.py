"""A report's rows as tables, in Markdown and LaTeX. The user's names stay text in both."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from camotta.evaluation.records import Row, direction


class Title(NamedTuple):
    words: str
    symbol: str

    @property
    def in_full(self) -> str:
        return self.words if self.words == "MAE" else f"{self.words}-measure"


TITLES = {
    "s_measure": Title("S", r"S_\alpha"),
    "e_measure": Title("mean E", r"E_\phi"),
    "weighted_f": Title("weighted F", r"F_\beta^{w}"),
    "mae": Title("MAE", "M"),
    "mean_f": Title("mean F", r"F_\beta^{\mathrm{mn}}"),
    "max_f": Title("max F", r"F_\beta^{\mathrm{mx}}"),
    "adaptive_f": Title("adaptive F", r"F_\beta^{\mathrm{ad}}"),
    "max_e": Title("max E", r"E_\phi^{\mathrm{mx}}"),
    "adaptive_e": Title("adaptive E", r"E_\phi^{\mathrm{ad}}"),
}
_DECIMALS = 3

# What pdfLaTeX would run, join to its neighbour, or print as another sign.
_IN_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
# What it has in formulas only.
_GREEK = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma
tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"""
_SIGNS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True))
_SIGNS |= {"≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"}
_IN_LATEX |= {sign: f"$\\{name}$" for sign, name in _SIGNS.items()}


class _Comparison(NamedTuple):
    """One condition's scores: a line for each method, of a cell for each (data set, metric)."""

    condition: str
    counts: dict[str, int]
    metrics: Sequence[str]
    lines: dict[str, list[tuple[str, bool]]]


def _comparisons(
    rows: Sequence[Row], metrics: Sequence[str], preprocessing: Mapping[str, str]
) -> Iterator[_Comparison]:
    """A cell is its text, and whether it is the best. Scores that print alike share that."""
    for condition in dict.fromkeys(row.condition for row in rows):
        own = [row for row in rows if row.condition == condition]
        counts = {row.data_set: row.count for row in own}
        lines: dict[str, list[tuple[str, bool]]] = {row.method: [] for row in own}
        for column in ((data_set, metric) for data_set in counts for metric in metrics):
            values = {
                row.method: round(row.after, _DECIMALS)
                for row in own
                if (row.data_set, row.metric) == column
            }
            best = max(values.values(), key=lambda x: direction(column[1]) * x, default=None)
            for method, cells in lines.items():
                value = values.get(method)
                text = "-" if value is None else f"{value:.{_DECIMALS}f}"
                cells.append((text, value == best and len(values) > 1))
        # A condition that is out of its default order already says so in its name.
        needs_order = condition in preprocessing and not condition.endswith(" resizing")
        title = f"{condition} ({preprocessing[condition]})" if needs_order else condition
        yield _Comparison(title, counts, metrics, lines)


def one_line(name: str) -> str:
    """A file's name may hold line breaks, and bytes that are no text."""
    text = unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def _markdown_text(name: str) -> str:
    # An underscore inside a word is no mark-up, and is common.
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(name))


def _latex_text(name: str) -> str:
    return re.sub("-(?=-)", "-{}", one_line(name).translate(str.maketrans(_IN_LATEX)))


def _grid(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    table = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table)


def changes(rows: Sequence[Row]) -> list[str]:
    """For each metric, a Markdown table of the paired changes."""
    names = ["data_set"] * (len({row.data_set for row in rows}) > 1) + ["condition", "method"]
    tables = []
    for metric in dict.fromkeys(row.metric for row in rows):
        header = [name.replace("_", " ") for name in names]
        header += ["images", f"{TITLES[metric].words} before", "after", "change ± s.e."]
        body = [
            (
                *(_markdown_text(getattr(r, name)) for name in names),
                *(str(r.count), f"{r.before:.4f}", f"{r.after:.4f}"),
                *(f"{r.gain:+.4f} ± {r.error:.4f}", f"{r.worse:.0%}", f"{r.seconds:.2f}"),
            )
            for r in rows
            if r.metric == metric
        ]
        tables.append(_grid([*header, "worse by .02", "s/image"], body))
    return tables


def markdown(rows: Sequence[Row], metrics: Sequence[str], preprocessing: Mapping[str, str]) -> str:
    tables = []
    for condition, counts, _, lines in _comparisons(rows, metrics, preprocessing):
        names = {_markdown_text(name): count for name, count in counts.items()}
        sizes = ", ".join(f"{name} ({count:,} images)" for name, count in names.items())
        header = [f"{name} {TITLES[metric].words}" for name in names for metric in metrics]
        body = [
            [_markdown_text(method), *(f"**{text}**" if best else text for text, best in cells)]
            for method, cells in lines.items()
        ]
        caption = f"Condition {_markdown_text(condition)}: {sizes}"
        tables.append(f"{caption}\n\n{_grid(['Method', *header], body)}\n")
    return "\n".join(tables)


def latex(
    rows: Sequence[Row], metrics: Sequence[str], preprocessing: Mapping[str, str], note: str
) -> str:
    tables = (_latex_table(each, note) for each in _comparisons(rows, metrics, preprocessing))
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *tables])


def _latex_table(table: _Comparison, note: str) -> str:
    def line(*cells: str) -> str:
        return f"{' & '.join(cells)} \\\\"

    span, sets = len(table.metrics), len(table.counts)
    arrows = {1: r"\uparrow", -1: r"\downarrow"}
    symbols = [f"${TITLES[name].symbol}{{{arrows[direction(name)]}}}$" for name in table.metrics]
    titles = [TITLES[name] for name in table.metrics]
    key = ", ".join(f"${title.symbol}$: {title.in_full}" for title in titles)
    caption = f"Condition: {_latex_text(table.condition)}. {key}. "
    caption += "The number of images is in brackets, and the best score in bold."
    names = [
        rf"\multicolumn{{{span}}}{{c}}{{{_latex_text(name)} ({count:,})}}"
        for name, count in table.counts.items()
    ]
    rules = [rf"\cmidrule(lr){{{2 + span * i}-{1 + span * (i + 1)}}}" for i in range(sets)]
    body = [
        line(_latex_text(method), *(rf"\textbf{{{text}}}" if best else text for text, best in own))
        for method, own in table.lines.items()
    ]
    lines = [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{f'{caption} {_latex_text(note)}'.strip()}}}",
        r"\smallskip",
        r"\setlength{\tabcolsep}{4pt}",
        # Shrunk if it is wider than the page, and never enlarged.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * span * sets}}}",
        r"\toprule",
        line("", *names),
        " ".join(rules),
        line("Method", *symbols * sets),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
