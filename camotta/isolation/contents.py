"""What a Python object holds, and everything that a model leads to in that way."""

import builtins
import functools
import gc
import pickle
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from enum import Enum, auto
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from camotta.hosts.captures import global_names, resolve_globals

SCALARS = {types.NoneType, bool, int, float, str, bytes}
_BASES = (OrderedDict, defaultdict, dict, list, set, deque, types.SimpleNamespace, object)
# The rest of the standard library is locks, queues, files and such, which work only if shared.
_DATA_MODULES = {"abc", "argparse", "builtins", "collections", "contextlib", "types", "typing"}
# A model may point to its trainer, and these parts of that are large.
_TRAINING = (torch.optim.Optimizer, Dataset, DataLoader)
# Operators, traced graphs and their metadata are code, and refer to much of torch's global state.
_TORCH_CODE_MODULES = (
    "torch._ops",
    "torch.fx",
    "torch.export",
    "torch._export",
    "torch._subclasses",
)
# New in Python 3.15. Before that, an empty tuple, of which no class is a subclass.
FROZEN_DICT: Any = getattr(builtins, "frozendict", ())


class Kind(Enum):
    OPAQUE = auto()
    TENSOR = auto()
    # Arrays and random generators: they change, but hold no object.
    DATA = auto()
    # Containers, and instances of classes written in Python.
    OBJECT = auto()
    TUPLE = auto()
    FROZEN_DICT = auto()
    MAPPING_PROXY = auto()
    CELL = auto()
    FUNCTION = auto()
    METHOD = auto()
    DECORATED = auto()
    MEMOISED = auto()
    PARTIAL = auto()
    WEAK = auto()


_KINDS: dict[type, Kind] = {
    **dict.fromkeys(_BASES[:-1], Kind.OBJECT),
    **dict.fromkeys([np.ndarray, bytearray, random.Random, torch.Generator], Kind.DATA),
    **dict.fromkeys([np.random.Generator, np.random.RandomState], Kind.DATA),
    **dict.fromkeys([types.MethodType, types.BuiltinMethodType], Kind.METHOD),
    **dict.fromkeys([staticmethod, classmethod], Kind.DECORATED),
    **dict.fromkeys([weakref.ref, *weakref.ProxyTypes], Kind.WEAK),
    tuple: Kind.TUPLE,
    types.MappingProxyType: Kind.MAPPING_PROXY,
    types.CellType: Kind.CELL,
    types.FunctionType: Kind.FUNCTION,
    functools.partial: Kind.PARTIAL,
    type(functools.cache(print)): Kind.MEMOISED,
}
_CLASSES: weakref.WeakKeyDictionary[type, tuple[Kind, list[str]]] = weakref.WeakKeyDictionary()


