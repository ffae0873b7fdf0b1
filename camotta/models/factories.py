"""Build a user's model from its name on a command line."""

import ast
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from camotta.files import File
from camotta.models.sfnet import SFNet
from camotta.models.weights import load_checkpoint

_FACTORY = re.compile(r"(?P<source>.+?):(?P<factory>[\w.]+)\s*(?P<arguments>\(.*)?", re.DOTALL)
_EXAMPLE = """--model "lib.net:Network(32, backbone='resnet50', pretrained=False)\""""


def build_model(name: str | None, checkpoint: File | None = None) -> nn.Module:
    """`name` is `module:factory` or `file.py:factory`, with any arguments in brackets, or a saved
    SFNet's folder or hub id.

    With no name, this is the SFNet that ships with camotta.
    """
    # A Windows path has a colon too. Unlike pathlib's, this check bears a name that is too long.
    if name is None or ":" not in name or os.path.exists(name):  # noqa: PTH110
        model: nn.Module = SFNet.from_pretrained(name)
    else:
        model = _call_factory(name)
    if checkpoint is not None:
        load_checkpoint(model, checkpoint)
    return model


def _call_factory(name: str) -> nn.Module:
    if not (parts := _FACTORY.fullmatch(name.strip())):
        raise ValueError(f"{name} is no MODULE:FACTORY or FILE.py:FACTORY, as in {_EXAMPLE}.")
    source, attribute, arguments = parts.groups()
    args, keywords = _literals(arguments or "()")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    try:
        factory = attrgetter(attribute)(module)
    except AttributeError:
        factory = None
    if not callable(factory):
        raise ValueError(f"{module.__file__} has no function or class {attribute!r}.")
    try:
        model = factory(*args, **keywords)
    except TypeError as error:
        # With no frame of its own, the factory never began: its arguments were refused.
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise TypeError(
            f"{error}. It is {attribute}{inspect.signature(factory)}; give arguments as in "
            f"{_EXAMPLE}."
        ) from error
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must return a torch module, not a {type(model).__name__}.")
    return model


def _literals(arguments: str) -> tuple[list[Any], dict[str, Any]]:
    """Nothing in them is run."""
    try:
        match ast.parse(f"factory{arguments}", mode="eval").body:
            case ast.Call(ast.Name(), args, keywords) if all(each.arg for each in keywords):
                named = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                if len(named) == len(keywords):
                    return [*map(ast.literal_eval, args)], named
    except (SyntaxError, ValueError, TypeError):
        pass
    raise ValueError(
        f"The arguments {arguments} must be Python literals, with text in quotes, as in "
        f"{_EXAMPLE}. For any other, write a function that builds the model, and name that."
    )


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"Cannot import {name} from {Path.cwd()}: {error}.") from error


def _import_file(given: Path) -> ModuleType:
    """By the name that its own imports expect it to have."""
    if not (file := given.expanduser().resolve()).is_file():
        raise FileNotFoundError(f"Cannot import {given}: there is no such file in {Path.cwd()}.")
    root = min(_roots(file), key=lambda folder: len(folder.parts), default=file.parent)
    sys.path.insert(0, str(root))
    package = file.relative_to(root).parts[0]
    if root != file.parent and not (root / package / "__init__.py").exists():
        # Such a package would give way to a file of its name in the folders that are added next.
        importlib.import_module(package)
    # Research code also imports its neighbours by their bare names, and from its project's top.
    sys.path.extend(map(str, (file.parent, Path.cwd(), _above_packages(file.parent))))
    try:
        module = importlib.import_module(_dotted(file, root))
        if not module.__file__ or not file.samefile(module.__file__):
            raise ImportError(f"its name is taken by {module!r}")
    except ImportError as error:
        top = _above_packages(file.parent)
        raise ImportError(
            f"Cannot import {given}: {error}. If it belongs to a package, run from the folder that "
            f"holds the package, and name it as a module: in {top}, --model "
            f"{_dotted(file, top)}:FACTORY."
        ) from error
    return module


def _dotted(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _above_packages(folder: Path) -> Path:
    """The folder is taken for a package, even without an `__init__.py`."""
    return next((each for each in folder.parents if not (each / "__init__.py").exists()), folder)


def _roots(file: Path) -> Iterator[Path]:
    """For each import of a package that the file is in, the folder that holds that package."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise ImportError(f"Cannot import {file}: {error}.") from error
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(level=level) if 0 < level < len(file.parents):
                yield _above_packages(file.parents[level - 1])
            case ast.ImportFrom(module=str(module), names=names):
                yield from _holding(file, [f"{module}.{each.name}" for each in names])
            case ast.Import(names=names):
                yield from _holding(file, [each.name for each in names])


def _holding(file: Path, modules: list[str]) -> Iterator[Path]:
    """A folder that merely shares a library's name has neither that module nor an `__init__`."""
    for package, inner, *_ in (f"{name}.".split(".") for name in modules):
        for folder in (each for each in file.parents if each.name == package):
            signs = ("__init__.py", *((inner, f"{inner}.py") if inner else ()))
            if any((folder / sign).exists() for sign in signs):
                yield folder.parent
                break
