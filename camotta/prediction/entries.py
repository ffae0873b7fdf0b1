"""What is known of each mask, kept in the results folder so that no run has to redo it."""

import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from camotta.files import file_digest, parsing
from camotta.resuming.log import Log, Place


class Version(NamedTuple):
    """The digest of a photo or video, and the size and times at which it had that digest."""

    content: str
    stamp: str

    @classmethod
    def of(cls, path: Path, known: "Version | None" = None) -> "Version":
        """A file that has not been touched since it was `known` is not read again."""
        stat = path.stat()
        stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        return known if known and known.stamp == stamp else cls(file_digest(path), stamp)


class Preview(NamedTuple):
    """Small pictures as data URLs: the photo, and two outlines to lay over it."""

    width: int
    height: int
    photo: str
    before: str | None
    after: str


class Entry(NamedTuple):
    """The result for a photo, or for a frame of a video.

    Attributes:
        image: The source's name.
        mask: The mask's path in the results folder.
        area: The share of the picture that is marked.
        box: Left, top, right and bottom; the last two lie just past the marked pixels.
        quality: None for a mask from before it was recorded.
    """

    image: str
    mask: str
    version: Version
    frame: int | None
    seconds: float | None
    status: str
    area: float
    box: tuple[int, ...] | None
    quality: float | None
    faults: tuple[str, ...]

    @property
    def target(self) -> str:
        """A photo's mask, or a video's folder of masks."""
        return self.mask if self.frame is None else str(PurePosixPath(self.mask).parent)


class Entries:
    """An entry is written before its mask, so a mask with none is someone else's.

    What is added shows only in an `Entries` that is made afterwards.

    Attributes:
        by_mask: The latest entry for each mask, even if that is gone or was never written.
        lengths: The number of frames in each sound video, by its digest.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self.by_mask: dict[str, Entry] = {}
        self.lengths: dict[str, int] = {}
        self._log = Log(folder, "predictions", rank)
        # A mask that is deleted is made again, perhaps by another process and so in another file.
        self._attempts: dict[str, int] = {}
        # Previews stay on the disk, since together they would outweigh the model.
        self._previews: dict[str, Place | None] = {}
        for place, line in self._log:
            remedy = f"Delete its line {place.number} and the mask that it is for"
            with parsing(place.path, "predict", remedy):
                self._read(json.loads(line), place)

    def _read(self, fields: dict, place: Place) -> None:
        if "frames" in fields:
            self.lengths[fields["content"]] = int(fields["frames"])
            return
        attempt, preview = int(fields.pop("attempt")), fields.pop("preview")
        entry = Entry(**fields)
        entry = entry._replace(
            version=Version(*entry.version),
            area=float(entry.area),
            box=entry.box and tuple(entry.box),
            faults=tuple(entry.faults),
        )
        if attempt >= self._attempts.get(entry.mask, 0):
            self.by_mask[entry.mask], self._attempts[entry.mask] = entry, attempt
            self._previews[entry.mask] = place if preview else None

    def add(self, entry: Entry, preview: Preview | None) -> None:
        attempt = self._attempts.get(entry.mask, 0) + 1
        self._log.add(entry._asdict() | {"attempt": attempt, "preview": preview})

    def add_length(self, name: str, version: Version, frames: int) -> None:
        self._log.add({"image": name, "content": version.content, "frames": frames})

    def has_preview(self, entry: Entry) -> bool:
        return self._previews[entry.mask] is not None

    def preview(self, entry: Entry) -> Preview | None:
        place = self._previews[entry.mask]
        return place and Preview(*json.loads(place.read())["preview"])
