"""Finished runs that outlive the process: in an adapter file, and in the user's cache folder."""

import contextlib
import logging
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from camotta.files import digest, parsing, read_tensors, stable_repr, versions, write_tensors
from camotta.hosts.host import Host
from camotta.isolation.replica import tensors
from camotta.storage.identity import Fingerprint, Identity

FORMAT_VERSION = 1
_MOST_BYTES = 256 * 2**20
_WRITER, _PATTERN = "camotta's cache", "run-" + "[0-9a-f]" * 16 + ".safetensors"

_log = logging.getLogger("camotta")

# "offsets/NAME" is how far a parameter moved, and "losses/NAME" a term at each step.
StoredRun = dict[str, Tensor]


class Learned(NamedTuple):
    """Runs by name, and the model that they are for. See `Fitted` for `uses_legacy_feature`."""

    runs: Mapping[str, StoredRun]
    fingerprint: Fingerprint
    uses_legacy_feature: bool = False


def cache_folder(cache: bool | str | os.PathLike[str] | None) -> Path | None:
    if not isinstance(cache, bool | None):
        return Path(cache).expanduser()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "camotta"
    return Path(os.environ.get("CAMOTTA_CACHE") or usual).expanduser() if cache else None


@dataclass
class RunStore:
    """`settings` are all that a run depends on besides its key and the `model`, a private copy."""

    model: nn.Module
    host: Host
    settings: str
    folder: Path | None = None
    loaded: Learned | None = None

    def name(self, key: Hashable) -> str:
        return digest([ascii([self.settings, stable_repr(key)]).encode()])

    @cached_property
    def from_file(self) -> Mapping[str, StoredRun]:
        if self.loaded is None or Identity(self.model, self.host).difference(
            self.loaded.fingerprint
        ):
            return {}
        return self.loaded.runs

    @cached_property
    def _weights(self) -> str:
        return digest([stable_repr(self.model).encode(), *tensors(self.model)])

    def _path(self, key: Hashable, machine: str) -> Path | None:
        if self.folder is None:
            return None
        parts = self.name(key), self._weights, machine, versions()["camotta"]
        return self.folder / f"run-{digest([ascii(parts).encode()])}.safetensors"

    def get(self, key: Hashable, machine: str) -> StoredRun | None:
        """`machine` tells the device and the precision, between which the cache is not shared."""
        if found := self.from_file.get(self.name(key)):
            return found
        if (path := self._path(key, machine)) is None:
            return None
        try:
            run, header = read_tensors(path, _WRITER, FORMAT_VERSION, needs="fingerprint")
            with parsing(path, _WRITER):
                fingerprint = Fingerprint.parse(header["fingerprint"])
        except (OSError, ValueError):  # It is missing or damaged, and will be written anew.
            return None
        if Identity(self.model, self.host).difference(fingerprint, same_call=True):
            return None
        _log.info("The steps come from %s.", path)
        with contextlib.suppress(OSError):
            os.utime(path)
        return run

    def put(self, key: Hashable, machine: str, run: StoredRun) -> None:
        if (path := self._path(key, machine)) is None:
            return
        fingerprint = vars(Identity(self.model, self.host).fingerprint)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(path, run, {"format_version": FORMAT_VERSION, "fingerprint": fingerprint})
        except OSError as error:
            _log.warning("The steps could not be cached, and will be taken again: %s", error)
        _evict(path.parent)


def _evict(folder: Path) -> None:
    """Keep the files that were used last. Another process may be deleting them too."""
    files, total = [], 0
    for path in folder.glob(_PATTERN):
        with contextlib.suppress(OSError):
            files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > _MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
