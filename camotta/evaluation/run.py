"""`evaluate`: a model and labelled images in, a report out."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from tqdm.auto import tqdm

from camotta.adapter import Adapter
from camotta.background import spare_threads
from camotta.config import Config
from camotta.evaluation import data_sets, older_results, results_folder, saved_maps, scores
from camotta.evaluation.conditions import Condition, Conditions, Order, parse
from camotta.evaluation.data_sets import Data, DataSet
from camotta.evaluation.journal import Journal
from camotta.evaluation.methods import Methods, Predictor
from camotta.evaluation.records import BARE, Record, Series
from camotta.evaluation.report import Report
from camotta.evaluation.saved_maps import OthersMaps
from camotta.evaluation.scoring import Scoring
from camotta.failures import Failures
from camotta.files import digest, versions
from camotta.hosts import normalisation, prompts
from camotta.hosts.host import Host, HostError
from camotta.hosts.preparation import declared_size, photo_size
from camotta.imaging import folders
from camotta.isolation.replica import device_of, tensors
from camotta.methods import Method
from camotta.processes import joined
from camotta.resuming import descriptions, format1, settings
from camotta.resuming.ledger import Parts
from camotta.resuming.lock import lock_output_directory
from camotta.training.entries import is_path

CONDITIONS = ("clean", "noise:3", "blur:3", "contrast:3")
_STEPS = (
    "degrade, round to 8 bits, predict at the model's size, resize the probabilities to "
    "the mask's own size, stretch them to 0-255, score as PySODMetrics does"
)


def evaluate(
    model: nn.Module,
    data: Data,
    conditions: Conditions = CONDITIONS,
    *,
    order: Order | None = None,
    methods: Mapping[str, Method | Predictor | folders.Folder] | None = None,
    method: Method | None = None,
    iters: int = 30,
    host: Host | None = None,
    config: Config | None = None,
    metrics: str | Sequence[str] = scores.METRICS,
    seed: int = 0,
    output: folders.Folder | None = None,
    save_masks: bool = False,
    progress: bool = True,
) -> Report:
    """Score a model before and after adaptation, on clean and degraded images.

    Args:
        model: The detector; give its input size with `host=Host(size=...)`.
        data: A folder holding `Imgs` and `GT`, paired by stem; or a list, `Dataset` or
            `DataLoader` of (image, mask) pairs. Several are a dict by name, or a list of folders.
        conditions: Degradations by name, such as "clean", "blur:2" or "shake:2+dusk:1", or
            functions on (1, 3, H, W) images in [0, 1]. A dict names them.
        order: Whether to degrade "before" or "after" resizing. By default camera faults and
            functions come before, corruptions after, and "clean" images keep their size.
        methods: By name, each a `Method`, an `Adapter`, a function `f(photo, iters=iters)`, or a
            folder of another detector's maps. The default is one `Adapter` made from `host`,
            `config`, `seed` and `method`.
        metrics: "all", or any of "s_measure", "e_measure", "weighted_f", "mae", "mean_f",
            "max_f", "adaptive_f", "max_e" and "adaptive_e".
        seed: With a file's name, fixes its degradation.
        output: A folder for the report as CSV, JSON, Markdown and LaTeX. A run resumes from it.
        save_masks: Write each mask to `output/masks/CONDITION/METHOD/DATA SET/STEM.png`.
        progress: Whether to show a progress bar in a terminal.
    """
    if method is not None and methods is not None:
        raise ValueError("Give method= or methods=, not both.")
    if methods is not None and BARE in methods:
        raise ValueError(f"{BARE!r} names the bare model, which is always scored; rename it.")
    if save_masks and output is None:
        raise ValueError("save_masks needs an output folder (output=, or -o).")
    scores.require(metrics := scores.chosen(metrics))
    bare = Adapter(model, host, config, seed, method=method)
    device, folder = device_of(model), None if output is None else Path(output)
    with joined(device) as group, lock_output_directory(folder, "evaluate", group):
        journal = Journal(folder, group.rank)
        clean_order = older_results.get_clean_order(folder, journal)
        spoilers = parse(conditions, order, clean_order)
        sets = data_sets.parse(data, bare.host, device)
        if not spoilers or not sets or not all(each.names for each in sets):
            raise ValueError(
                "evaluate needs at least one image in each data set, and one condition."
            )
        if implied := _implied_by_tensors(bare, sets):
            host, bare.host = replace(host or Host(), **implied), replace(bare.host, **implied)

        given: dict[str, Any] = {"camotta": bare} if methods is None else dict(methods)
        others = {name: OthersMaps(name, x, sets) for name, x in given.items() if is_path(x)}
        compared: dict[str, Predictor] = {
            name: Adapter(model, host, config, seed, method=x) if isinstance(x, Method) else x
            for name, x in given.items()
            if name not in others
        }
        if "mean" in implied:
            _require_normalisation(bare, compared)
        series = list(_series(sets, spoilers, [*others, BARE, *compared], others))
        saved = saved_maps.layout(folder, sets, series) if folder and save_masks else {}
        size, weights = _size(bare, sets[0]), digest(tensors(bare.model))
        protocol: dict[str, Any] = {
            "model": type(bare.model).__name__,
            "size": size,
            "steps": _STEPS,
        }
        protocol |= {"iters": iters, "seed": seed}
        drawn = (
            name for x in sets for name in prompts.lacking(bare.host, dict.fromkeys(x.prompts))
        )
        if names := ", ".join(dict.fromkeys(drawn)):
            protocol["prompted"] = f"{names} from the true mask"
        call, failed = Methods(bare, compared, iters), dict[str, str]()

        scoring = Scoring(
            series, spoilers, call, others, metrics, bare.host, size, seed, journal, saved
        )
        describe = partial(_describe, protocol, bare, compared, spoilers, clean_order)
        described = describe() if folder else {}
        if folder:
            maps = {f"method {name}": each.description() for name, each in others.items()}
            results_folder.claim(folder, described | maps, sets, journal)
        # No process may write a score while another still reads the folder.
        group.gather(None)
        for each in sets:
            places = group.share(range(len(each.names)))
            own = [(each.names[i], i) for i in places if scoring.pending(each, i)]
            threads, failures = spare_threads(device, each.files if own else ()), Failures()
            # A Dataset may not bear being read by several threads.
            read = failures.readable(partial(scoring.read, each), own, threads * bool(each.files))
            hidden = None if progress and group.leads else True
            samples = tqdm(read, each.name, len(own), disable=hidden)
            with settings.watching(folder, "evaluate", described, describe, samples) as watched:
                scoring.score(watched, threads)
            failed |= {each.prefix + name: why for name, why in failures.report(group).items()}
        for lines in group.gather(list(journal.lines.values())):
            journal.remember(lines)

        protocol |= _group_by_preprocessing(spoilers)
        if "mean" in implied:
            protocol["normalisation"] = "mean {mean}, std {std}, as in the tensors".format(
                **implied
            )
        protocol |= {} if sets[0].prefix else {"data set": sets[0].name}
        protocol |= {"weights": weights, "device": f"{device}, {torch.get_num_threads()} threads"}
        protocol["versions"] = ", ".join(f"{name} {number}" for name, number in versions().items())
        report = Report(protocol, [], failed, saved=saved, baselines=dict.fromkeys(others))
        report.preprocessing.update({each.name: each.preprocessing for each in spoilers})
        for each in sets:
            _add_scores(report, each, scoring)
        _add_guides(report, journal, older_results.read_guides(folder))
        if order is None and clean_order == "after" and any(each.is_clean for each in spoilers):
            warnings.warn(
                f"{folder} holds clean scores of camotta 0.3.0 or earlier, which resized images "
                "first, so this run does too. To score them as predict sees them, pass "
                'order="before" or choose another output directory.',
                stacklevel=2,
            )
        if folder and group.leads:
            results_folder.write_reports(report.files(folder), folder)
    return report


def _implied_by_tensors(bare: Adapter, sets: list[DataSet]) -> dict[str, Any]:
    """A float tensor is what the model takes, so photos must be prepared in the same way."""
    found = [each.tensors for each in sets if each.tensors]
    if len({convention for _, convention in found}) > 1:
        raise HostError("The data sets' tensors are normalised in different ways.")
    implied: dict[str, Any] = {}
    for size, convention in found[:1]:
        if declared_size(bare.model, bare.host) is None:
            implied["size"] = size
        if convention != normalisation.for_photos(bare.host):
            implied |= {"mean": convention.mean, "std": convention.std}
    return implied


def _require_normalisation(bare: Adapter, methods: Mapping[str, Predictor]) -> None:
    for name, each in methods.items():
        if isinstance(each, Adapter) and each.model is bare.model and each.host.mean is None:
            raise HostError(
                f"The data set's tensors have mean={bare.host.mean} and std={bare.host.std}, but "
                f"{name!r} would give the model ImageNet's. Put them in its Host, or have the data "
                "set give photos."
            )


def _series(
    sets: list[DataSet],
    conditions: list[Condition],
    methods: list[str],
    others: Mapping[str, OthersMaps],
) -> Iterator[Series]:
    """Saved maps were made from the photos as they are, and so count under "clean" alone."""
    clean = [condition for condition in conditions if condition.is_clean]
    if others and not clean:
        raise ValueError(f"The saved maps of {min(others)!r} need the condition 'clean'.")
    for each, condition, method in product(sets, conditions, methods):
        if method not in others or (condition in clean and each.name in others[method].data_sets):
            yield Series(each.name, condition.name, method)


def _size(adapter: Adapter, data_set: DataSet) -> tuple[int, int]:
    """With no declared size, the first photo that can be read decides."""
    jobs = [(name, index) for index, name in enumerate(data_set.names)]
    readable = (each.photo for each in Failures().readable(data_set.open, jobs, threads=0))
    return declared_size(adapter.model, adapter.host) or photo_size(
        adapter.model, adapter.host, next(readable, Image.new("RGB", (32, 32)))
    )


def _describe(
    protocol: dict[str, Any],
    bare: Adapter,
    methods: Mapping[str, Predictor],
    spoilers: list[Condition],
    clean_order: Order,
) -> Parts:
    run = {name: value for name, value in protocol.items() if name not in ("model", "steps")}
    run |= {"size": list(protocol["size"]), "model class": protocol["model"]}
    run[older_results.CLEAN_ORDER_FIELD] = clean_order
    run |= descriptions.of_model(bare.model, replace(bare.host, size=protocol["size"]), {})
    conditions = {f"condition {each.name}": descriptions.of_method(each.spoil) for each in spoilers}
    return {"run": run | format1.model_checks(bare), **conditions} | {
        f"method {name}": descriptions.of_method(method) | format1.method_checks(method)
        for name, method in methods.items()
    }


def _group_by_preprocessing(conditions: list[Condition]) -> dict[str, str]:
    return {
        kind: ", ".join(each.name for each in conditions if each.preprocessing == kind)
        for kind in dict.fromkeys(each.preprocessing for each in conditions)
    }


def _add_guides(report: Report, journal: Journal, stored_guides: Mapping[str, str]) -> None:
    """Record each method's `Result.guide`. `stored_guides` applies to records that lack one."""
    guides: dict[str, set[str]] = {}
    for record in report.records:
        guide = journal.lines[record[:3]].guide or stored_guides.get(record.method)
        if guide and record.method != BARE:
            guides.setdefault(record.method, set()).add(guide)
    for method, names in guides.items():
        report.guides[method] = "; ".join(sorted(names))
        if len(names) > 1:
            warnings.warn(
                f"The scores of {method!r} were made with different guide weights "
                f"({report.guides[method]}). Choose a new output directory to use one set.",
                stacklevel=3,
            )
    if guides:
        report.protocol["guide"] = "; ".join(dict.fromkeys(report.guides.values()))


def _add_scores(report: Report, data_set: DataSet, scoring: Scoring) -> None:
    """That data set's records and curves."""
    every = [data_set.image(index) for index in range(len(data_set.names))]
    if not (images := [image for image in every if image not in report.failures]):
        raise ValueError(f"No image could be read with its mask. {report.failures[every[0]]}")
    records: dict[Series, list[Record]] = {}
    for series in (each for each in scoring.series if each.data_set == data_set.name):
        lines = [scoring.journal.lines[image, series.condition, series.method] for image in images]
        if all(line.histograms for line in lines):
            measured = [(line.record.scores, line.counts) for line in lines]
            found, report.curves[series] = scores.pool(measured, scoring.metrics)
        else:
            found = [{name: x.record.scores[name] for name in scoring.metrics} for x in lines]
        records[series] = [x.record._replace(scores=y) for x, y in zip(lines, found, strict=True)]
    for condition in scoring.conditions:
        columns = [own for series, own in records.items() if series.condition == condition.name]
        report.records.extend(record for row in zip(*columns, strict=True) for record in row)
