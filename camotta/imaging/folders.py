"""Find the images in a folder, and pair them with their masks."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from camotta.imaging.suffixes import PLUGIN_SUFFIXES

Folder = str | os.PathLike[str]

# Pillow knows these, but they hold data, video or drawings.
_NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_USUAL_IMAGES = ("imgs", "img", "images", "image")
_USUAL_MASKS = ("gt", "gts", "gt_object", "masks", "mask")
_USUAL_NAMES = _USUAL_IMAGES + _USUAL_MASKS
# PASCAL VOC and its derivatives ship several of these. The first that is present is used.
_VOC_MASKS = (
    *("segmentationclass", "segmentationclasspng", "segmentationclassaug", "segmentationobject"),
)
IMAGE_FOLDERS = (*_USUAL_IMAGES, "im", "rgb", "jpegimages", "photos")
MASK_FOLDERS = (*_USUAL_MASKS, "labels", "annotations", "groundtruth", "ground_truth", *_VOC_MASKS)
DATASET_IMAGE_DIRECTORIES = (*IMAGE_FOLDERS, "frame", "frames")
# Recycle bins, indexes and thumbnails.
SYSTEM_DIRECTORIES = {
    *("$recycle.bin", "recycler", "#recycle", "system volume information", "__macosx"),
    *("lost+found", "lost.dir", "found.000", "@eadir", "thmbnl"),
}
# These say what a file is, not which sample it belongs to.
_ROLE_DIRECTORIES = {*DATASET_IMAGE_DIRECTORIES, *MASK_FOLDERS, "pred", "preds", "predictions"}
_SAMPLE_NAME_SEPARATOR = "__"


def subfolder(root: Folder, names: tuple[str, ...]) -> Path | None:
    if not Path(root).is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    found = sorted(p for p in Path(root).iterdir() if p.is_dir() and p.name.lower() in names)
    if len(found) > 1:
        # VOC's Annotations holds XML files.
        found = [path for path in found if any(_walk_images(path))] or found

    def get_priority(path: Path) -> int:
        """The rarer names are also used for other things, so they yield to the usual ones."""
        name = path.name.lower()
        return _VOC_MASKS.index(name) + 2 if name in _VOC_MASKS else name not in _USUAL_NAMES

    found = [path for path in found if get_priority(path) == min(map(get_priority, found))]
    if len(found) > 1:
        raise ValueError(f"Both {found[0]} and {found[1]} could be meant; rename one.")
    return found[0] if found else None


def list_images(folder: Folder, names: tuple[str, ...] = IMAGE_FOLDERS) -> list[Path]:
    """The pictures in `folder` and in its subfolder of one of those names. Hidden files are not."""
    places = [Path(folder)]
    if inner := subfolder(folder, names):
        # What lies beside a folder of masks is not masks.
        places = [inner] if names == MASK_FOLDERS else [*places, inner]
    visible = (p for place in places for p in place.iterdir() if not p.name.startswith("."))
    files = sorted(p for p in visible if p.is_file() and is_picture(p))
    if not files:
        raise ValueError(f"{places[-1]} holds no image (JPEG, PNG or another that Pillow reads).")
    return files


def is_picture(file: Path) -> bool:
    if suffix := file.suffix.lower():
        kind = Image.registered_extensions().get(suffix)
        return suffix in PLUGIN_SUFFIXES or (kind in Image.OPEN and kind not in _NO_PICTURES)
    try:
        with Image.open(file) as opened:
            return opened.format not in _NO_PICTURES
    except Exception as error:  # A damaged image is listed, so that its reader reports it.
        return not isinstance(error, UnidentifiedImageError)


def loose_name(name: str) -> str:
    """Equal for names that some file systems, or people, take to be the same."""
    return unicodedata.normalize("NFC", name).casefold()


def _walk_directories(root: Path, stop_names: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield each visible directory once, but none below a parent of one of the `stop_names`."""
    pending, visited = [root], set(root.resolve().parents)
    while pending:
        if (resolved := (directory := pending.pop()).resolve()) in visited:
            continue
        visited.add(resolved)
        yield directory
        children = sorted(filter(os.path.isdir, directory.glob("[!.]*")), reverse=True)
        if not any(child.name.lower() in stop_names for child in children):
            pending += (child for child in children if child.name.lower() not in SYSTEM_DIRECTORIES)


def _walk_images(root: Path) -> Iterator[Path]:
    for directory in _walk_directories(root):
        yield from (x for x in sorted(directory.glob("[!.]*")) if x.is_file() and is_picture(x))


