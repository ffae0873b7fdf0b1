"""Methods and settings as flat mappings of named fields, which read the same in every process."""

import contextlib
import dataclasses
import functools
import io
import logging
import math
import os
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from camotta.adapter import Adapter, Stream
from camotta.config import Config
from camotta.files import content, digest, stable_repr
from camotta.hosts import captures, presets
from camotta.hosts.host import Host
from camotta.isolation import contents
from camotta.resuming.bytecode import compute_code_digest, compute_raw_code_digest
from camotta.storage.fitted import Fitted
from camotta.storage.identity import Identity

# Each value is JSON, or an `Identity`.
Description = dict[str, Any]
_Fields = Iterator[tuple[str, Any]]

_LONGEST, _DEEPEST = 80, 40
_LOGS = (io.IOBase, logging.Logger, logging.Handler, tqdm)
_ENTRIES = ("__call__", "forward", "losses")
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}


def of_adapter(adapter: Adapter, inputs: Mapping[str, Any]) -> Description:
    return of_values(_adapter_settings(adapter, inputs))


def of_model(model: nn.Module, host: Host, inputs: Mapping[str, Any]) -> Description:
    return of_values(_model_settings(model, host, inputs))


def of_method(method: Any) -> Description:
    """Any callable: its code, and all that this takes from its surroundings."""
    fields = of_values({"": method}).items()
    return {name.removeprefix(".") or "method": value for name, value in fields}


def of_values(values: Mapping[str, Any]) -> Description:
    custom_functions = []

    def digest_function(function: types.FunctionType) -> str:
        custom_functions.append(function)
        return compute_code_digest(function.__code__)

    description = _describe_values(values, _Walk(digest_function))
    if custom_functions:
        for name, raw_value in _describe_values(values, _Walk(_digest_raw_function)).items():
            if isinstance(value := description.get(name), str) and value != raw_value:
                description[name] = _CodeField(value)
                description[name].raw_value = raw_value
    return description


def _describe_values(values: Mapping[str, Any], walk: "_Walk") -> Description:
    return dict(field for name, value in values.items() for field in walk.fields(name, value))


def _digest_raw_function(function: types.FunctionType) -> str:
    return compute_raw_code_digest(function.__code__, function.__doc__)


