"""Read the format that `torch.save` wrote before torch 1.6, without running pickled code.

`torch.load(weights_only=True)` rejects this format. A file is five pickles (magic number, protocol
version, system information, content, storage keys) followed by each storage's length and bytes.
"""

import pickle
import struct
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch._weights_only_unpickler import Unpickler

from camotta.files import File

_MAGIC_BYTES = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_HEADER_PICKLE_COUNT = 3
_ELEMENT_COUNT = struct.Struct("<q")


def is_legacy_checkpoint(path: File) -> bool:
    with Path(path).open("rb") as file:
        return _MAGIC_BYTES in file.read(32)


class _StorageUnpickler(Unpickler):
    """torch's restricted unpickler. It allocates zeroed storages, at most `max_bytes` in total."""

    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        # Python 2 pickled text and binary data alike, and only latin-1 decodes both.
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, Tensor] = {}
        self._remaining_bytes = max_bytes

    def persistent_load(self, persistent_id: Any) -> torch.TypedStorage:
        match persistent_id:
            case ("storage", storage_type, str(key), _, int(element_count), None):
                dtype = getattr(storage_type, "dtype", torch.uint8)
            case _:
                raise pickle.UnpicklingError(f"Unsupported storage reference {persistent_id!r}")
        if key not in self.storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise EOFError("its storages are larger than the file")
            self.storages[key] = torch.zeros(element_count, dtype=dtype, device="cpu")
        storage = self.storages[key].untyped_storage()
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def read_legacy_checkpoint(path: File) -> Any:
    """Return the saved object, with every tensor on the CPU.

    Raises:
        pickle.UnpicklingError: It refers to a global that `weights_only=True` does not allow.
        EOFError: The file is truncated, or its storages do not match their references.
    """
    with Path(path).open("rb") as file:
        for _ in range(_HEADER_PICKLE_COUNT):
            Unpickler(file, encoding="latin-1").load()
        unpickler = _StorageUnpickler(file, max_bytes=Path(path).stat().st_size)
        content = unpickler.load()
        for key in Unpickler(file, encoding="latin-1").load():
            storage = unpickler.storages.pop(key)
            (element_count,) = _ELEMENT_COUNT.unpack(file.read(_ELEMENT_COUNT.size))
            byte_count = file.readinto(storage.view(torch.uint8).numpy().data)
            if (element_count, byte_count) != (storage.numel(), storage.nbytes):
                raise EOFError(f"storage {key} has {byte_count} of {storage.nbytes} bytes")
    if unpickler.storages:
        raise EOFError(f"{len(unpickler.storages)} storages have no data")
    with torch.sparse.check_sparse_tensor_invariants():
        torch._utils._validate_loaded_sparse_tensors()
    return content
