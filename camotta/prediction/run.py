"""`predict`: photos and videos in, a folder of results out."""

import numbers
import os
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from camotta.adapter import Adapter, check_count
from camotta.background import overlapped, spare_threads
from camotta.failures import Failures
from camotta.imaging.folders import Folder
from camotta.isolation.replica import device_of
from camotta.prediction import work
from camotta.prediction.folder import ResultsFolder
from camotta.prediction.sources import find
from camotta.processes import joined
from camotta.resuming import descriptions, format1, settings
from camotta.resuming.ledger import Parts
from camotta.resuming.lock import lock_output_directory


class Predictions(NamedTuple):
    """Each photo's mask or video's folder of masks, and what was wrong with each other file."""

    masks: dict[Path, Path]
    failures: dict[str, str]


def predict(
    adapter: Adapter,
    images: Folder | Sequence[Folder],
    output: Folder,
    iters: int = 30,
    progress: bool = True,
    *,
    overlays: bool = False,
    videos: bool = True,
    every: int = 1,
    **model_inputs: Any,
) -> Predictions:
    """Write an 8-bit PNG of probabilities for each photo and frame, `results.csv` and
    `results.html`. A run resumes from what `output` holds.

    Args:
        images: A photo, a video, a tree of folders that `output` will mirror, or a list of those.
        overlays: Also draw each mask's outline on its photo or video.
        videos: Whether videos count. They need the [video] extra.
        every: Take one frame in so many, starting with the first.
        model_inputs: Passed to the model with every photo and frame.
    """
    check_count("iters", iters, least=0)
    if not isinstance(every, numbers.Integral) or every < 1:
        raise ValueError(f"every must be a whole number of frames, 1 or more; got {every!r}.")
    inputs = [Path(x) for x in ([images] if isinstance(images, str | os.PathLike) else images)]
    device = device_of(adapter.model)

    def describe() -> Parts:
        run = descriptions.of_values({"iters": iters})
        run |= descriptions.of_adapter(adapter, model_inputs)
        return {"run": run | format1.method_checks(adapter, model_inputs)}

    with joined(device) as group, lock_output_directory(Path(output), "predict", group):
        sources, unreadable = find(inputs, Path(output), videos)
        failures = Failures(unreadable)
        folder = ResultsFolder(Path(output), sources, group.rank, int(every), overlays)
        folder.claim(described := describe())
        photos = [
            source
            for source in group.share([each for each in sources if not each.is_video])
            if folder.lacks_masks(source) or folder.lacks_overlay(source)
        ]
        clips = [each for each in sources if each.is_video and folder.lacks_masks(each)]
        undrawn = [each for each in sources if each.is_video and folder.lacks_overlay(each)]
        # No process may write while another still looks at what is there.
        group.gather(None)

        quiet = not (progress and group.leads)

        def bar(items: Sequence[Any], name: str) -> Any:
            return tqdm(items, name, disable=True if quiet or not items else None)

        threads = spare_threads(device, (source.path for source in photos))
        named = ((source.name, source) for source in bar(photos, "photos"))
        # Photos come first, since one clip takes as long as hundreds of them.
        jobs = chain(
            failures.readable(partial(work.read_photo, folder), named, threads),
            work.read_videos(folder, clips, group, failures, quiet),
        )
        try:
            with settings.watching(folder.path, "predict", described, describe, jobs) as watched:
                outcomes = work.masked(watched, adapter, iters, model_inputs)
                for _ in overlapped(partial(work.write, folder), outcomes, threads):
                    pass
            # An overlay video needs the masks of every process.
            group.gather(None)
            for source in bar(group.share(undrawn), "overlays"):
                with failures.noting(source.name, ValueError, ImportError):
                    work.write_video_overlay(folder, source)
        except KeyboardInterrupt:
            # So that a run of hours can be stopped and looked at.
            if group.leads:
                folder.write_reports(failures.messages)
            raise
        failed = failures.report(group, {x.name for x in clips if folder.holds(folder.targets[x])})
        if group.leads:
            folder.write_reports(failed)
        group.gather(None)
    masks = {s.path: folder.path / x for s, x in folder.targets.items() if s.name not in failed}
    return Predictions(masks, failed)
