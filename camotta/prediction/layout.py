"""Where in the results folder each file goes. Names are relative to it, with forward slashes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from camotta.imaging.folders import loose_name
from camotta.prediction.entries import Entry
from camotta.prediction.sources import Source

TABLE, PAGE = "results.csv", "results.html"


def frame_mask(target: str, number: int) -> str:
    return f"{target}/{number:06}.png"


def overlay(target: str, every: int | None) -> str:
    """`every` is None for a photo. Each value has a name of its own, so none is ever stale."""
    if every is None:
        return f"overlays/{target.removesuffix('.png')}.jpg"
    stem = target[:-4] if target.lower().endswith(".mp4") else target
    return f"overlays/{stem}{f'.every-{every}' * (every > 1)}.mp4"


def overlay_of(entry: Entry, every: int) -> str:
    return overlay(entry.target, None if entry.frame is None else every)


def targets(sources: Sequence[Source], earlier: Iterable[Entry]) -> dict[Source, str]:
    """Each photo's mask, and each video's folder of masks. What has one keeps it.

    `a.jpg` gives `a.png`; beside an `a.bmp`, it gives `a.jpg.png`.
    """
    owners = {entry.target: entry.image for entry in earlier}
    by_name = {name: target for target, name in owners.items()}
    chosen = {source: by_name[source.name] for source in sources if source.name in by_name}
    kept, used = set(chosen.values()), set(map(loose_name, owners))

    names = {loose_name(source.path.name) for source in sources}
    flat = len(names) == len(sources) and all(source.is_shallow for source in sources)
    places = {s: PurePosixPath(s.path.name if flat else s.name) for s in sources}
    stems = Counter(loose_name(str(p.with_suffix(""))) for s, p in places.items() if not s.is_video)
    for source in (source for source in sources if source not in chosen):
        place = places[source]
        short, full = f"{place.with_suffix('')}.png", f"{place}.png"
        # It may have been reached from another input before, and so have had another name.
        same_file = short not in kept and PurePosixPath(owners.get(short, "")).name == place.name
        alone = stems[loose_name(short[:-4])] == 1 and loose_name(short) not in used
        chosen[source] = str(place) if source.is_video else short if same_file or alone else full
    _refuse_rivals(chosen)
    return {source: chosen[source] for source in sources}


def _refuse_rivals(chosen: dict[Source, str]) -> None:
    first: dict[str, Source] = {}
    for source, target in chosen.items():
        name = overlay(target, 1) if source.is_video else target
        if (rival := first.setdefault(loose_name(name), source)) != source:
            raise ValueError(f"{rival.path} and {source.path} would both give {name}; rename one.")


def refuse_mixing(chosen: dict[Source, str], folder: Path) -> None:
    """Masks among the photos would be taken for photos, or photos among masks for masks."""
    output = folder.resolve()
    written = {(folder / name).resolve() for name in {Path(x).parent for x in chosen.values()}}
    # One source stands for all in its folder.
    for parent, source in {s.path.parent: s for s in reversed(chosen)}.items():
        real = parent.resolve()
        within = real.is_relative_to(output) and output.is_relative_to(source.root.resolve())
        if within and output != source.root.resolve() and not source.is_shallow:
            raise FileExistsError(
                f"{folder} holds {source.path}, and nothing records that predict wrote it; "
                "choose another output folder."
            )
        if within or real == output or real in written:
            raise ValueError(f"{parent} holds the photos themselves; choose another output folder.")
