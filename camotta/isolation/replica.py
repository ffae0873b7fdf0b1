"""A private copy of the caller's model: hooks, modes and steps only ever touch the copy.

`copy.deepcopy` will not do. It fails on research code that holds locks or non-leaf tensors, and it
leaves lambdas and patched methods pointing at the original's layers.
"""

import copy
import functools
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from camotta.isolation import contents
from camotta.isolation.contents import Contents, Kind, kind_of, unwrap

__all__ = ["Copier", "device_of", "frozen_like", "replicate", "tensors", "unwrap"]

_MUTABLE = (Kind.OBJECT, Kind.CELL, Kind.TENSOR, Kind.DATA, Kind.MEMOISED)


def replicate(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A frozen copy in evaluation mode, whose tensors have been through `convert`."""
    return Copier(model).copy(lambda tensor: frozen_like(tensor, convert(tensor.detach())))


def frozen_like(original: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, False) if isinstance(original, nn.Parameter) else data


def tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.parameters()
    yield from model.buffers()


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in tensors(model)), torch.device("cpu"))


class Copier:
    """Copies all that a model holds and could change, and whatever leads to any of that."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.contents = model, Contents(model)
        held = self.contents.held.values()
        self.tensors: list[Tensor] = [each for each in held if kind_of(each) is Kind.TENSOR]
        self._private = self.contents.leading_to(id(each) for each in held if _may_change(each))
        self._copies: dict[int, Any] = {}
        self._unfilled: list[Any] = []
        self._pending_items: list[tuple[Any, list[Any]]] = []

    def copy(self, convert: Callable[[Tensor], Tensor]) -> nn.Module:
        self._copies, self._unfilled = {id(each): convert(each) for each in self.tensors}, []
        model = self._of(self._model)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        # Last, because the hash of a key may depend on its attributes.
        while self._pending_items:
            contents.refill(*self._pending_items.pop())
        return model

    @property
    def copied(self) -> Iterable[Any]:
        """The objects of the latest copy that are its own."""
        return self._copies.values()

    def _of(self, value: Any) -> Any:
        if id(value) not in self._private:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._make(value)
        return self._copies[id(value)]

    def _make(self, value: Any) -> Any:
        """What can be filled later starts empty, so that cycles end and nothing recurses far."""
        if contents.is_empty(value):
            return type(value)()
        if unwrap(value) is not value:
            return self._of(unwrap(value))
        cls = type(value)
        match kind_of(value):
            case Kind.DATA:
                return copy.deepcopy(value)
            case Kind.TUPLE:
                # torch's named results are made in C, and named tuples take separate arguments.
                make = getattr(cls, "_make", cls)
                return make([self._of(each) for each in value])
            case Kind.FROZEN_DICT:
                pairs = [tuple(map(self._of, pair)) for pair in contents.FROZEN_DICT.items(value)]
                twin = contents.FROZEN_DICT.__new__(cls, pairs)
                contents.attributes(twin).update(self._values(contents.attributes(value)))
                return twin
            case Kind.MAPPING_PROXY:
                return cls(self._of(contents.parts(value)[0]))
            case Kind.METHOD if cls is types.MethodType:
                return cls(self._of(value.__func__), self._of(value.__self__))
            case Kind.METHOD:
                return getattr(self._of(value.__self__), value.__name__)
            case Kind.DECORATED:
                return cls(self._of(value.__func__))
            case Kind.MEMOISED:
                return functools.lru_cache(**value.cache_parameters())(self._of(value.__wrapped__))
            case Kind.PARTIAL:
                keywords = self._values(value.keywords)
                return cls(self._of(value.func), *self._of(value.args), **keywords)
            case Kind.WEAK:
                target = self._of(contents.surroundings(value)[""])
                # Nothing else need hold the target's copy, so the callback does.
                make = weakref.ref if cls is weakref.ref else weakref.proxy
                return make(target, lambda _: target)
        self._unfilled.append(value)
        if cls is types.FunctionType:
            cells = tuple(map(self._of, value.__closure__ or ()))
            return cls(value.__code__, self._scope(value), value.__name__, None, cells)
        return cls() if cls is types.CellType else contents.base_of(cls).__new__(cls)

    def _scope(self, function: types.FunctionType) -> dict[str, Any]:
        """A function that names a copied global gets its own, with none that it does not name."""
        if self._private.isdisjoint(map(id, contents.surroundings(function).values())):
            return function.__globals__
        return {k: v for k, v in function.__globals__.items() if k.startswith("__")}

    def _values(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: self._of(value) for name, value in named.items()}

    def _fill(self, value: Any) -> None:
        twin = self._copies[id(value)]
        if type(value) is types.CellType:
            for each in contents.parts(value):
                twin.cell_contents = self._of(each)
        elif type(value) is types.FunctionType:
            twin.__defaults__ = self._of(value.__defaults__)
            twin.__kwdefaults__ = self._values(value.__kwdefaults__ or {})
            vars(twin).update(self._values(vars(value)))
            if twin.__globals__ is not value.__globals__:
                twin.__globals__.update(self._values(contents.surroundings(value)))
        else:
            if isinstance(twin, deque):
                deque.__init__(twin, (), value.maxlen)
            self._pending_items.append((twin, [self._of(item) for item in contents.items(value)]))
            self._fill_attributes(value, twin)

    def _fill_attributes(self, value: Any, twin: Any) -> None:
        for name, each in contents.slots(value).items():
            object.__setattr__(twin, name, self._of(each))
        if contents.attributes(value) is value:  # The usual dict whose keys are attributes too.
            object.__setattr__(twin, "__dict__", twin)
            return
        own = contents.attributes(twin)
        own.update(self._values(contents.attributes(value)))
        # The class is shared, so its members that lead to the original are overridden.
        for name, member in contents.surroundings(value).items():
            if (ours := self._of(member)) is not member:
                binds = hasattr(type(ours), "__get__")
                own[name] = ours.__get__(twin, type(twin)) if binds else ours
        if contents.is_layer(value):
            # The flag is set directly, because research code overrides `train` and `eval`.
            own.update(training=False, _compiled_call_impl=None)


def _may_change(value: Any) -> bool:
    return kind_of(value) in _MUTABLE and not contents.is_sentinel(value)
