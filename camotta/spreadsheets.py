"""CSV that a spreadsheet opens as it is meant: in UTF-8, and with no text run as a formula."""

import codecs
import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence


class _Echo:
    """`writerow` returns whatever its file's `write` does."""

    def write(self, line: str) -> bytes:
        return line.encode(errors="backslashreplace")


def csv_lines(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> Iterator[bytes]:
    """The header, and a line for each row. Give a negative number as a number, not as text."""
    writer = csv.DictWriter(_Echo(), columns)
    # Without the mark, Excel reads names in the system's own encoding.
    yield codecs.BOM_UTF8 + writer.writeheader()
    for row in rows:
        yield writer.writerow({column: _inert(cell) for column, cell in row.items()})


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
