"""Tell quickly whether objects or tensors are still as they were."""

import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from camotta.isolation import contents
from camotta.isolation.contents import SCALARS, Kind, kind_of

_CONSTANT = (Kind.OPAQUE, Kind.TENSOR, Kind.TUPLE, Kind.METHOD, Kind.DECORATED, Kind.WEAK)
_JOINED_BYTES = 2**27


class Watch:
    """Keeps the objects, and what each held. Containers, nearly all of them, are read in C."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._typed: list[Any] = []
        self._containers: list[Any] = []
        self._others: list[Any] = []
        for each in objects:
            if contents.is_empty(each):
                self._containers.append(each)
            elif kind_of(each) is Kind.OBJECT and not contents.slots(each):
                if type(each).__dictoffset__:
                    self._typed.append(each)
                    self._containers.append(contents.attributes(each))
                if issubclass(type(each), dict | list | set | deque):
                    self._containers.append(each)
            elif kind_of(each) not in _CONSTANT:
                self._others.append(each)
        self._lengths = list(map(len, self._containers))
        filled = list(filter(len, self._containers))
        self._items = {id(each): contents.items(each) for each in filled}
        self._views = filled + [dict.values(each) for each in filled if isinstance(each, dict)]
        self._then = self._read()

    def _read(self) -> list[Any]:
        return list(chain(map(type, self._typed), *self._views, *map(contents.parts, self._others)))

    def is_unchanged(self) -> bool:
        if list(map(len, self._containers)) != self._lengths:
            return False
        now = self._read()
        if len(now) != len(self._then):
            return False
        return all(map(operator.is_, now, self._then)) or marks(now) == marks(self._then)

    def restore(self) -> None:
        """Put back what the containers held. Cells, slots and arrays stay as they are."""
        for each in self._containers:
            then = self._items.get(id(each), [])
            if len(each) or then:
                contents.refill(each, then)


def marks(values: Iterable[Any]) -> list[object]:
    """Scalars count by value and the rest by identity, so that the list keeps nothing alive."""
    return [(type(each), each) if type(each) in SCALARS else id(each) for each in values]


def all_equal(pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Compares values, because version counters miss writes through `.data`."""
    on_gpus: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for a, b in pairs:
        if (kind := (a.device, a.dtype)) != (b.device, b.dtype):
            return False
        if (a.shape, a.layout) != (b.shape, b.layout):
            return False
        if a.layout != torch.strided:
            a, b = (each.detach().to_sparse().coalesce() for each in (a, b))
            if not all_equal([(a.indices(), b.indices()), (a.values(), b.values())]):
                return False
        elif not (a.is_cpu or a.is_meta or a.is_quantized):
            on_gpus[kind].append((a, b))
        # NaN equals NaN here.
        elif not a.is_meta and not torch.equal(a, b) and ((a != b) & ((a == a) | (b == b))).any():
            return False
    differences = [_differ(part) for alike in on_gpus.values() for part in _parts(alike)]
    return not (
        differences and torch.stack([d.to(differences[0].device) for d in differences]).any()
    )


def _parts(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    starts = accumulate((a.nbytes for a, _ in pairs), initial=0)
    for _, part in groupby(zip(starts, pairs, strict=False), lambda x: x[0] // _JOINED_BYTES):
        yield [pair for _, pair in part]


def _differ(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Compares the joined tensors' bytes: a GPU takes longer to be told of each than to read it."""
    # In the order of their memory, so that channels-last weights need no copy of their own.
    orders = (None if a.is_contiguous() else a.dim_order() for a, _ in pairs)
    laid = [[x.permute(o) if o else x for x in pair] for pair, o in zip(pairs, orders, strict=True)]
    first, second = (_flatten_dense_tensors(side) for side in zip(*laid, strict=True))
    return (first.view(torch.uint8) != second.view(torch.uint8)).any()
