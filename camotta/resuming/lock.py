"""An exclusive lock on an output directory, which the operating system releases on exit."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from camotta.processes import Group

_LOCK_FILE_NAME = ".camotta.lock"
# A separate file, because Windows does not let other processes read a locked one.
_OWNER_FILE_NAME = ".camotta.owner"


@contextmanager
def lock_output_directory(directory: Path | None, command: str, group: Group) -> Iterator[None]:
    """Hold the lock on `directory`, if it is not None. Rank 0 holds it for all of `group`.

    Raises:
        BlockingIOError: On every rank, if another job holds the lock. The message names that job.
    """
    with ExitStack() as stack:
        error = None
        if directory is not None and group.leads:
            try:
                stack.enter_context(_hold_lock(directory, command))
            except OSError as lock_error:
                error = lock_error
        if error := group.broadcast(error):
            raise error
        yield


@contextmanager
def _hold_lock(directory: Path, command: str) -> Iterator[None]:
    lock_path, owner_path = directory / _LOCK_FILE_NAME, directory / _OWNER_FILE_NAME
    with _create_directory(directory):
        try:
            lock = FileLock(lock_path).acquire(blocking=False)
        except Timeout:
            raise BlockingIOError(
                f"{directory} is in use by {_read_owner(owner_path)}. Wait for that job to end, "
                "or choose another output directory."
            ) from None
        with lock:
            try:
                owner_path.write_text(_describe_job(command), "utf-8")
                yield
            finally:
                # Deleting before the release is safe: filelock rejects a lock on a deleted file.
                # Windows cannot delete an open file, and filelock deletes it there on release.
                for path in (owner_path, lock_path):
                    with suppress(OSError):
                        path.unlink()


@contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents, and remove those again that are still empty on exit."""
    missing = list(takewhile(lambda path: not path.exists(), [directory, *directory.parents]))
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in missing:
                path.rmdir()


def _describe_job(command: str) -> str:
    start_time = datetime.now().astimezone().isoformat(timespec="seconds")
    return f"camotta {command} (PID {os.getpid()} on {socket.gethostname()}, since {start_time})"


def _read_owner(path: Path) -> str:
    """The owner writes `path` just after it acquires the lock, so it may not exist yet."""
    with suppress(OSError):
        if description := path.read_text("utf-8", errors="replace"):
            return description
    return "another camotta job"
