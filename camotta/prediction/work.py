"""The stages that a photo or frame goes through: read, masked, written."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from camotta.adapter import Adapter
from camotta.failures import Failures
from camotta.files import replacing, write_atomically
from camotta.imaging import photos, videos
from camotta.imaging.encoding import as_png, encoded
from camotta.imaging.transparency import BLACK, flatten_alpha
from camotta.prediction import drawing, layout, page
from camotta.prediction.entries import Entry, Version
from camotta.prediction.folder import ResultsFolder
from camotta.prediction.sources import Source
from camotta.processes import Group


class Job(NamedTuple):
    """A photo or a frame. `saved` is its mask, if it has one and lacks only the rest."""

    source: Source
    version: Version
    picture: Image.Image
    mask_name: str
    saved: Image.Image | None = None
    frame: int | None = None
    seconds: float | None = None


class Outcome(NamedTuple):
    """The defaults are for a mask that was saved with no entry. `before` has the preview's size."""

    job: Job
    mask: Image.Image
    status: str = "unrecorded"
    quality: float | None = None
    faults: tuple[str, ...] = ()
    before: Image.Image | None = None
    previewed: bool = True


def read_photo(folder: ResultsFolder, source: Source) -> Job:
    name = folder.targets[source]
    saved = _saved_mask(folder, name) if folder.holds(name) else None
    return Job(
        source, folder.version(source), photos.open_photo_with_alpha(source.path), name, saved
    )


def _saved_mask(folder: ResultsFolder, name: str) -> Image.Image:
    return photos.decode(folder.path / name).image.convert("L")


def read_videos(
    folder: ResultsFolder, sources: Sequence[Source], group: Group, failures: Failures, quiet: bool
) -> Iterator[Job]:
    """Processes share each video's frames, so that one long video keeps them all busy."""
    hidden = True if quiet else None
    for index, source in enumerate(tqdm(sources, "videos", disable=hidden if sources else True)):
        target, count = folder.targets[source], 0
        with failures.noting(source.name, OSError, ValueError, ImportError):
            with videos.opened(source.path) as video:
                version = folder.version(source)
                bar = tqdm(video.frames(), "frames", video.stated_frames, False, disable=hidden)
                for number, seconds, picture in bar:
                    turn, skipped = divmod(number, folder.every)
                    name, count = layout.frame_mask(target, number), number + 1
                    own = not skipped and (index + turn) % group.size == group.rank
                    if own and not folder.holds(name):
                        yield Job(source, version, picture(), name, None, number, seconds)
            if group.leads:
                folder.entries.add_length(source.name, version, count)


def masked(
    jobs: Iterator[Job], adapter: Adapter, iters: int, model_inputs: Mapping[str, Any]
) -> Iterator[Outcome]:
    """A frame gets a preview only if it is the best so far for its card on the page."""
    best: dict[tuple[Source, int], float] = {}

    def mask(job: Job) -> Outcome:
        if job.saved:
            return Outcome(job, job.saved)
        outcome = _run(job, adapter, iters, model_inputs)
        if job.seconds is None:
            return outcome
        card, quality = (job.source, page.stretch(job.seconds)), outcome.quality or 0
        previewed = quality > best.get(card, -1)
        best[card] = max(quality, best.get(card, 0))
        return outcome._replace(previewed=previewed)

    # A generator would hold one large photo and its mask while the next is worked on.
    return map(mask, jobs)


def _run(job: Job, adapter: Adapter, iters: int, model_inputs: Mapping[str, Any]) -> Outcome:
    result = adapter.run(job.picture, iters, **model_inputs)
    before = _as_image(result.at("before", drawing.preview_size(job.picture)[::-1]))
    quality = result.quality.item()
    return Outcome(job, _as_image(result.mask), result.status, quality, result.faults[0], before)


def _as_image(probabilities: Tensor) -> Image.Image:
    return Image.fromarray(photos.to_bytes(probabilities[0, 0]).cpu().numpy())


def write(folder: ResultsFolder, outcome: Outcome) -> None:
    job, mask = outcome.job, outcome.mask
    picture = flatten_alpha(job.picture, BLACK)
    if not job.saved or job.mask_name not in folder.entries.by_mask:
        preview = drawing.preview(picture, outcome.before, mask) if outcome.previewed else None
        folder.entries.add(_entry(outcome), preview)
    if not job.saved:
        write_atomically(folder.prepared(job.mask_name), as_png(mask))
    if job.frame is None and folder.lacks_overlay(job.source):
        overlay = encoded(drawing.overlay(picture, mask), "JPEG", quality=90)
        write_atomically(folder.prepared(folder.overlay(job.source)), overlay)


def _entry(outcome: Outcome) -> Entry:
    job, marked = outcome.job, drawing.marked(outcome.mask)
    return Entry(
        image=job.source.name,
        mask=job.mask_name,
        version=job.version,
        frame=job.frame,
        seconds=job.seconds,
        status=outcome.status,
        area=marked.histogram()[-1] / (marked.width * marked.height),
        box=marked.getbbox(),
        quality=outcome.quality,
        faults=outcome.faults,
    )


def write_video_overlay(folder: ResultsFolder, source: Source) -> None:
    """From the saved masks, so that a run that is killed here redoes only the drawing."""
    target = folder.targets[source]
    stems = (path.stem for path in (folder.path / target).glob("*.png"))
    numbers = {int(stem) for stem in stems if stem.isdecimal() and int(stem) % folder.every == 0}
    if not numbers:
        return

    def drawn(frame: videos.Frame) -> tuple[float, Image.Image]:
        mask = _saved_mask(folder, layout.frame_mask(target, frame.number))
        return frame.seconds, drawing.overlay(frame.picture(), mask)

    overlay = folder.prepared(folder.overlay(source))
    with videos.opened(source.path) as video, replacing(overlay, only_writer=True) as file:
        frames = _select_frames(video, numbers)
        # The first frame tells how the video is turned, and so the shape of its pixels.
        pictures = map(drawn, chain([next(frames)], frames))
        videos.write(file, pictures, video.rate / folder.every, video.pixel_aspect)


def _select_frames(video: videos.Video, numbers: set[int]) -> Iterator[videos.Frame]:
    """Stop at the last of `numbers`, before a damaged video raises its error."""
    last_number = max(numbers)
    for frame in video.frames():
        if frame.number in numbers:
            yield frame
        if frame.number == last_number:
            return
    raise ValueError(f"it has a mask for frame {last_number}, but no such frame")
