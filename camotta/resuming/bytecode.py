"""Digests of a function's code, by which a resumed job recognizes a custom method."""

import dis
import re
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from camotta.files import digest

_NO_OPERATIONS = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS"}
# An annotation can turn a local into a cell, and a line break splits a fused pair of accesses.
_VARIABLE_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|DEREF|CLOSURE)")
_CLASS_METADATA = {"__doc__", "__firstlineno__", "__classdict__", "__classdictcell__"}


class _Operation(NamedTuple):
    offset: int
    name: str
    argument: Any


def compute_code_digest(code: CodeType) -> str:
    """Return a digest that ignores comments, docstrings, annotations and line numbers."""
    operations = _remove_metadata(list(_decode_operations(code)))
    offsets = [operation.offset for operation in operations]
    program = [
        (
            name,
            bisect_left(offsets, value)
            if dis.opmap.get(name) in dis.hasjabs + dis.hasjrel
            else _describe_argument(value),
        )
        for _, name, value in operations
    ]
    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest([ascii((parameter_names, program)).encode()])


def _describe_argument(value: Any) -> Any:
    if isinstance(value, CodeType):
        return compute_code_digest(value)
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value


def _decode_operations(code: CodeType) -> Iterator[_Operation]:
    """Yield each operation with its argument's value, since a docstring shifts table indices."""
    for instruction in dis.get_instructions(code):
        offset, name, value = instruction.offset, instruction.opname, instruction.argval
        if accesses := _VARIABLE_ACCESS.findall(name):
            variable_names = value if isinstance(value, tuple) else (value,)
            for access, variable_name in zip(accesses, variable_names, strict=True):
                yield _Operation(offset, access, variable_name)
        elif name not in _NO_OPERATIONS:
            # The value omits the flag bits of arguments such as COMPARE_OP's.
            is_indexed = instruction.opcode in dis.hasconst + dis.hasjabs + dis.hasjrel
            yield _Operation(offset, name, value if is_indexed else (value, instruction.argrepr))


def _remove_metadata(operations: list[_Operation]) -> list[_Operation]:
    """Drop the operations that attach annotations and docstrings to inner functions and classes."""
    kept: list[_Operation] = []
    skip_count = 0
    for operation in operations:
        _, name, value = operation
        stored_name = value if name == "STORE" else value[0] if name == "STORE_NAME" else None
        if skip_count:
            skip_count -= 1
        elif isinstance(value, CodeType) and value.co_name == "__annotate__":
            # Its closure is loaded and packed before it, and attached after MAKE_FUNCTION.
            if value.co_freevars:
                del kept[-len(value.co_freevars) - 1 :]
            skip_count = 2 if value.co_freevars else 1
        elif stored_name in _CLASS_METADATA:
            kept.pop()
        elif stored_name != "__annotate_func__" and not _attaches_annotations(operation):
            kept.append(operation)
    return kept


def _attaches_annotations(operation: _Operation) -> bool:
    return operation.name == "SET_FUNCTION_ATTRIBUTE" and operation.argument[1] == "annotate"


def compute_raw_code_digest(code: CodeType, docstring: str | None = None) -> str:
    """Return the digest that camotta 0.3 stored, which covers the bytecode's table indices."""

    def describe_constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return compute_raw_code_digest(value)
        return _describe_argument(value)

    constants = [
        None if value is docstring else describe_constant(value) for value in code.co_consts
    ]
    names = code.co_names, code.co_varnames, code.co_freevars
    return digest([code.co_code, ascii((constants, names)).encode()])
