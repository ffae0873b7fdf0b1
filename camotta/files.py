"""Files that a crash leaves whole, and that hold tensors and JSON but never code."""

import hashlib
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

File = str | os.PathLike[str]
UNREADABLE = "unreadable"

_FROM_BAD_CONTENT = (
    *(ValueError, TypeError, LookupError, AttributeError, SyntaxError, OverflowError),
    *(RecursionError, safetensors.SafetensorError),
)


@contextmanager
def replacing(path: Path, *, only_writer: bool) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends well.

    The `only_writer` of a path uses the same temporary name each time, so that what a killed run
    left is not left for ever.
    """
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    name = digest([os.fsencode(path.name)]) if only_writer else uuid.uuid4().hex
    unfinished = path.with_name(f".{name}.partial")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_atomically(path: File, content: bytes) -> None:
    """A crash leaves the old file or the new one, never a part."""
    with replacing(Path(path), only_writer=False) as file:
        file.write(content)


def versions() -> dict[str, str]:
    """What is recorded of the software that writes a file."""
    try:
        own = metadata.version("camotta")
    except metadata.PackageNotFoundError:
        own = "not installed"
    return {"camotta": own, "torch": str(torch.__version__)}


def write_tensors(path: File, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write safetensors, with `header` as JSON in its metadata."""
    # Copies, because safetensors refuses tied weights and other layouts.
    plain = {
        name: x.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, x in tensors.items()
    }
    header = {**header, "versions": versions(), "checksum": _checksum(plain)}
    write_atomically(path, safetensors.torch.save(plain, {"camotta": json.dumps(header)}))


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


@contextmanager
def parsing(
    path: File, writer: str, remedy: str = "Replace it with a sound copy"
) -> Iterator[None]:
    """Whatever a wrong or damaged file makes its reader raise becomes an error that names it."""
    try:
        yield
    except _FROM_BAD_CONTENT as error:
        raise ValueError(
            f"{path} is damaged, or was not written by {writer} ({type(error).__name__}: {error}). "
            f"{remedy}."
        ) from error


def refuse_newer(path: File, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this camotta reads up to {newest}. "
            "Upgrade camotta."
        )


def read_tensors(
    path: File, writer: str, newest: int, needs: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `write_tensors` wrote. Only the headers that `writer` makes hold `needs`."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the file that {writer} wrote.")
    with parsing(path, writer), safetensors.safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {})["camotta"])
        version = int(header["format_version"])
        # A copy, as the file is mapped into memory and may later be overwritten.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if needs not in header and version > newest:
        raise ValueError(
            f"{path} was not written by {writer}, or has format version {version}, and this "
            f"camotta reads up to {newest}. Check the path, or upgrade camotta."
        )
    refuse_newer(path, version, newest)
    with parsing(path, writer):
        if needs not in header:
            raise KeyError(needs)
        if "checksum" in header and header["checksum"] != _checksum(tensors):
            raise ValueError("its tensors do not match their checksum")
    return tensors, header


def digest(parts: Iterable[Any]) -> str:
    """A short hash of bytes, tensors and arrays."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = part.detach().to_dense().cpu().float().numpy()
        if isinstance(part, np.ndarray):
            is_numeric = part.dtype.kind in "buif"
            part = (
                np.ascontiguousarray(part, np.float32)
                if is_numeric
                else ascii(part.tolist()).encode()
            )
        hashed.update(part)
    return hashed.hexdigest()[:16]


def file_digest(*paths: Path) -> str:
    """The digest of what those files hold, which need not fit in memory."""

    def chunks() -> Iterator[bytes]:
        for path in paths:
            with path.open("rb") as file:
                yield from iter(partial(file.read, 2**20), b"")

    return digest(chunks())


def content(*paths: Path) -> str:
    """Their digest, or `UNREADABLE`: whoever needs to read them will report why."""
    try:
        return file_digest(*paths)
    except OSError:
        return UNREADABLE


def stable_repr(value: object) -> str:
    """`repr` without memory addresses, which differ between processes."""
    return re.sub(r" at 0x\w+", "", repr(value))
