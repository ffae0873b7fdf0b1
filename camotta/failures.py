"""One unreadable file is reported, and the rest go on."""

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from camotta.background import overlapped
from camotta.hosts.host import HostError
from camotta.processes import Group

A = TypeVar("A")
B = TypeVar("B")


class Failures:
    """`messages` says what was wrong with each file, by its name."""

    def __init__(self, messages: Mapping[str, str] | None = None) -> None:
        self.messages = dict(messages or {})

    @contextmanager
    def noting(self, name: str, *kinds: type[Exception]) -> Iterator[None]:
        """An error of those kinds is that file's, and ends only the block. The model's never is."""
        try:
            yield
        except HostError:
            raise
        except kinds as error:
            self.messages[name] = str(error)

    def readable(
        self, read: Callable[[A], B], jobs: Iterable[tuple[str, A]], threads: int
    ) -> Iterator[B]:
        """`read` each job, leaving out those whose file is missing or damaged."""

        def attempt(job: tuple[str, A]) -> list[B]:
            with self.noting(job[0], OSError, ValueError):
                return [read(job[1])]
            return []

        for found in overlapped(attempt, jobs, threads):
            yield from found

    def report(self, group: Group, begun: Container[str] = ()) -> dict[str, str]:
        """Those of every process, with a warning for each. Those `begun` have some results."""
        found = dict(sorted(item for own in group.gather(self.messages) for item in own.items()))
        for name, message in found.items() if group.leads else ():
            outcome = "is done only in part" if name in begun else "is left out"
            warnings.warn(f"{name} {outcome}. {message}", stacklevel=3)
        return found
