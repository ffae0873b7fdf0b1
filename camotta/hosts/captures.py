"""What a call depends on besides the model and the image."""

import contextlib
import dis
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from camotta.hosts import pipelines
from camotta.hosts.host import Host, HostError

_PLAIN = (bool, int, float, str, types.NoneType, torch.dtype, torch.device)
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
# New in Python 3.15.
_LAZY_IMPORT = getattr(types, "LazyImportType", None)


def get_nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Return the code of inner functions and classes, except that of deferred annotations."""
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [inner_code for inner_code in nested if inner_code.co_name != "__annotate__"]


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """`inspect.getclosurevars` would also count attributes that share a global's name."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    return *names, *(name for each in get_nested_code(code) for name in global_names(each))


def resolve_globals(namespace: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those `names` that `namespace` defines, with lazy imports resolved.

    A lazy import that fails is omitted: code that runs without an error never uses it.
    """
    values = {name: namespace[name] for name in names if name in namespace}
    for name in [name for name, value in values.items() if type(value) is _LAZY_IMPORT]:
        try:
            values[name] = values[name].resolve()
        except ImportError:
            del values[name]
    return values


def captured(function: Callable[..., Any] | None) -> list[Any]:
    """What a function, and the helpers beside it that it calls, take from their surroundings."""
    if not isinstance(function, types.FunctionType):
        return [getattr(function, "__self__", function)]
    scope, values, pending, seen = function.__globals__, [], [function], {function}
    while pending:
        current = pending.pop()
        found = [*resolve_globals(scope, global_names(current.__code__)).values()]
        found += [*(current.__defaults__ or ()), *(current.__kwdefaults__ or {}).values()]
        for cell in current.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell refers to nothing.
                found.append(cell.cell_contents)
        for value in found:
            if isinstance(value, types.FunctionType) and value.__globals__ is scope:
                pending += {value} - seen
                seen.add(value)
        values += found
    return values


def refuse_captured_model(host: Host, model: nn.Module) -> None:
    held = {id(value) for value in surroundings(host) if isinstance(value, nn.Module)}
    if held and any(id(module) in held for module in model.modules()):
        raise HostError(
            "Host(forward=) refers to your model itself. It must use its first argument, which is "
            "camotta's copy: Host(forward=lambda model, image: model.predict(image))."
        )


def surroundings(host: Host) -> list[Any]:
    """What `host.forward` captures. camotta's own pipelines take all they need as arguments."""
    own = getattr(host.forward, "__module__", None) == pipelines.__name__
    return [] if own else captured(host.forward)


def is_plain(value: Any) -> bool:
    """Whether it is code or a scalar."""
    return isinstance(value, _PLAIN + _CODE)
