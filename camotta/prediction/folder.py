"""A results folder as a run finds it: what is done, whose files it holds, and its reports."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from camotta.prediction import layout, page, table
from camotta.prediction.entries import Entries, Entry, Version
from camotta.prediction.sources import Source
from camotta.resuming import settings
from camotta.resuming.ledger import Parts


class ResultsFolder:
    """No mask or overlay is ever written over, so what is there is done."""

    def __init__(
        self, path: Path, sources: list[Source], rank: int, every: int, overlays: bool
    ) -> None:
        self.path, self.every, self._overlays, self._rank = path, every, overlays, rank
        self.entries = Entries(path, rank)
        self.targets = layout.targets(sources, self.entries.by_mask.values())
        layout.refuse_mixing(self.targets, path)
        self._versions: dict[Source, Version] = {}

    def holds(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def prepared(self, name: str) -> Path:
        """The path for a new file, whose folder now exists."""
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def overlay(self, source: Source) -> str:
        return layout.overlay(self.targets[source], self.every if source.is_video else None)

    def lacks_overlay(self, source: Source) -> bool:
        return self._overlays and not self.holds(self.overlay(source))

    def lacks_masks(self, source: Source) -> bool:
        target = self.targets[source]
        if not source.is_video:
            return target not in self.entries.by_mask or not self.holds(target)
        version = self._versions.get(source)
        if version is None or version.content not in self.entries.lengths:
            return True
        numbers = range(0, self.entries.lengths[version.content], self.every)
        return not all(self.holds(layout.frame_mask(target, number)) for number in numbers)

    def version(self, source: Source) -> Version:
        return Version.of(source.path, self._versions.get(source))

    def claim(self, described: Parts) -> None:
        """Record the run's settings, unless it would mix with other results or other files."""
        recorded = defaultdict(list)
        for entry in self.entries.by_mask.values():
            recorded[entry.target].append(entry)
        with settings.editing(self.path, "predict") as ledger:
            # Folders from before there were entries know a mask by its photo's digest alone.
            older = {
                name.removeprefix("mask "): Version(part.get("photo", ""), stamp="")
                for name, part in ledger.parts.items()
                if name.startswith("mask ") and self.holds(name.removeprefix("mask "))
            }
            used = older or any(map(self._has_left_files, self.entries.by_mask.values()))
            reports = [self.path / layout.TABLE, self.path / layout.PAGE]
            ledger.claim(self.path, described, ["run"] if used else [], reports)
            for source, target in self.targets.items():
                own = recorded.get(target, [])
                if own or target not in older:
                    self._refuse_foreign(source, known=bool(own))
                    version = next((x.version for x in own if self._has_left_files(x)), None)
                else:
                    version = older[target]
                if version:
                    self._refuse_changed(source, version)

    def _has_left_files(self, entry: Entry) -> bool:
        return self.holds(entry.mask) or self.holds(layout.overlay_of(entry, self.every))

    def _refuse_foreign(self, source: Source, known: bool) -> None:
        for name in self._in_the_way(source, known):
            raise FileExistsError(
                f"{self.path / name} is where {source.path} would go, but nothing records that "
                "predict wrote it. Move it, or choose another output folder."
            )

    def _in_the_way(self, source: Source, known: bool) -> Iterator[str]:
        target = self.targets[source]
        masks = [target]
        if source.is_video and (self.path / target).is_dir():
            masks = [f"{target}/{path.name}" for path in (self.path / target).glob("[0-9]*.png")]
        yield from (x for x in masks if x not in self.entries.by_mask and self.holds(x))
        if self._overlays and not known and self.holds(self.overlay(source)):
            yield self.overlay(source)

    def _refuse_changed(self, source: Source, known: Version) -> None:
        try:
            self._versions[source] = Version.of(source.path, known)
        except OSError:
            # Whoever needs to read it will report that.
            return
        if self._versions[source].content != known.content:
            raise ValueError(
                f"{self.path} holds results for another {'video' if source.is_video else 'photo'} "
                f"than {source.path} under that name. Choose another output folder, or delete "
                f"{self.path / self.targets[source]} and its overlay, if any, to have it redone."
            )

    def write_reports(self, failures: Mapping[str, str]) -> None:
        """They cover every mask in the folder, whichever run and process made it."""
        entries = Entries(self.path, self._rank)
        finished = [entry for entry in entries.by_mask.values() if self.holds(entry.mask)]
        finished.sort(key=lambda entry: (entry.image, entry.frame or 0))
        reports = {
            layout.TABLE: table.lines(finished, failures),
            layout.PAGE: page.lines(finished, failures, entries, self.path, self.every),
        }
        settings.write_reports(self.path, "predict", reports)
