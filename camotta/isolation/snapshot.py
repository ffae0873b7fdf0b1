"""A copy of the caller's model that knows its original."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from camotta.isolation import contents
from camotta.isolation.changes import Watch, all_equal, marks
from camotta.isolation.contents import Kind, kind_of
from camotta.isolation.guard import Guard
from camotta.isolation.replica import Copier, frozen_like


class Snapshot:
    """A copy, `model`, that can tell whether the original still equals it.

    It does not keep the original alive: of the objects that lead back to that, it has only the ids.
    """

    def __init__(self, original: nn.Module) -> None:
        self._original = weakref.ref(original)
        self._copied: list[tuple[Tensor, Tensor]] = []

        def convert(tensor: Tensor) -> Tensor:
            twin = frozen_like(tensor, tensor.detach().clone())
            self._copied.append((tensor, twin))
            return twin

        copier = Copier(original)
        self.model = copier.copy(convert)
        held, outside = copier.contents.held, copier.contents.outside
        everything = held | outside
        self._guard = Guard(copier.contents)
        self._unkept = copier.contents.leading_to([id(original)])
        self._kept = {key: each for key, each in everything.items() if key not in self._unkept}
        self._watch = Watch(each for key, each in held.items() if key in self._kept)
        self._outside = [each for key, each in outside.items() if key in self._kept]
        self._referring = [each for each in self._kept.values() if contents.surroundings(each)]
        self._marks = self._read(original)

    def _read(self, original: nn.Module) -> dict[tuple[int, str], list[object]]:
        """The marks of all that `_watch` does not cover."""
        unkept, pending = {}, [original]
        while pending:
            if id(each := pending.pop()) in self._unkept and id(each) not in unkept:
                unkept[id(each)] = each
                pending += [*contents.parts(each), *contents.surroundings(each).values()]
        found = {(id(x), "parts"): marks(_state(x)) for x in (*unkept.values(), *self._outside)}
        for each in (*unkept.values(), *self._referring):
            found[id(each), "surroundings"] = marks(contents.surroundings(each).values())
        return found

    def matches(self, original: nn.Module) -> bool:
        # The call's own modes would otherwise see each of a thousand small reads.
        with torch._C.DisableTorchFunction():
            return (
                original is self._original()
                and self._watch.is_unchanged()
                and len(self._unchanged_marks(original)) == len(self._marks)
                and all_equal(self._copied)
            )

    def has_same_weights(self, original: nn.Module) -> bool:
        """Return whether its parameters equal the copy's exactly, whatever else has changed."""
        with torch._C.DisableTorchFunction():
            current, copied = (list(model.parameters()) for model in (original, self.model))
            return len(current) == len(copied) and all_equal(
                list(zip(current, copied, strict=True))
            )

    def _unchanged_marks(self, original: nn.Module) -> dict[tuple[int, str], list[object]]:
        now = self._read(original)
        return {key: then for key, then in self._marks.items() if now.get(key) == then}

    @contextmanager
    def trial(self) -> Iterator[None]:
        """For the first passes of a copy: refuses any that would touch the original.

        What these passes change outside the model is a log or a counter, and is no longer watched.
        """
        original = self._original()
        before = {} if original is None else self._read(original)
        with self._guard.active():
            yield
        after = {} if original is None else self._read(original)
        self._marks = {k: then for k, then in self._marks.items() if before.get(k) == after.get(k)}


def _state(value: Any) -> list[Any]:
    if kind_of(value) is Kind.TENSOR:
        return [None if value.is_inference() else value._version]
    return [type(value), *contents.parts(value)]
