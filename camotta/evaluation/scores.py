"""The field's measures, for one map or a folder of them."""

import importlib.util
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from camotta.background import spare_threads
from camotta.evaluation import thresholds
from camotta.evaluation.structure_measure import s_measure
from camotta.evaluation.thresholds import Curves
from camotta.evaluation.weighted_f import weighted_f
from camotta.failures import Failures
from camotta.imaging import folders, masks
from camotta.imaging.memory import in_turn
from camotta.processes import Group

Scores = dict[str, float]

# The usual four, which are the default.
METRICS = ("s_measure", "e_measure", "weighted_f", "mae")
# These are drawn from the histograms of all of a data set's maps, when it is done.
POOLED = ("mean_f", "max_f", "adaptive_f", "max_e", "adaptive_e")
ALL_METRICS = (*METRICS, *POOLED)


def chosen(metrics: str | Sequence[str]) -> list[str]:
    """The names of the metrics, for which "all" may stand."""
    names = [metrics] if isinstance(metrics, str) else list(dict.fromkeys(metrics))
    if not names or set(names) - {"all", *ALL_METRICS}:
        raise ValueError(f"metrics must be 'all', or some of {ALL_METRICS}; got {metrics!r}.")
    return list(ALL_METRICS) if "all" in names else names


def require(metrics: Sequence[str]) -> None:
    if "weighted_f" in metrics and importlib.util.find_spec("scipy") is None:
        raise ImportError("The weighted F-measure needs SciPy: install camotta's [score] extra.")


def measure(
    prediction: np.ndarray, truth: np.ndarray, metrics: Sequence[str]
) -> tuple[Scores, np.ndarray]:
    """The scores that are not `POOLED`, and the histograms from which those follow."""
    with in_turn(truth.size):
        mask = truth > 128
        counts = thresholds.histograms(prediction, mask)
        levels = thresholds.stretched(counts)
        measures = {
            "s_measure": lambda: s_measure(prediction, mask, levels),
            "e_measure": lambda: thresholds.curves(counts)[3].mean(),
            "weighted_f": lambda: weighted_f(prediction, mask, levels),
            "mae": lambda: (counts[0] @ levels + counts[1] @ (1 - levels)) / truth.size,
        }
        return {name: float(measures[name]()) for name in metrics if name not in POOLED}, counts


def pool(
    measured: Sequence[tuple[Scores, np.ndarray]], metrics: Sequence[str]
) -> tuple[list[Scores], Curves]:
    """Each map's scores, and their mean curves.

    Max F and max E are the peaks of those. So a map's is its score at the threshold of the peak.
    """
    each = np.stack([thresholds.curves(counts) for _, counts in measured])
    mean, found = each.mean(0), []
    for (own, counts), (_, _, f, e) in zip(measured, each, strict=True):
        known = own | {"mean_f": f.mean()}
        known |= {"max_f": f[mean[2].argmax()], "max_e": e[mean[3].argmax()]}
        known["adaptive_f"], known["adaptive_e"] = thresholds.adaptive(counts)[2:]
        found.append({name: float(known[name]) for name in metrics})
    return found, Curves(*mean.tolist())


def score(prediction: np.ndarray, truth: np.ndarray, metrics: Sequence[str]) -> Scores:
    """Compare two uint8 maps of one size. The prediction is first stretched to the full range."""
    require(metrics := chosen(metrics))
    return pool([measure(prediction, truth, metrics)], metrics)[0][0]


def at_size_of(truth: Image.Image, saved: Image.Image, name: str) -> np.ndarray:
    """A saved map as it is scored against the true mask of that name."""
    masks.check_not_sideways(truth.size, saved.size, name)
    return np.asarray(saved.resize(truth.size, Image.Resampling.BILINEAR))


class _Unpacked(NamedTuple):
    means: Scores
    count: int  # type: ignore[assignment]
    failures: dict[str, str]


class FolderScores(_Unpacked):
    """Each metric's mean over `count` maps, and what was wrong with each unreadable file.

    It unpacks to those three. `resized` counts the maps that were not at their mask's size.
    """

    resized = 0
    curves: Curves


def score_folder(
    predictions: folders.Folder, truths: folders.Folder, metrics: str | Sequence[str] = METRICS
) -> FolderScores:
    """Score saved maps against the masks of the same stems, at the masks' sizes."""
    require(names := chosen(metrics))
    mask_names, map_names = folders.find_masks(truths), folders.find_maps(predictions)
    pairs = folders.pair_and_warn(map_names, mask_names)

    def score_pair(pair: tuple[Path, Path]) -> tuple[tuple[Scores, np.ndarray], bool]:
        saved, truth = masks.open_map(pair[0]), masks.open_mask(pair[1])
        resized = at_size_of(truth, saved, str(pair[1]))
        return measure(resized, np.asarray(truth), names), saved.size != truth.size

    failures, jobs = Failures(), [(map_names[pair[0]], pair) for pair in pairs]
    scored = list(failures.readable(score_pair, jobs, spare_threads(None)))
    failed = failures.report(Group())
    if not scored:
        cause = next(iter(failed.values()))
        raise ValueError(f"No map in {predictions} could be read along with its mask. {cause}")
    found, curves = pool([each for each, _ in scored], names)
    means = {name: statistics.fmean(each[name] for each in found) for name in names}
    outcome = FolderScores(means, len(scored), failed)
    outcome.resized, outcome.curves = sum(resized for _, resized in scored), curves
    return outcome
