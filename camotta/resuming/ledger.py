"""What `predict`, `evaluate` or `train` has recorded about a folder, and how a run claims it."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from camotta import files
from camotta.resuming.descriptions import Description
from camotta.storage.identity import Fingerprint, Identity

# A description for each thing that results depend on: the run, a method, a photo.
Parts = dict[str, Description]

_CHANGING = "(changes during a run)"
_WAY_OUT = "choose another output folder"


@dataclass
class Ledger:
    """The stored `parts`, the digests of the `files` that runs rewrite, and all the `versions`
    of camotta and torch that have written to the folder."""

    parts: Parts = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)
    versions: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "Ledger":
        """From the JSON of its `vars`."""
        parts = {name: dict(part.items()) for name, part in stored["parts"].items()}
        for value in (value for part in parts.values() for value in part.values()):
            if isinstance(value, dict) and "answer" in value:
                Fingerprint.parse(value)
        written, versions = (
            {name: [*map(str, values)] for name, values in stored[key].items()}
            for key in ("files", "versions")
        )
        return cls(parts, written, versions)

    def claim(
        self, folder: Path, wanted: Parts, used: Collection[str], outputs: Iterable[Path]
    ) -> None:
        """Record a run's parts, unless it would mix with other results or overwrite a file.

        Args:
            wanted: A callable field is a check on an older format: it is given the stored value,
                and says what differs.
            used: The parts that the folder's results depend on. Others may be replaced.
            outputs: The files that the run may write.
        """
        if unknown := sorted(set(used) - self.parts.keys()):
            raise FileExistsError(
                f"{folder} holds results, but no record of the settings of their {unknown[0]}: "
                f"it is lost, or they are not camotta's. Move them, or {_WAY_OUT}."
            )
        for name, part in wanted.items():
            stored = self.parts[name] if name in used else {}
            # Fields that only later versions have are not compared.
            for key in (key for key in part if stored.get(key, _CHANGING) != _CHANGING):
                if difference := _difference(key, stored[key], part[key]):
                    raise ValueError(
                        f"{folder} holds results for another {difference} (in its {name}). "
                        f"Repeat that run's settings, or {_WAY_OUT}."
                    )
            added = {
                k: _recorded(v) for k, v in part.items() if k not in stored and not callable(v)
            }
            self.parts[name] = {
                k: v for k, v in stored.items() if not callable(part.get(k))
            } | added
        self.refuse_foreign(outputs)
        self._add_versions(folder, resumes=bool(used))

    def refuse_foreign(self, outputs: Iterable[Path]) -> None:
        for path in filter(os.path.lexists, outputs):
            if not path.is_file() or files.file_digest(path) not in self.files.get(path.name, ()):
                raise FileExistsError(
                    f"{path} would be overwritten, but nothing records that this run wrote it, or "
                    f"it was edited since. Move it, or {_WAY_OUT}."
                )

    def rewrite(self, path: Path, content: str) -> None:
        """Record the digest that a file is about to have. Until then, it keeps its last one too."""
        self.refuse_foreign([path])
        last = [files.file_digest(path)] if path.exists() else []
        self.files[path.name] = [*last, content]

    def excuse_changes(self, before: Parts, after: Parts) -> None:
        """What running a method changes is its counter, log or cache, and no setting."""
        for name in before.keys() & after.keys() & self.parts.keys():
            for key in before[name].keys() | after[name].keys():
                old, new = before[name].get(key), after[name].get(key)
                if (
                    not any(callable(x) or isinstance(x, Identity) for x in (old, new))
                    and old != new
                ):
                    self.parts[name][key] = _CHANGING

    def _add_versions(self, folder: Path, resumes: bool) -> None:
        own, earlier = files.versions(), self.versions if resumes else {}
        if others := [each for each in earlier.get("camotta", ()) if each != own["camotta"]]:
            warnings.warn(
                f"{folder} holds work of camotta {' and '.join(others)}. It is resumed with "
                f"camotta {own['camotta']}, whose results may differ.",
                stacklevel=4,
            )
        self.versions = {k: list(dict.fromkeys([*earlier.get(k, ()), v])) for k, v in own.items()}


def _recorded(value: Any) -> Any:
    return vars(value.fingerprint) if isinstance(value, Identity) else value


def _difference(name: str, stored: Any, value: Any) -> str | None:
    if callable(value):
        return value(stored)
    if isinstance(value, Identity) and isinstance(stored, dict):
        found = value.difference(Fingerprint.parse(stored), same_call=True)
        return found and f"{name}: {found}"
    shown = ("a model" if isinstance(each, dict | Identity) else each for each in (stored, value))
    return None if stored == value else "{}: {}, not {}".format(name, *shown)