def unwrap(value: Any) -> Any:
    """Look through `DataParallel`, `DistributedDataParallel` and `torch.compile`."""
    if issubclass(type(value), nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(value.module)
    if issubclass(type(value), nn.Module):
        return unwrap(value._modules["_orig_mod"]) if "_orig_mod" in value._modules else value
    if type(value) is types.FunctionType and value.__code__.co_filename.endswith("eval_frame.py"):
        return getattr(value, "_torchdynamo_orig_callable", value)
    return value


@functools.cache
def is_library(module: str | None) -> bool:
    """An installed library's globals and classes know nothing of the caller's model."""
    package = (module or "").partition(".")[0]
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    installed = not {"site-packages", "dist-packages"}.isdisjoint(folders)
    return installed or package in ("camotta", "torch") or package in sys.stdlib_module_names


def base_of(cls: type) -> Any:
    """The built-in type that makes and fills the class's instances."""
    return cls if cls in _BASES else next(base for base in _BASES if issubclass(cls, base))


def _classify(cls: type) -> Kind:
    if issubclass(cls, Tensor):
        return Kind.TENSOR
    if issubclass(cls, tuple | frozenset):
        return Kind.TUPLE
    if issubclass(cls, FROZEN_DICT):
        return Kind.FROZEN_DICT
    if issubclass(cls, nn.Module):
        return Kind.OBJECT
    if str(cls.__module__).startswith(_TORCH_CODE_MODULES):
        return Kind.OPAQUE
    packages = {str(each.__module__).partition(".")[0] for each in cls.__mro__}
    shared = packages & ({"camotta"} | sys.stdlib_module_names - _DATA_MODULES)
    if shared or cls is object or issubclass(cls, _TRAINING) or hasattr(cls, "__del__"):
        return Kind.OPAQUE
    try:
        base_of(cls).__new__(cls)
    except TypeError:  # Its state is in C.
        return Kind.OPAQUE
    return Kind.OBJECT


def _facts(cls: type) -> tuple[Kind, list[str]]:
    """A class's kind and slots."""
    if cls not in _CLASSES:
        members = (item for each in cls.__mro__ for item in vars(each).items())
        slots = [k for k, v in members if type(v) is types.MemberDescriptorType and k[:2] != "__"]
        _CLASSES[cls] = _KINDS.get(cls) or _classify(cls), slots
    return _CLASSES[cls]


def kind_of(value: Any) -> Kind:
    if type(value) is np.ndarray and value.dtype.hasobject:
        return Kind.OPAQUE
    return _KINDS.get(type(value)) or _facts(type(value))[0]


def is_empty(value: Any) -> bool:
    """Most of what a model holds is its layers' unused tables of hooks."""
    return type(value) in (dict, OrderedDict, set) and not value and not attributes(value)


def attributes(value: Any) -> dict[str, Any]:
    """The object's own `__dict__`, if it has one."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def slots(value: Any) -> dict[str, Any]:
    filled = {}
    for name in _facts(type(value))[1]:
        try:
            filled[name] = object.__getattribute__(value, name)
        except AttributeError:
            continue
    return filled


def items(value: Any) -> list[Any]:
    """A container's items, or its keys and values in turn, whatever its class overrides."""
    base = base_of(type(value))
    if issubclass(base, dict):
        return list(chain.from_iterable(base.items(value)))
    return list(base.__iter__(value)) if base in (list, set, deque) else []


def refill(container: Any, entries: list[Any]) -> None:
    """The reverse of `items`."""
    base = base_of(type(container))
    if issubclass(base, dict):
        base.clear(container)
        for key, entry in zip(entries[::2], entries[1::2], strict=True):
            base.__setitem__(container, key, entry)
    elif base in (list, set, deque):
        base.clear(container)
        (set.update if base is set else base.extend)(container, entries)


def parts(value: Any) -> list[Any]:
    """What belongs to the value."""
    if (inner := unwrap(value)) is not value:
        return [inner]
    match kind_of(value):
        case Kind.OBJECT:
            return [*chain(*attributes(value).items(), *slots(value).items()), *items(value)]
        case Kind.TUPLE:
            return list(value)
        case Kind.FROZEN_DICT:
            return list(chain(*FROZEN_DICT.items(value), *attributes(value).items()))
        case Kind.MAPPING_PROXY:
            # A proxy has no attribute for the mapping that it wraps.
            return gc.get_referents(value)
        case Kind.CELL:
            return [] if value == types.CellType() else [value.cell_contents]
        case Kind.FUNCTION:
            named = chain(*(value.__kwdefaults__ or {}).items(), *vars(value).items())
            return [value.__code__, value.__defaults__, *(value.__closure__ or ()), *named]
        case Kind.METHOD:
            return [value.__self__, getattr(value, "__func__", None)]
        case Kind.DECORATED:
            return [value.__func__]
        case Kind.MEMOISED:
            return [value.__wrapped__, value.cache_info().misses]
        case Kind.PARTIAL:
            return [value.func, value.args, value.keywords]
        case Kind.DATA:
            return [bytes(value.get_state().numpy()) if _is_torchs(value) else pickle.dumps(value)]
    return []


def _is_torchs(generator: Any) -> bool:
    """Its pickle holds an address."""
    return type(generator) is torch.Generator


def surroundings(value: Any) -> dict[str, Any]:
    """What the value only refers to: its globals, its class's members, or its weak target."""
    match kind_of(value):
        case Kind.FUNCTION if not is_library(value.__globals__.get("__name__")):
            return resolve_globals(value.__globals__, global_names(value.__code__))
        case Kind.OBJECT if type(value).__dictoffset__ and not is_library(type(value).__module__):
            own, members = attributes(value), dict[str, Any]()
            for cls in reversed(type(value).__mro__):
                members |= {} if is_library(cls.__module__) else vars(cls)
            return {k: v for k, v in members.items() if k[:2] != "__" and k not in own}
        case Kind.WEAK:
            try:
                return {"": value() if type(value) is weakref.ref else value.__repr__.__self__}
            except ReferenceError:
                return {}
    return {}


class Contents:
    """Every object that a model leads to, by id.

    Attributes:
        held: The model's own, however they are nested.
        outside: Those that only its hooks and `surroundings` lead to, such as the caller's logs.
    """

    def __init__(self, model: nn.Module) -> None:
        self.held: dict[int, Any] = {}
        self.outside: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._hooks: set[int] = set()
        pending = [(model, True)]
        while pending:
            value, held = pending.pop()
            if id(value) in self.held or (id(value) in self.outside and not held):
                continue
            self.outside.pop(id(value), None)
            (self.held if held else self.outside)[id(value)] = value
            if is_empty(value):
                continue
            for part, belongs in self._onward(value, held):
                self._holders[id(part)].append(id(value))
                pending.append((part, belongs))

    def _onward(self, value: Any, held: bool) -> list[tuple[Any, bool]]:
        """A layer that code names is the model's too. One in an outer container is only listed."""
        # A recorder that keeps its hook's handle is still the caller's.
        if not held and (is_layer(value) or type(value) is RemovableHandle):
            return []
        if is_layer(value):
            self._hooks |= {id(v) for k, v in vars(value).items() if k in _HOOKS}
        kind, owns = (
            kind_of(value),
            held and id(value) not in self._hooks and not _is_trainer(value),
        )
        names, members = kind not in _LISTING, held and kind is Kind.OBJECT
        objects = (part for part in parts(value) if type(part) not in SCALARS)
        return [
            *((part, owns or (names and is_layer(part))) for part in objects),
            *((x, is_layer(x) or (members and _is_cache(x))) for x in surroundings(value).values()),
        ]

    def leading_to(self, targets: Iterable[int]) -> set[int]:
        """The targets, and every object from which one can be reached."""
        found, pending = set(), list(targets)
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                pending += self._holders.get(each, ())
        return found


_LISTING = (Kind.OBJECT, Kind.TUPLE, Kind.FROZEN_DICT, Kind.MAPPING_PROXY)
_HOOKS = {name for name in vars(nn.Module()) if name.endswith("_hooks")}


def is_layer(value: Any) -> bool:
    """`isinstance` would also take a proxy for its target."""
    return issubclass(type(value), nn.Module)


def _is_trainer(value: Any) -> bool:
    """Lightning's trainer accumulates every batch's predictions, which the copy can share."""
    return any(
        cls.__name__ == "Trainer"
        and cls.__module__.startswith(("lightning.", "pytorch_lightning."))
        for cls in type(value).__mro__
    )


def _is_cache(member: Any) -> bool:
    """A class's dict of tensors is the model's state. Its lists and counts are logs."""
    return type(member) is dict and all(isinstance(each, Tensor) for each in member.values())


def is_sentinel(value: Any) -> bool:
    """A library's empty object, which its code knows by identity."""
    cls = type(value)
    foreign = is_library(cls.__module__) and cls.__module__ != "argparse"
    plain = foreign and base_of(cls) is object and not is_layer(value)
    return plain and kind_of(value) is Kind.OBJECT and not parts(value)
