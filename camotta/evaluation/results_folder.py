"""Which scores and reports in an output folder are this run's."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from camotta.evaluation.data_sets import DataSet
from camotta.evaluation.journal import Journal
from camotta.evaluation.records import BARE, file_name
from camotta.resuming import settings
from camotta.resuming.ledger import Parts

# A run stops for these. It can do without the others, which are made from them.
_ESSENTIAL = ("report.csv", "report.json")


def claim(folder: Path, described: Parts, data_sets: Sequence[DataSet], journal: Journal) -> None:
    contents = {x.image(i): x.content(i) for x in data_sets for i in range(len(x.names))}
    files = {f"file {image}": {"content": held} for image, held in contents.items()}
    used = {f"method {method}" for _, _, method in journal.lines if method != BARE}
    used |= {part for image, _, _ in journal.lines for part in ("run", f"file {image}")}
    with settings.editing(folder, "evaluate") as ledger:
        # Folders of format 1 knew a condition by its name alone.
        used |= {f"condition {name}" for _, name, _ in journal.lines} & ledger.parts.keys()
        ledger.claim(folder, described | files, used, [folder / name for name in _ESSENTIAL])
    _reuse_scores(journal, contents, ledger.parts)


def _reuse_scores(journal: Journal, contents: Mapping[str, str], parts: Parts) -> None:
    """Scores follow their files when a data set gets a name, or another name."""
    names = defaultdict(list)
    for image, held in contents.items():
        names[file_name(image), held].append(image)

    def namesakes(image: str) -> list[str]:
        return names[file_name(image), parts[f"file {image}"]["content"]]

    journal.remember(
        line._replace(record=line.record._replace(image=image))
        for line in list(journal.lines.values())
        for image in namesakes(line.record.image)
        if (image, *line.record[1:3]) not in journal.lines
    )


def write_reports(files: Mapping[str, bytes], folder: Path) -> list[Path]:
    """Returns what was written, which is never over another's file or an edited one."""
    reports = {name: [data] for name, data in files.items()}
    written = settings.write_reports(folder, "evaluate", reports, files.keys() - _ESSENTIAL)
    for path in (folder / name for name in files):
        if path not in written:
            message = f"{path} was edited, or is not camotta's, so it is not brought up to date."
            warnings.warn(f"{message} Move it and run again.", stacklevel=3)
    return written
