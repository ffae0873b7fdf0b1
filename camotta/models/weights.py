"""Load a checkpoint as researchers save them, strictly and without running any code in it."""

import os
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from camotta.files import File
from camotta.models.legacy_checkpoint import is_legacy_checkpoint, read_legacy_checkpoint

_WRAPPERS = ("module", "_orig_mod")
# Buffers that thop, torchstat and torch's AveragedModel leave in a model. None is a weight.
_COUNTERS = {
    *("total_ops", "total_params", "n_averaged", "input_shape", "output_shape"),
    *("parameter_quantity", "inference_memory", "MAdd", "Flops", "Memory", "duration"),
}
# By a member that only such an archive has: the format's name, and how to extract a state dict.
_PROGRAM_ARCHIVES = {
    "archive_format": (
        "torch.export archive (.pt2)",
        "with torch.save(torch.export.load({path!r}).state_dict, 'weights.pth')",
    ),
    "constants.pkl": (
        "TorchScript archive",
        "in an older torch with torch.save(torch.jit.load({path!r}).state_dict(), 'weights.pth')",
    ),
}
_READ_ERRORS = (
    *(safetensors.SafetensorError, zipfile.BadZipFile, struct.error, UnicodeDecodeError),
    *(OSError, RuntimeError, EOFError, LookupError),
)


class _Skipped:
    """Stands in for data that is not needed, so that not even its own library's code runs."""

    def __init__(self, *_: Any) -> None: ...
    def __setstate__(self, _: Any) -> None: ...


def _named(stand_in: Any, modules: str, names: str) -> list[tuple[Any, str]]:
    return [(stand_in, f"{module}.{name}") for module in modules.split() for name in names.split()]


# Plain data that training scripts store beside the weights.
_STAND_INS: list[Any] = [
    *_named(_Skipped, "numpy", "dtype ndarray"),
    *_named(_Skipped, "numpy.core.multiarray numpy._core.multiarray", "scalar _reconstruct"),
    *_named(
        _Skipped,
        "pathlib pathlib._local",
        "PosixPath WindowsPath PurePosixPath PureWindowsPath Path",
    ),
    *_named(_Skipped, "datetime", "date time datetime timedelta timezone"),
    *_named(_Skipped, "builtins", "bytes dict float frozenset int list range slice"),
    *_named(_Skipped, "argparse", "Namespace"),
    *_named(_Skipped, "types", "SimpleNamespace"),
    *_named(_Skipped, "torch.torch_version", "TorchVersion"),
    # torch puts items only into its own kinds of container.
    *_named(lambda *_: [], "collections", "deque"),
    *_named(lambda *_: {}, "collections", "defaultdict"),
    *_named(OrderedDict, "easydict", "EasyDict"),
    *_named(OrderedDict, "yacs.config", "CfgNode"),
]


def _read_torch_file(path: File) -> Any:
    """Read either `torch.save` format with torch's restricted unpickler."""
    if is_legacy_checkpoint(path):
        return read_legacy_checkpoint(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            member_names = {name.rpartition("/")[2] for name in archive.namelist()}
        for marker, (format_name, conversion) in _PROGRAM_ARCHIVES.items():
            if marker in member_names:
                raise ValueError(
                    f"{path} is a {format_name}, and loading one can run code. If you trust it, "
                    f"extract its weights {conversion.format(path=os.fspath(path))}"
                )
    return torch.load(path, "cpu", weights_only=True)


def load_checkpoint(model: nn.Module, path: File) -> None:
    """Load safetensors, or a `torch.save` file with the state dict at its top or nested in it."""
    try:
        if Path(path).suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals(_STAND_INS):
                stored = _read_torch_file(path)
    except FileNotFoundError:
        raise
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds {named[1]}" if named else "is no checkpoint, or holds pickled objects"
        raise ValueError(
            f"{path} {problem}, which could run code. If you trust it, read it with "
            "torch.load(path, weights_only=False) and save only the state dict."
        ) from error
    except _READ_ERRORS as error:
        raise ValueError(f"{path} is damaged or incomplete; copy it again. ({error})") from error

    wanted = {_unwrapped(name): name for name in model.state_dict()}
    found = {
        place: {wanted.get(_unwrapped(name), name): value for name, value in weights.items()}
        for place, weights in _state_dicts(stored)
    }
    if not found:
        raise ValueError(f"{path} holds no state dict; save model.state_dict().")
    overlap = {place: len(weights.keys() & wanted.values()) for place, weights in found.items()}
    best = [place for place in found if overlap[place] == max(overlap.values())]
    if len(best) > 1 and overlap[best[0]]:
        raise ValueError(f"{path} holds several sets of weights, {best}; save the one you mean.")
    load_strictly(model, found[best[0]], path)


def _unwrapped(name: str) -> str:
    """`DataParallel` and `torch.compile` add their names in front, in any order or further in."""
    parts = [part for part in name.split(".") if part != "_orig_mod"]
    while parts[0] in _WRAPPERS and len(parts) > 1:
        parts = parts[1:]
    return ".".join(parts)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _state_dicts(stored: Any, place: str = "") -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    if not isinstance(stored, Mapping):
        return
    if tensors := {k: v for k, v in stored.items() if isinstance(k, str) and torch.is_tensor(v)}:
        yield place, tensors
    for key, value in stored.items():
        yield from _state_dicts(value, f"{place}/{key}".lstrip("/"))


def load_strictly(model: nn.Module, weights: Mapping[str, Tensor], source: File) -> None:
    """A mismatch is found before anything is loaded."""
    own = model.state_dict()
    weights = {k: v for k, v in weights.items() if k in own or _last(k) not in _COUNTERS}
    # Older files lack BatchNorm's counter, which torch itself forgives.
    optional = {"num_batches_tracked", "total_ops", "total_params"}
    faults = {
        "missing": [k for k in own if k not in weights and _last(k) not in optional],
        "unknown": [name for name in weights if name not in own],
        "of another shape": [k for k in own if k in weights and own[k].shape != weights[k].shape],
    }
    if listed := [f"{len(v)} {k}, such as {v[0]!r}" for k, v in faults.items() if v]:
        raise ValueError(
            f"{source} does not fit this {type(model).__name__}. Tensors: {'; '.join(listed)}. "
            "Build the model with the settings that it was trained with."
        )
    model.load_state_dict({**own, **weights})
