"""`camotta evaluate` and `camotta score`."""

import json
from pathlib import Path
from typing import Any

from camotta import methods
from camotta.adapter import Adapter
from camotta.cli.options import ADAPTING, LEADS, Args, Commands, adapter_of, command, given
from camotta.evaluation import evaluate, score_folder
from camotta.evaluation.data_sets import by_name, folder_name
from camotta.evaluation.run import CONDITIONS
from camotta.evaluation.scores import ALL_METRICS

METRICS_OPTION: dict[str, Any] = {
    "nargs": "+",
    "choices": ["all", *ALL_METRICS],
    "metavar": "METRIC",
    "help": f"all, or some of {', '.join(ALL_METRICS)}",
}
_BASELINES = ("FlipAndScale", "StatisticMixing", "Tent", "MEMO", "SAR", "MaskedReconstruction")


def named(text: str) -> tuple[str | None, Path]:
    """`NAME=PATH`, or a path, which may have an "=" of its own."""
    if "=" not in text or Path(text).exists():
        return None, Path(text)
    splits = [(text[:i], text[i + 1 :]) for i, sign in enumerate(text) if sign == "="]
    # No shell expands a "~" that follows the "=".
    paths = [(name or None, Path(path).expanduser()) for name, path in splits]
    return next((each for each in paths if each[1].exists()), paths[0])


def _evaluate(args: Args) -> bool:
    (name, data), *more = args.data
    if name or more:
        data = by_name([(name or folder_name(path), path) for name, path in args.data])
    adapter = adapter_of(args)
    model, host, seed = adapter.model, adapter.host, adapter.seed
    compared: list[tuple[str, Any]] = [(name or folder_name(x), x) for name, x in args.maps]
    for name in dict.fromkeys(args.baselines):
        compared.append((name, Adapter(model, host, seed=seed, method=getattr(methods, name)())))
    compared.append(("camotta", adapter))
    if len(dict(compared)) < len(compared):
        raise ValueError("Two methods share a name; give the maps as NAME=FOLDER.")
    options = given(args, "iters", "metrics", "output", "order", "save_masks")
    options.update(methods=dict(compared), host=host, seed=seed)
    report = evaluate(model, data, args.conditions, **options)
    if LEADS:
        print(report)
    return not report.failures


def _score(args: Args) -> bool:
    scores = score_folder(args.predictions, args.truths, **given(args, "metrics"))
    counts = {"count": scores.count} | ({"resized": scores.resized} if scores.resized else {})
    lines = [f"{name:>10}  {value:.4f}" for name, value in scores.means.items()]
    lines += [f"{name:>10}  {value}" for name, value in counts.items()]
    print(json.dumps(scores.means | counts) if args.json else "\n".join(lines))
    return not scores.failures


def register(commands: Commands) -> None:
    add = command(commands, _evaluate, "score before and after adapting", *ADAPTING)
    folders: dict[str, Any] = {"type": named, "nargs": "+", "metavar": "[NAME=]FOLDER"}
    add("data", **folders, help="data sets, each holding Imgs and GT")
    add("--conditions", nargs="+", default=CONDITIONS, help=f"default: {' '.join(CONDITIONS)}")
    add("--order", choices=["before", "after"], help="degrade before or after resizing")
    add("--metrics", **METRICS_OPTION)
    add(
        "--baselines", nargs="+", default=[], choices=_BASELINES, metavar="NAME", help="%(choices)s"
    )
    add("--maps", **folders, default=[], help="other detectors' maps, in a folder a data set")
    add("-o", "--output", type=Path, help="a folder for the tables; a run resumes from it")
    add("--save-masks", action="store_true", help="as masks/CONDITION/METHOD/DATA SET/STEM.png")

    add = command(commands, _score, "score a folder of saved masks")
    add("predictions", type=Path)
    add("truths", type=Path)
    add("--metrics", **METRICS_OPTION)
    add("--json", action="store_true")
