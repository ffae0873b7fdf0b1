"""`results.html`: each photo before and after adapting, least trusted first."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from urllib.parse import quote

from camotta.prediction import layout
from camotta.prediction.entries import Entries, Entry, Preview

# The page shows the most trusted frame from each such stretch of a video.
_SECONDS_A_CARD = 10
# A browser holds the whole page in memory.
MOST_CARDS = 10_000


def stretch(seconds: float) -> int:
    """Frames of a video for which this is equal compete for one card."""
    return int(seconds // _SECONDS_A_CARD)


def lines(
    finished: Sequence[Entry],
    failures: Mapping[str, str],
    entries: Entries,
    folder: Path,
    every: int,
) -> Iterator[bytes]:
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    head, middle, tail = template.split("<!-- content -->")
    cards = _least_trusted_first(filter(entries.has_preview, finished))

    def texts() -> Iterator[str]:
        yield from (head, _summary(finished, len(cards)), *_failures(failures), middle)
        # Empty frames have the least quality of all, but must not crowd out the animals.
        shown = sorted(cards, key=lambda entry: entry.area == 0)[:MOST_CARDS]
        for entry in _least_trusted_first(shown):
            if preview := entries.preview(entry):
                yield _card(entry, preview, _links(entry, folder, every))
        yield tail

    return (text.encode(errors="backslashreplace") for text in texts())


def _least_trusted_first(entries: Iterable[Entry]) -> list[Entry]:
    """One for each photo, and for each stretch of video. Those of unknown quality come last."""
    ordered = sorted(
        entries, key=lambda x: (x.quality is None, x.quality, x.image, -(x.frame or 0))
    )
    best = {(entry.target, stretch(entry.seconds or 0)): entry for entry in ordered}
    return [x for x in ordered if best[x.target, stretch(x.seconds or 0)] is x]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _summary(finished: Sequence[Entry], cards: int) -> str:
    photos = [entry for entry in finished if entry.frame is None]
    frames = [entry for entry in finished if entry.frame is not None]
    told = []
    if photos:
        marked = sum(entry.area > 0 for entry in photos)
        told.append(f"Something is marked in {marked:,} of {counted(len(photos), 'photo')}.")
    if frames:
        marked, videos = sum(x.area > 0 for x in frames), len({x.target for x in frames})
        told.append(
            f"Something is marked in {marked:,} of {counted(len(frames), 'frame')} from "
            f"{counted(videos, 'video')}; the most trusted frame of every {_SECONDS_A_CARD} "
            "seconds is shown."
        )
    if cards > MOST_CARDS:
        told.append(
            f"<strong>Only {MOST_CARDS:,} of {cards:,} pictures fit on this page: the least "
            "trusted of those with something marked, and then empty ones.</strong>"
        )
    return f'<p>{" ".join(told)} <a href="{layout.TABLE}">{layout.TABLE}</a> lists all.</p>\n'


def _failures(failures: Mapping[str, str]) -> Iterator[str]:
    if failures:
        yield f"<details><summary>{counted(len(failures), 'file')} could not be read</summary><ul>"
        for name, message in failures.items():
            yield f"<li><bdi>{escape(name)}</bdi>: <bdi>{escape(message)}</bdi></li>\n"
        yield "</ul></details>\n"


def _links(entry: Entry, folder: Path, every: int) -> str:
    links = {"mask": _url(entry.mask)}
    if (folder / (overlay := layout.overlay_of(entry, every))).exists():
        links["overlay"] = _url(overlay) + (f"#t={entry.seconds:.3f}" if entry.seconds else "")
    return " ".join(f'<a href="{url}" target="_blank">{text}</a>' for text, url in links.items())


def _url(name: str) -> str:
    return quote(os.fsencode(name))


def _card(entry: Entry, preview: Preview, links: str) -> str:
    def panel(title: str, outline: str | None) -> str:
        if outline is None:
            return f'<div data-title="{title}: not recorded"></div>'
        size = f'width="{preview.width:d}" height="{preview.height:d}"'
        picture = f'<img loading="lazy" {size} alt="{title}" src="{escape(outline)}">'
        return f'<div data-title="{title}">{picture}</div>'

    facts = [
        "quality not recorded" if entry.quality is None else f"quality {entry.quality:.2f}",
        f"{100 * entry.area:.3g}% marked" if entry.area else "empty",
        entry.status,
        *entry.faults,
    ]
    if entry.frame is not None:
        facts.append(f"frame {entry.frame} at {entry.seconds:.1f} s")
    # Both panels take the photo from one property, which halves the page.
    return (
        f'<figure class="{"marked" if entry.area else "empty"}" '
        f'style="--photo:url({escape(preview.photo)})">'
        f"{panel('before', preview.before)}{panel('after', preview.after)}"
        f"<figcaption><bdi>{escape(entry.image)}</bdi> <span>{escape(' · '.join(facts))}</span> "
        f"<small>{links}</small></figcaption></figure>\n"
    )
