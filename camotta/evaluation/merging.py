"""One report from those of separate runs."""

import os
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from camotta.evaluation.records import BARE, Record, Series, file_name
from camotta.evaluation.report import Report
from camotta.files import File

Run = Report | File
Runs = Run | Sequence[Run]

_THE_MODEL = ("model", "weights", "size")
# Another device or precision moves a mean by less than this.
_TOLERANCE = 2e-3
_NAME_THEM = 'name the runs, as in merge({"A": a, "B": b}) or `camotta report A=a B=b`'


def merge(runs: Runs | Mapping[str, Runs], rename: Mapping[str, str] | None = None) -> Report:
    """Merge reports, each a `Report`, a results folder or a `report.json`.

    Args:
        runs: A list of one model's runs, on other data sets, conditions or methods. Or, by each
            model's name, its run or runs; its rows are then "NAME" and "NAME + METHOD".
        rename: New names for methods and data sets, which apply first.
    """
    groups = runs if isinstance(runs, Mapping) else {"": runs}
    loaded = {name: _loaded(each) for name, each in groups.items()}
    if not loaded or not all(loaded.values()):
        raise ValueError("merge needs at least one report.")
    names = dict(rename or {})
    keys = [key for group in loaded.values() for report in group for key in report.series]
    if unknown := names.keys() - {key.method for key in keys} - {key.data_set for key in keys}:
        raise ValueError(f"No report has a method or data set {min(unknown)!r} to rename.")
    models = {}
    for name, group in loaded.items():
        _require_one_model(group)
        report = _joined([_renamed(each, names, names) for each in group])
        models[name] = _renamed(report, _named_after(name, report), {}) if name else report
    protocols = {name: report.protocol for name, report in models.items()}
    return replace(_joined(list(models.values())), protocol=_protocol(list(protocols.items())))


def _loaded(runs: Runs) -> list[Report]:
    listed = [runs] if isinstance(runs, Report | str | os.PathLike) else runs
    return [each if isinstance(each, Report) else Report.load(each) for each in listed]


def _require_one_model(reports: list[Report]) -> None:
    unnamed = [each for each in reports if any(r.method == BARE for r in each.records)]
    for a, b in combinations((report.protocol for report in unnamed), 2):
        for key in (key for key in _THE_MODEL if key in a and key in b):
            if _shown(a[key]) != _shown(b[key]):
                raise ValueError(
                    f"The reports differ in their {key} ({_shown(a[key])} and {_shown(b[key])}). "
                    f"To compare models, {_NAME_THEM}."
                )


def _named_after(model: str, report: Report) -> dict[str, str]:
    """Saved maps are another detector's, and keep their name."""
    own = {key.method: bare for key in report.series if (bare := report.baseline(key.method))}
    if len(set(own.values())) > 1:
        raise ValueError(f"The report for {model!r} holds several models; merge it with no name.")
    return {name: model if name == bare else f"{model} + {name}" for name, bare in own.items()}


def _renamed(report: Report, methods: Mapping[str, str], data_sets: Mapping[str, str]) -> Report:
    """Every image also gets its data set's name in front."""

    def method(name: str) -> str:
        return methods.get(name, name)

    def image(name: str) -> str:
        data_set = report.data_set(name)
        return f"{data_sets.get(data_set, data_set)}/{file_name(name)}"

    keys = {
        key: Series(data_sets.get(key.data_set, key.data_set), key.condition, method(key.method))
        for key in report.series
    }
    if len(set(keys.values())) < len(keys):
        raise ValueError("Two methods, or two data sets, would get the same name.")
    bare = {key.method: report.baseline(key.method) for key in keys}
    return Report(
        {key: value for key, value in report.protocol.items() if key != "data set"},
        [r._replace(image=image(r.image), method=method(r.method)) for r in report.records],
        {image(name): message for name, message in report.failures.items()},
        {keys[key]: each for key, each in report.curves.items()},
        {keys[key]: each for key, each in report.saved.items()},
        {method(name): its and method(its) for name, its in bare.items()},
        {method(name): guide for name, guide in report.guides.items() if name in bare},
        report.preprocessing,
    )


def _joined(reports: list[Report]) -> Report:
    """What two reports both hold is taken from the first."""
    for first, second in combinations(reports, 2):
        _check_same_guides(first, second)
        _check_same_preprocessing(first, second)
    groups: dict[Series, list[Record]] = {}
    images: dict[tuple[str, str], set[str]] = {}
    joined = Report(_protocol([("", report.protocol) for report in reports]), [])
    for report in reports:
        for key, records in report.series.items():
            own = {record.image for record in records}
            if odd := images.setdefault(key[:2], own) ^ own:
                raise ValueError(
                    f"The reports hold other images of {key.data_set!r} under {key.condition!r}, "
                    f"such as {min(odd)}, so their means cannot be compared. Score the same "
                    "images, or give the data sets other names."
                )
            groups[key] = _agreed(key, groups[key], records) if key in groups else records
        for name in ("failures", "curves", "saved", "baselines", "guides", "preprocessing"):
            for key, value in getattr(report, name).items():
                getattr(joined, name).setdefault(key, value)
    return replace(joined, records=[record for records in groups.values() for record in records])


def _check_same_guides(first: Report, second: Report) -> None:
    methods = {x.method for x in first.records} & {x.method for x in second.records}
    for method in sorted(methods):
        guides = [report.guides.get(method, "none recorded") for report in (first, second)]
        # "none" is followed by a reason, on which the masks do not depend.
        if guides[0] != guides[1] and not all(re.fullmatch(r"none\b[^;]*", x) for x in guides):
            raise ValueError(
                f"The reports differ in the guide weights of {method!r} ({guides[0]!r} and "
                f"{guides[1]!r}). Repeat one run, or {_NAME_THEM}."
            )


def _check_same_preprocessing(first: Report, second: Report) -> None:
    for condition in sorted(first.preprocessing.keys() & second.preprocessing.keys()):
        values = first.preprocessing[condition], second.preprocessing[condition]
        if values[0] != values[1]:
            raise ValueError(
                f"The reports differ in the preprocessing of the condition {condition!r} "
                f"({values[0]} and {values[1]}), so their scores cannot share a table. Repeat one "
                "run in a new output directory."
            )


def _agreed(key: Series, first: list[Record], second: list[Record]) -> list[Record]:
    for metric in (name for name in first[0].scores if name in second[0].scores):
        a, b = (statistics.fmean(r.scores[metric] for r in each) for each in (first, second))
        if abs(a - b) > _TOLERANCE:
            raise ValueError(
                f"The reports disagree on {key.method!r} for {key.data_set!r} under "
                f"{key.condition!r}: its {metric} is {a:.4f} and {b:.4f}. To keep both, "
                f"{_NAME_THEM}."
            )
    more = {record.image: record.scores for record in second}
    return [r._replace(scores=r.scores | more[r.image] | r.scores) for r in first]


def _shown(value: Any) -> str:
    """JSON turns a tuple into a list."""
    return str(tuple(value) if isinstance(value, list) else value)


def _protocol(protocols: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """Where runs differ, each value, with its model's name."""
    merged = {}
    for key in dict.fromkeys(key for _, protocol in protocols for key in protocol):
        values = [(name, protocol[key]) for name, protocol in protocols if key in protocol]
        texts = (f"{_shown(value)} for {name}" if name else _shown(value) for name, value in values)
        same = len(values) == len(protocols) and len({_shown(value) for _, value in values}) == 1
        merged[key] = values[0][1] if same else "; ".join(dict.fromkeys(texts))
    return merged
