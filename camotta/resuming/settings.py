"""`settings.json`, in which a results folder keeps the ledgers of `predict` and `evaluate`."""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from camotta.files import digest, parsing, refuse_newer, replacing, write_atomically
from camotta.resuming import format1
from camotta.resuming.ledger import Ledger, Parts

FILE_NAME = "settings.json"
FORMAT_VERSION = 2
_REMEDY = "Restore it, or choose another output folder"


def read_ledger(folder: Path, command: str) -> Ledger:
    """Return the command's ledger, which is empty if `folder` has no settings."""
    return _read(path, command)[1] if (path := folder / FILE_NAME).exists() else Ledger()


@contextmanager
def editing(folder: Path, command: str) -> Iterator[Ledger]:
    """The command's ledger as it is on disk now, written back unless the block raises."""
    path = folder / FILE_NAME
    stored, ledger = _read(path, command) if path.exists() or path.is_symlink() else ({}, Ledger())
    before = json.dumps(stored)
    yield ledger
    after = json.dumps(stored | {"format_version": FORMAT_VERSION, command: vars(ledger)})
    if after != before:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, after.encode())


@contextmanager
def watching[T](
    folder: Path | None,
    command: str,
    described: Parts,
    describe: Callable[[], Parts],
    jobs: Iterable[T],
) -> Iterator[Iterator[T]]:
    """The same jobs. What they change in a description is excused at the end, and after the
    first of them too, in case the run is killed."""

    def excuse() -> None:
        if folder is not None:
            with editing(folder, command) as ledger:
                ledger.excuse_changes(described, describe())

    def watched() -> Iterator[T]:
        remaining = iter(jobs)
        yield from islice(remaining, 1)
        excuse()
        yield from remaining

    try:
        yield watched()
    finally:
        excuse()


def write_reports(
    folder: Path,
    command: str,
    reports: Mapping[str, Iterable[bytes]],
    optional: Container[str] = (),
) -> list[Path]:
    """Write each report's chunks, and return where. Another's file, or an edited one, is never
    written over: it is an error, unless that report is `optional`."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    # The ledger is saved before the files take their places, so that no kill disowns them.
    with ExitStack() as unfinished, editing(folder, command) as ledger:
        for name, chunks in reports.items():
            try:
                ledger.refuse_foreign([path := folder / name])
            except FileExistsError:
                if name in optional:
                    continue
                raise
            file = unfinished.enter_context(replacing(path, only_writer=True))
            ledger.rewrite(path, digest(_copied(chunks, file)))
            written.append(path)
    return written


def _copied(chunks: Iterable[bytes], file: BinaryIO) -> Iterator[bytes]:
    for chunk in chunks:
        file.write(chunk)
        yield chunk


def holds_results(folder: Path) -> bool:
    """In any format. Only format 1 has "iters"."""
    with suppress(OSError, ValueError, TypeError):
        keys = {*json.loads((folder / FILE_NAME).read_bytes())}
        return "format_version" in keys and not keys.isdisjoint({"predict", "evaluate", "iters"})
    return False


def _read(path: Path, command: str) -> tuple[dict[str, Any], Ledger]:
    with parsing(path, "camotta", _REMEDY):
        stored = json.loads(path.read_bytes())
        version = int(stored["format_version"])
    refuse_newer(path, version, FORMAT_VERSION)
    with parsing(path, "camotta", _REMEDY):
        if version == 1:
            stored = format1.upgrade_folder(stored, path.parent)
        ledgers = {key: Ledger.parse(stored[key]) for key in {"predict", "evaluate"} & {*stored}}
        if not ledgers:
            raise KeyError(command)
    return stored, ledgers.get(command, Ledger())
