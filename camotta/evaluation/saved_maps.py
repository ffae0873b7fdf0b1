"""Our maps and others', in the layout that the field's toolkits read: METHOD/DATA SET/STEM.png."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from camotta.evaluation.data_sets import DataSet
from camotta.evaluation.records import Saved, Series
from camotta.files import content, write_atomically
from camotta.imaging import folders, photos
from camotta.imaging.encoding import as_png, encoded, within

# Enough for a panel of a printed figure.
_INPUT_SIDE = 384


def safe_names(names: Iterable[str], kind: str) -> dict[str, str]:
    """For each name, one that every file system takes for a file, and for no path."""
    owners: dict[str, str] = {}
    safe = {}
    for name in names:
        safe[name] = re.sub(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$|^$', "-", name)
        if (rival := owners.setdefault(folders.loose_name(safe[name]), name)) != name:
            raise ValueError(f"The {kind} {rival!r} and {name!r} would share a folder; rename one.")
    return safe


def layout(
    folder: Path, data_sets: Sequence[DataSet], series: Sequence[Series]
) -> dict[Series, Saved]:
    """Where each series is saved in that results folder."""
    root = folder.resolve()
    for data_set in data_sets:
        if root in {parent.resolve().parent for parent in {x.parent for x in data_set.files}}:
            raise ValueError(f"{folder} holds a data set's own folders; choose another output.")
        stems = {folders.loose_name(Path(name).stem) for name in data_set.names}
        if len(stems) < len(data_set.names):
            raise ValueError(
                f"Two images of {data_set.name} share a stem, and so would their masks."
            )
    kinds = "data sets", "conditions", "methods"
    sets, conditions, methods = map(safe_names, zip(*series, strict=True), kinds)
    return {
        key: Saved(
            root / "masks" / conditions[key.condition] / methods[key.method] / sets[key.data_set],
            root / "inputs" / conditions[key.condition] / sets[key.data_set],
            root / "truths" / sets[key.data_set],
        )
        for key in series
    }


def encode_missing(
    paths: tuple[Path, Path, Path],
    ours: bool,
    mask: np.ndarray,
    photo: Tensor | Image.Image,
    truth: Image.Image,
) -> dict[Path, bytes]:
    """Those of `Saved.files` that are yet to be written. Unless a mask that is there is known to
    be `ours`, it must be this one."""

    def small() -> Image.Image:
        """With the shape that it had before it was stretched for the model."""
        size = within(truth.size, _INPUT_SIDE)
        return photos.open_photo(photo).resize(size)

    makers = (
        lambda: as_png(Image.fromarray(mask)),
        lambda: encoded(small(), "JPEG", quality=92, subsampling=0),
        lambda: as_png(truth),
    )
    if not ours and paths[0].exists() and paths[0].read_bytes() != makers[0]():
        raise FileExistsError(
            f"{paths[0]} would be overwritten, but nothing records that this run wrote it. "
            "Move it, or choose another output folder."
        )
    return {path: make() for path, make in zip(paths, makers, strict=True) if not path.exists()}


def write(files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)


class OthersMaps:
    """Another detector's maps: `files` has one for each image of the data sets that it covers."""

    def __init__(self, name: str, root: folders.Folder, data_sets: Sequence[DataSet]) -> None:
        self.files: dict[str, Path] = {}
        self.data_sets: set[str] = set()
        self._paired: dict[Path, Path] = {}
        for data_set in data_sets:
            inner = folders.subfolder(root, (data_set.name.lower(),))
            if inner is None and len(data_sets) > 1:
                continue
            images = [Path(data_set.name, each) for each in data_set.names]
            map_names = folders.find_maps(inner or root)
            maps = dict(folders.pair_by_stem(images, list(map_names), map_names)[0])
            if missing := [image for image in images if image not in maps]:
                raise ValueError(
                    f"{inner or root} has no map for {len(missing)} images, such as {missing[0]}, "
                    f"so {name!r} cannot be compared with the other methods."
                )
            self.files |= {data_set.image(index): maps[x] for index, x in enumerate(images)}
            self.data_sets.add(data_set.name)
            self._paired |= maps
        if not self.files:
            names = ", ".join(each.name for each in data_sets)
            raise ValueError(f"{root} holds no folder that is named as a data set ({names}).")

    def description(self) -> dict[str, str]:
        """Each map is a field, so that more data sets may follow."""
        maps = {f"map {image.as_posix()}": content(file) for image, file in self._paired.items()}
        return {"method": "saved maps"} | maps