class _CodeField(str):
    """A field that depends on code. It also equals `raw_value`, which camotta 0.3 stored for it."""

    raw_value: str | None = None
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.raw_value)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _adapter_settings(adapter: Adapter, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """All that an adapter's masks depend on, but for the image and the number of steps."""
    settings = {
        "type": type(adapter).__name__,
        "config": adapter.config,
        "seed": adapter.seed,
        "fit": adapter.fitted,
        "guide": adapter.method.guide_status(adapter.config),
        "refiner": adapter.method.describe_refiner(adapter.config),
        "algorithm": adapter.method,
    }
    if isinstance(adapter, Stream):
        settings["steps"] = adapter.steps
    if not _is_platform(type(adapter).__module__):
        usual = vars(Adapter(nn.Identity()))
        own = {name: value for name, value in vars(adapter).items() if name not in usual}
        settings |= {"class": type(adapter), "attributes": own}
    return settings | _model_settings(adapter.model, adapter.host, inputs)


def _model_settings(model: nn.Module, host: Host, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The model comes last, as a change in how it is called also changes its answer."""
    return {
        "host": host,
        "inputs": with_content(inputs),
        "model dtype": {parameter.dtype for parameter in model.parameters()},
        "model": Identity(model, host, inputs),
    }


def with_content(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A file counts by what it holds."""

    def is_file(value: Any) -> bool:
        return isinstance(value, str | os.PathLike) and os.path.isfile(value)  # noqa: PTH113

    return {name: content(Path(x)) if is_file(x) else x for name, x in inputs.items()}


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else digest([ascii(text).encode()])


def _plain(value: Any) -> Any:
    """The value as JSON if it holds no other object, and else `NotImplemented`."""
    match value:
        case Enum() | torch.dtype() | os.PathLike() | complex():
            return _short(str(value))
        case np.generic():
            return _plain(value.item())
        case float() if not math.isfinite(value):
            return str(value)
        case None | bool() | int() | float() | Identity():
            return value
        case str():
            return _short(value)
        case bytes() | bytearray():
            return digest([value])
        case Tensor() | np.ndarray():
            return f"{list(value.shape)} {digest([value])}"
        case Image.Image():
            return f"{value.mode} {value.size} {digest([value.tobytes()])}"
        case Fitted():
            offsets = (offset for _, offset in sorted(value.offsets.items()))
            return f"{digest(offsets)} from seed {value.seed}"
        case types.ModuleType():
            return value.__name__
    # Where a method logs, and on which device it runs, do not change its masks.
    return type(value).__name__ if isinstance(value, (*_LOGS, torch.device)) else NotImplemented


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*map(_names, captures.get_nested_code(code)))


def _is_platform(module: str | None) -> bool:
    """Its code counts by name alone, so that a run outlives an upgrade."""
    package = (module or "").partition(".")[0]
    return package in ("camotta", "torch", "numpy") or package in sys.stdlib_module_names


class _Walk:
    """Names each value by the way to it, such as `blur.sigma` or `options['scale']`."""

    def __init__(self, digest_function: Callable[[types.FunctionType], str]) -> None:
        self._digest_function = digest_function
        self._seen: dict[int, Any] = {}
        self._depth = 0

    def fields(self, name: str, value: Any) -> list[tuple[str, Any]]:
        value = contents.unwrap(value)
        if (plain := _plain(value)) is not NotImplemented:
            return [(name, plain)]
        if id(value) in self._seen or self._depth > _DEEPEST:
            return [(name, type(value).__name__)]
        # Equal tuples are one object or two by chance. Holding a value keeps its id from reuse.
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = value
        self._depth += 1
        # Its own name is always a field, or a change from None to an object would go unseen.
        found = {name: type(value).__name__, **dict(self._inside(name, value))}
        self._depth -= 1
        return list(found.items())

    def _inside(self, name: str, value: Any) -> _Fields:
        match value:
            case Adapter():
                yield from self._each(name, _adapter_settings(value, {}))
            case Config():
                # Those that it leaves out of its repr change results by rounding only.
                counted = (each.name for each in dataclasses.fields(value) if each.repr)
                yield from self._each(name, {key: getattr(value, key) for key in counted})
            case Host():
                yield from self._each(name, vars(value) | {"inputs": with_content(value.inputs)})
            case type():
                yield from self._class(name, value)
            case types.FunctionType():
                yield from self._function(name, value)
            case types.MethodType():
                yield from self._named(name, {"method": value.__func__, "self": value.__self__})
            case functools.partial():
                parts = {"function": value.func, "args": value.args, "keywords": value.keywords}
                yield from self._named(name, parts)
            case staticmethod() | classmethod() | property() | functools.cached_property():
                inner = (getattr(value, key, None) for key in ("__func__", "fget", "func"))
                yield from self.fields(name, next(filter(None, inner), None))
            case Mapping():
                keyed = {f"[{self._text(key)}]": each for key, each in value.items()}
                yield from self._named(name, keyed, dot="")
            case set() | frozenset():
                yield name, _short(str(sorted(map(self._text, value))))
            case list() | tuple() | deque():
                yield from self._sequence(name, value)
            case _:
                yield from self._object(name, value)

    def _named(self, name: str, parts: Mapping[str, Any], dot: str = ".") -> _Fields:
        """The names are a field too, since one that the stored side lacks is not compared."""
        yield f"{name}.names", _short(", ".join(sorted(parts)))
        yield from self._each(name, dict(sorted(parts.items())), dot)

    def _each(self, name: str, parts: Mapping[str, Any], dot: str = ".") -> _Fields:
        for key, value in parts.items():
            yield from self.fields(f"{name}{dot}{key}", value)

    def _text(self, value: Any) -> str:
        return ", ".join(stable_repr(each) for _, each in self.fields("", value))

    def _sequence(self, name: str, items: Any) -> _Fields:
        """One field, so that a log is one thing that changes. Only models stand apart."""
        found = [field for i, x in enumerate(items) for field in self.fields(f"{name}[{i}]", x)]
        yield name, _short(ascii([x for _, x in found if not isinstance(x, Identity)]))
        yield from (field for field in found if isinstance(field[1], Identity))

    def _function(self, name: str, function: types.FunctionType) -> _Fields:
        code, taken = function.__code__, dict(contents.surroundings(function))
        known = _is_platform(function.__globals__.get("__name__"))
        yield name, function.__qualname__ if known else f"code {self._digest_function(function)}"
        arguments = reversed(code.co_varnames[: code.co_argcount])
        taken |= zip(arguments, reversed(function.__defaults__ or ()), strict=False)
        taken |= function.__kwdefaults__ or {}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell refers to nothing.
                taken[key] = cell.cell_contents
        for key, value in list(taken.items()):
            if isinstance(value, types.ModuleType) and not contents.is_library(value.__name__):
                used = captures.resolve_globals(vars(value), _names(code))
                taken |= {f"{key}.{each}": member for each, member in used.items()}
        if not known:
            taken |= {key: x for key, x in vars(function).items() if not key.startswith("__")}
        yield from self._each(name, dict(sorted(taken.items())))

    def _class(self, name: str, cls: type) -> _Fields:
        """Of an installed library's class, only what a call runs first."""
        yield name, cls.__name__
        members = {}
        for base in (each for each in reversed(cls.__mro__) if not _is_platform(each.__module__)):
            whole = not contents.is_library(base.__module__)
            for key, member in vars(base).items():
                if key in _ENTRIES or (whole and not key.startswith(("__", "_abc_"))):
                    members[f"{base.__name__}.{key}"] = member
        if members:
            yield from self._named(name, members)

    def _object(self, name: str, value: Any) -> _Fields:
        yield from self.fields(f"{name}.class", type(value))
        state = contents.attributes(value) | contents.slots(value)
        if isinstance(value, nn.Module):
            state = {key: each for key, each in state.items() if key not in _TORCHS_OWN}
            yield f"{name}.layers", _short(stable_repr(value))
            yield f"{name}.model", Identity(value, presets.complete(Host(), value))
        elif isinstance(value, torch.Generator):
            state = {"seed": value.initial_seed()}
        elif not type(value).__dictoffset__ and not state:
            # Its state is in C, where only pickling reaches. Locks and the like have none to give.
            with contextlib.suppress(Exception):
                state = {"state": value.__reduce_ex__(2)}
        # Later versions of camotta's own classes have more attributes.
        ours = type(value).__module__.startswith("camotta.")
        yield from self._each(name, state) if ours else self._named(name, state)
