"""JSON lines of finished work, which each process adds to a file of its own."""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

_START = b'{"image": '


class Place(NamedTuple):
    """Where a line is. Lines are numbered from 1."""

    path: Path
    number: int
    offset: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.readline()


class Log:
    """`NAME.jsonl`, and `NAME-RANK.jsonl` for further processes. Each line's first key is
    "image"."""

    def __init__(self, folder: Path, name: str, rank: int = 0) -> None:
        self._folder, self._name = folder, name
        self._own = folder / (f"{name}-{rank}.jsonl" if rank else f"{name}.jsonl")
        self._unfinished_from: int | None = None
        self._lacks_newline = False
        self._lock = threading.Lock()

    def files(self) -> list[Path]:
        found = self._folder.glob(f"{self._name}*.jsonl")
        return sorted(path for path in found if re.fullmatch(rf"{self._name}(-\d+)?", path.stem))

    def __iter__(self) -> Iterator[tuple[Place, bytes]]:
        for path in self.files():
            yield from self._lines(path)

    def _lines(self, path: Path) -> Iterator[tuple[Place, bytes]]:
        offset, own = 0, path == self._own
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if _is_unfinished(line):
                    if own:
                        self._unfinished_from = offset
                elif line.strip():
                    if own:
                        self._lacks_newline = not line.endswith(b"\n")
                    yield Place(path, number, offset), line
                offset += len(line)

    def add(self, fields: Mapping[str, Any]) -> None:
        """It is on the disk when this returns. The log must have been read first."""
        with self._lock, self._own.open("ab") as file:
            if self._unfinished_from is not None:
                file.truncate(self._unfinished_from)
            file.write(b"\n" * self._lacks_newline + f"{json.dumps(fields)}\n".encode())
            self._unfinished_from, self._lacks_newline = None, False
            file.flush()
            os.fsync(file.fileno())


def _is_unfinished(line: bytes) -> bool:
    """A kill can cut the last line short, and a power cut can fill it with zeros. An editor may
    only drop its newline."""
    if line.endswith(b"\n") or not _START.startswith(line.rstrip(b"\0")[: len(_START)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False