def _name_samples(root: Path, directories: list[Path]) -> dict[Path, str]:
    """Name each image below `directories` so that a photo, its mask and its prediction agree.

    `root/bear/Imgs/0.jpg` and `root/JPEGImages/bear/0.jpg` are both "bear__0.jpg".
    """
    names = {}
    for path in (path for directory in directories for path in _walk_images(directory)):
        parts = path.relative_to(root).parts
        names[path] = _SAMPLE_NAME_SEPARATOR.join(
            part for part in parts if part.lower() not in _ROLE_DIRECTORIES
        )
    if not names:
        raise ValueError(
            f"{directories[0]} holds no image (JPEG, PNG or another that Pillow reads)."
        )
    return names


def _find_named_directories(root: Path, names: tuple[str, ...]) -> list[Path]:
    """Return the subdirectory of `root` with one of `names`, or else that of each sequence."""
    parents = _walk_directories(root, (*DATASET_IMAGE_DIRECTORIES, *MASK_FOLDERS))
    return [directory for parent in parents if (directory := subfolder(parent, names))]


def find_masks(root: Folder) -> dict[Path, str]:
    """Return the sample name of each mask in a data set, or in a directory tree of masks."""
    directories = _find_named_directories(root := Path(root), MASK_FOLDERS)
    return _name_samples(root, directories or [root])


def find_maps(root: Folder) -> dict[Path, str]:
    """Return the sample name of each saved prediction in a directory tree."""
    if not (root := Path(root)).is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    names = _name_samples(root, [root])
    return {path: name for path, name in names.items() if root / "overlays" not in path.parents}


def _grouped(
    files: list[Path], key: Callable[[str], str], names: Mapping[Path, str]
) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(Path(names.get(file, file)).stem)].append(file)
    return groups


def pair_by_stem(
    images: list[Path], masks: list[Path], names: Mapping[Path, str] | None = None
) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Return the pairs, and the files left without a partner. Exact stems are matched first.

    `names` replaces the file names of those paths that it holds.
    """
    partners: dict[Path, Path] = {}
    for key in (str, loose_name):
        taken = set(partners.values())
        free = _grouped([mask for mask in masks if mask not in taken], key, names or {})
        unpaired = _grouped([image for image in images if image not in partners], key, names or {})
        for stem, namesakes in unpaired.items():
            if stem in free and len(rivals := max(namesakes, free[stem], key=len)) > 1:
                parent = Path(os.path.commonpath(rivals))
                raise ValueError(
                    f"{parent} has {len(rivals)} files named {stem!r}, which is ambiguous: "
                    f"{', '.join(str(path.relative_to(parent)) for path in rivals)}. Keep one."
                )
            partners |= zip(namesakes, free.get(stem, []), strict=False)
    if not partners:
        raise ValueError(f"No file in {images[0].parent} has a namesake in {masks[0].parent}.")
    paired = {*partners, *partners.values()}
    return sorted(partners.items()), [p for p in (*images, *masks) if p not in paired]


def pair_and_warn(images: dict[Path, str], masks: dict[Path, str]) -> list[tuple[Path, Path]]:
    """Pair files by their sample names."""
    pairs, unpaired = pair_by_stem(list(images), list(masks), images | masks)
    if unpaired:
        listed = ", ".join(map(str, unpaired[:10])) + ", ..." * (len(unpaired) > 10)
        message = f"{len(unpaired)} files have no partner and are left out: {listed}"
        warnings.warn(message, stacklevel=4)
    return pairs


def find_samples(root: Folder) -> tuple[list[tuple[Path, Path]], list[str]]:
    """Return the (image, mask) pairs of a data set, and the sample name of each."""
    image_directories = _find_named_directories(root := Path(root), DATASET_IMAGE_DIRECTORIES)
    mask_directories = _find_named_directories(root, MASK_FOLDERS)
    if not image_directories or not mask_directories:
        raise ValueError(
            f"{root} must hold a folder of images (Imgs) and one of masks (GT), or such a pair in "
            "a subdirectory for each sequence."
        )
    images = _name_samples(root, image_directories)
    pairs = pair_and_warn(images, _name_samples(root, mask_directories))
    _check_single_split(root, {image.parent for image, _ in pairs})
    return pairs, [images[image] for image, _ in pairs]


def _check_single_split(root: Path, directories: set[Path]) -> None:
    """A training split beside a test split looks like two sequences, but must not be pooled."""
    names = sorted({part for path in directories for part in path.relative_to(root).parts})
    training = [name for name in names if re.match("train", name, re.IGNORECASE)]
    held_out = [name for name in names if re.match(r"test|val(id|\d|\b|_)", name, re.IGNORECASE)]
    if training and held_out:
        raise ValueError(
            f"{root} holds the splits {training[0]!r} and {held_out[0]!r}. Give a directory that "
            "holds one split's images and masks, or a list of (image, mask) pairs."
        )


def labelled(root: Folder) -> list[tuple[Path, Path]]:
    """The (image, mask) pairs of a data set's folder."""
    return find_samples(root)[0]
