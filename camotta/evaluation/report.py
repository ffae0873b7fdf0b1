"""`Report`: what `evaluate` returns, and the tables, figures and files made from it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from camotta.evaluation import older_results, plots, scores, tables
from camotta.evaluation.records import (
    BARE,
    UNNAMED,
    Record,
    Row,
    Saved,
    Series,
    direction,
    file_name,
    paired,
)
from camotta.evaluation.thresholds import Curves
from camotta.files import File, parsing, write_atomically
from camotta.spreadsheets import csv_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metrics = str | Sequence[str] | None


@dataclass(frozen=True)
class Report:
    """Print it for the tables.

    Attributes:
        failures: What was wrong with each unreadable file.
        curves: The mean curves of each (data set, condition, method).
        saved: Where the masks of each are, if they were saved.
        baselines: The bare model of each method, unless that is "none". Saved maps have `None`.
        guides: The `Result.guide` of each method that is an `Adapter`: the weights that it used.
        preprocessing: Whether each condition was applied before or after resizing.
    """

    protocol: dict[str, Any]
    records: list[Record]
    failures: dict[str, str] = field(default_factory=dict)
    curves: dict[Series, Curves] = field(default_factory=dict, repr=False)
    saved: dict[Series, Saved] = field(default_factory=dict, repr=False)
    baselines: dict[str, str | None] = field(default_factory=dict)
    guides: dict[str, str] = field(default_factory=dict)
    preprocessing: dict[str, str] = field(default_factory=dict)

    def data_set(self, image: str) -> str:
        """That of a record's `image`."""
        return image.rpartition("/")[0] or self.protocol.get("data set", UNNAMED)

    def baseline(self, method: str) -> str | None:
        return self.baselines.get(method, BARE)

    def _bare(self, series: Series) -> Series:
        """The one that it is compared with. Saved maps are compared with themselves."""
        return series._replace(method=self.baseline(series.method) or series.method)

    @property
    def series(self) -> dict[Series, list[Record]]:
        """The records of each (data set, condition, method)."""
        groups = defaultdict(list)
        for record in self.records:
            groups[Series(self.data_set(record.image), *record[1:3])].append(record)
        return dict(groups)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record.scores))

    @property
    def rows(self) -> list[Row]:
        groups, rows = self.series, list[Row]()
        for series, records in groups.items():
            rows += paired(series, records, groups[self._bare(series)])
        return rows

    def _adapted(self, rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if self.baseline(row.method) not in (None, row.method)]

    def __str__(self) -> str:
        protocol = "\n".join(f"{name}: {value}" for name, value in self.protocol.items())
        changes = tables.changes(self._adapted(rows := self.rows))
        comparisons = tables.markdown(rows, self.metrics, self.preprocessing)
        return "\n\n".join([protocol, *changes, comparisons]).strip()

    def to_markdown(self, path: File | None = None, metrics: Metrics = None) -> str:
        """A table for each condition: methods down, data sets and metrics across, best in bold."""
        return _written(tables.markdown(self.rows, self._chosen(metrics), self.preprocessing), path)

    def to_latex(self, path: File | None = None, metrics: Metrics = None) -> str:
        """The same tables, for a document that uses booktabs and graphicx."""
        note = f"Prompts: {self.protocol['prompted']}." if "prompted" in self.protocol else ""
        return _written(
            tables.latex(self.rows, self._chosen(metrics), self.preprocessing, note), path
        )

    def _chosen(self, metrics: Metrics) -> list[str]:
        held = self.metrics
        names = held if metrics is None else scores.chosen(metrics)
        if missing := [name for name in names if name not in held]:
            raise ValueError(
                f"The report holds no {missing[0]!r}. Repeat evaluate with it among the metrics."
            )
        return names

    def to_json(self, path: File) -> None:
        """The protocol, the summary, every record and the curves. An undefined error is null."""
        write_atomically(path, self._json(Path(path).parent))

    def to_csv(self, path: File) -> None:
        """A line for each record."""
        write_atomically(path, self._csv())

    def files(self, folder: Path, metrics: Metrics = None) -> dict[str, bytes]:
        """What is written to that folder, by name. `metrics` are those of the tables."""
        return {
            "report.csv": self._csv(),
            "report.json": self._json(folder),
            "report.md": self.to_markdown(metrics=metrics).encode(),
            "report.tex": self.to_latex(metrics=metrics).encode(),
        }

    def _json(self, folder: Path) -> bytes:
        def portable(path: Path) -> str:
            """A results folder may be moved."""
            inside = path.is_relative_to(root := folder.resolve())
            return (path.relative_to(root) if inside else path).as_posix()

        summary = [r._asdict() | {"error": r.error if r.count > 1 else None} for r in self.rows]
        records = [record._asdict() for record in self.records]
        content: dict[str, Any] = {"protocol": self.protocol, "summary": summary}
        content |= {"records": records, "failures": self.failures, "baselines": self.baselines}
        content |= {"guides": self.guides, "preprocessing": self.preprocessing}
        content["curves"] = [key._asdict() | each._asdict() for key, each in self.curves.items()]
        content["saved"] = [
            key._asdict() | {name: portable(path) for name, path in each._asdict().items()}
            for key, each in self.saved.items()
        ]
        return json.dumps(content, indent=1).encode()

    @classmethod
    def load(cls, path: File) -> "Report":
        """Read a `report.json`, given that file or its folder."""
        file = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
        if not file.exists():
            raise FileNotFoundError(f"There is no {file}, which evaluate writes when it is done.")

        def by_series(name: str) -> dict[Series, Any]:
            return {Series(*map(each.pop, Series._fields)): each for each in stored.get(name, ())}

        with parsing(file, "evaluate", "Move it, and repeat that run to have it written again"):
            stored, folder = json.loads(file.read_bytes()), file.parent.resolve()
            report = cls(
                dict(stored["protocol"]),
                [Record(**each).check() for each in stored["records"]],
                dict(stored.get("failures", {})),
                {key: Curves(**each) for key, each in by_series("curves").items()},
                {
                    key: Saved(*(folder / each[name] for name in Saved._fields))
                    for key, each in by_series("saved").items()
                },
                dict(stored.get("baselines", {})),
                dict(stored["guides"] if "guides" in stored else older_results.read_guides(folder)),
                dict(stored.get("preprocessing", {})),
            )
            if not report.rows:
                raise ValueError("it holds no record")
            if "preprocessing" not in stored:
                conditions = dict.fromkeys(record.condition for record in report.records)
                inferred = older_results.infer_preprocessing(report.protocol, conditions)
                report.preprocessing.update(inferred)
        return report

    def _csv(self) -> bytes:
        def row(record: Record) -> dict[str, Any]:
            fields = record._asdict() | record.scores | {"data_set": self.data_set(record.image)}
            del fields["scores"]
            return fields

        columns = [*Record._fields[:-1], *self.metrics, "data_set"]
        return b"".join(csv_lines(columns, map(row, self.records)))

    def plot(self, metric: str = "s_measure") -> "Figure":
        """Each method's change in each condition, with its standard error."""
        if not (rows := self._adapted(row for row in self.rows if row.metric == metric)):
            raise ValueError(f"The report holds no {metric!r}.")
        return plots.changes(rows)

    def plot_curves(self, condition: str | None = None) -> "Figure":
        """Each data set's precision-recall and F-measure curves, by default in the first
        condition."""
        under = self._under(condition)
        if missing := [series for series in under if series not in self.curves]:
            raise ValueError(
                f"The scores of {missing[0].method!r} were taken before camotta kept curves. "
                "Repeat evaluate with 'max_f' among the metrics."
            )
        return plots.curves({series: self.curves[series] for series in under})

    def plot_masks(
        self, images: int | str | Sequence[str] = 6, condition: str | None = None
    ) -> "Figure":
        """Photos down; across, the photo, its true mask and each method's saved mask.

        Args:
            images: The photos' names, or how many to take as `spread` does.
        """
        under = self._with_masks(condition)
        methods = list(dict.fromkeys(series.method for series in under))
        shown = {record.image: key for key, records in under.items() for record in records}
        names = self.spread(images, condition) if isinstance(images, int) else images
        rows = []
        for name in [names] if isinstance(names, str) else names:
            image = self._meant(name, shown)
            keys = [shown[image]._replace(method=method) for method in methods]
            files = [self.saved[key].files(image) if key in under else None for key in keys]
            _, photo, truth = self.saved[shown[image]].files(image)
            rows.append([photo, truth, *(each and each[0] for each in files)])
        if not rows:
            raise ValueError("The figure needs at least one image.")
        return plots.masks(["Image", "GT", *methods], rows)

    def spread(self, count: int = 6, condition: str | None = None) -> list[str]:
        """Images at even steps from the most helped to the most harmed, by the mean change in
        the first metric that the adapted methods make. So they do not flatter."""
        groups, gains = self.series, defaultdict(list)
        for series, records in self._with_masks(condition).items():
            before = {r.image: r.scores for r in groups[self._bare(series)]}
            metric = next(iter(records[0].scores))
            for image, *_, after in records:
                gains[image].append(direction(metric) * (after[metric] - before[image][metric]))
        ranked = sorted(gains, key=lambda image: -np.mean(gains[image]))
        places = np.linspace(0, len(ranked) - 1, min(count, len(ranked))).round()
        return [ranked[int(place)] for place in places]

    def _under(self, condition: str | None) -> dict[Series, list[Record]]:
        held = list(dict.fromkeys(record.condition for record in self.records))
        if (condition := condition or held[0]) not in held:
            raise ValueError(f"The report holds no condition {condition!r}, but {', '.join(held)}.")
        return {key: records for key, records in self.series.items() if key.condition == condition}

    def _with_masks(self, condition: str | None) -> dict[Series, list[Record]]:
        if found := {key: x for key, x in self._under(condition).items() if key in self.saved}:
            return found
        raise ValueError(
            "No masks were saved. Repeat evaluate with save_masks=True (--save-masks)."
        )

    def _meant(self, name: str, images: Iterable[str]) -> str:
        """A name may lack its data set, or its extension."""

        def spellings(image: str) -> set[str]:
            file = Path(file_name(image))
            return {f"{x}{y}" for x in ("", f"{self.data_set(image)}/") for y in (file, file.stem)}

        found = [image for image in images if name in spellings(image)]
        if not found:
            raise ValueError(f"The report has no saved masks for an image {name!r}.")
        if len(found) > 1:
            raise ValueError(f"{name!r} could be {' or '.join(found)}; give one of those.")
        return found[0]


def _written(text: str, path: File | None) -> str:
    if path is not None:
        write_atomically(path, text.encode())
    return text
