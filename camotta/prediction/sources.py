"""Find the photos and videos in folder trees, as cameras and computers leave them."""

import os
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from camotta.imaging import folders, videos
from camotta.imaging.suffixes import RAW_SUFFIXES, UNSUPPORTED_VIDEO_SUFFIXES
from camotta.resuming import settings

_ANNOTATIONS = {*folders.MASK_FOLDERS, "edge", "edges", "instance", "depth", "depths", "scribble"}
_ANNOTATION_PREFIXES = ("gt_", "annotations_", "segmentationclass", "segmentationobject")


class Source(NamedTuple):
    """A photo or a video.

    Attributes:
        name: Its path from the folder that holds all inputs.
        root: The input that it was found in, or that it is.
    """

    path: Path
    name: str
    root: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in videos.SUFFIXES

    @property
    def is_shallow(self) -> bool:
        """Whether it is an input, or lies right in one or in its folder of images."""
        between = self.path.relative_to(self.root).parent
        return not between.parts or str(between).lower() in folders.IMAGE_FOLDERS


def find(
    inputs: Sequence[Path], output: Path, with_videos: bool
) -> tuple[list[Source], dict[str, str]]:
    """The sources by name, and what was wrong with each folder that could not be read."""
    if not inputs:
        raise ValueError("predict needs at least one image.")
    for root in inputs:
        if not root.exists():
            raise FileNotFoundError(f"There is no file or folder {root}.")
    holders = (_parts(root if root.is_dir() else root.parent) for root in inputs)
    shared = len([*takewhile(lambda names: len({*names}) == 1, zip(*holders, strict=False))])

    def name(path: Path) -> str:
        return str(PurePosixPath(*_parts(path)[shared:]))

    walk = _Walk(output)
    found = {
        name(path): Source(path, name(path), root)
        for root in inputs
        for path in (walk.files(root) if root.is_dir() else [root])
    }
    sources = [found[key] for key in sorted(found) if with_videos or not found[key].is_video]
    _warn_skipped(walk.raw, "raw files", "export them as JPEG")
    if with_videos:
        _warn_skipped(walk.unsupported_videos, "videos of other formats", "convert them to MP4")
    if not sources:
        raise ValueError(
            f"{', '.join(map(str, inputs))} holds no image (JPEG, PNG or another that Pillow "
            f"reads){' and no video' * with_videos}. {' '.join(walk.unreadable.values())}".strip()
        )
    return sources, {name(path): message for path, message in walk.unreadable.items()}


def _warn_skipped(paths: list[Path], description: str, remedy: str) -> None:
    """Name the first file with each suffix."""
    if examples := {path.suffix.lower(): str(path) for path in reversed(paths)}:
        names = ", ".join(sorted(examples.values()))
        message = f"{len(paths)} {description}, such as {names}, are left out: {remedy}."
        warnings.warn(message, stacklevel=4)


def _parts(path: Path) -> tuple[str, ...]:
    """A drive counts as a folder, since two cards have nothing else in common."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100  Links keep the name that they were given.
    return (whole.drive.strip(":\\"), *whole.parts[1:]) if whole.drive else whole.parts[1:]


class _Walk:
    """Visits each folder once, however many links lead to it."""

    def __init__(self, output: Path) -> None:
        self._output = output.resolve()
        self._seen: set[Path] = set()
        self.unreadable: dict[Path, str] = {}
        self.raw: list[Path] = []
        self.unsupported_videos: list[Path] = []

    def files(self, root: Path) -> Iterator[Path]:
        waiting = deque([root])
        while waiting:
            folder = waiting.popleft()
            if (real := folder.resolve()) in self._seen:
                continue
            self._seen.add(real)
            try:
                if folder != root and self._is_elsewhere(folder, root):
                    continue
                visible = sorted(p for p in folder.iterdir() if not p.name.startswith("."))
                # Unlike `is_dir`, this passes over an entry that cannot be looked at.
                inner = list(filter(os.path.isdir, visible))
            except OSError as error:
                self.unreadable[folder] = f"Cannot read the folder {folder}: {error.strerror}."
                continue
            # Links wait, so that a folder goes by its own name if it has one in the tree.
            for each in _searched(inner):
                (waiting.append if each.is_symlink() else waiting.appendleft)(each)
            yield from self._media(sorted({*visible} - {*inner}))

    def _is_elsewhere(self, folder: Path, root: Path) -> bool:
        """Whether it leads up out of the tree, or to results."""
        real = folder.resolve()
        if root.resolve().is_relative_to(real):
            return True
        if not settings.holds_results(real):
            return False
        if real != self._output:
            warnings.warn(f"{folder} holds camotta's results, and is not searched.", stacklevel=6)
        return True

    def _media(self, files: list[Path]) -> list[Path]:
        # A broken link is kept, to be reported. A pipe or a device is not.
        found = [
            path
            for path in files
            if (os.path.isfile(path) or (path.suffix and not os.path.exists(path)))  # noqa: PTH110, PTH113
            and (path.suffix.lower() in videos.SUFFIXES or folders.is_picture(path))
        ]
        stems = {path.stem for path in found if path.suffix.lower() not in videos.SUFFIXES}
        self.raw += (p for p in files if p.suffix.lower() in RAW_SUFFIXES and p.stem not in stems)
        self.unsupported_videos += (
            path for path in files if path.suffix.lower() in UNSUPPORTED_VIDEO_SUFFIXES
        )
        return found


def _searched(siblings: list[Path]) -> Iterator[Path]:
    is_data_set = any(x.name.lower() in folders.DATASET_IMAGE_DIRECTORIES for x in siblings)
    for folder in siblings:
        name = folder.name.lower()
        annotates = is_data_set and (name in _ANNOTATIONS or name.startswith(_ANNOTATION_PREFIXES))
        if name not in folders.SYSTEM_DIRECTORIES and not annotates:
            yield folder
