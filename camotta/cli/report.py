"""`camotta report`."""

import sys
from collections import defaultdict
from pathlib import Path

from camotta.cli.evaluate import METRICS_OPTION, named
from camotta.cli.options import Args, Commands, command
from camotta.evaluation import Report, merge
from camotta.evaluation.journal import Journal
from camotta.evaluation.results_folder import write_reports
from camotta.evaluation.saved_maps import safe_names
from camotta.figures import encoded
from camotta.processes import Group
from camotta.resuming.lock import lock_output_directory


def _report(args: Args) -> bool:
    if (args.figures or args.images) and not (args.output and args.figures):
        raise ValueError("Figures need both --figures and --output.")
    runs = defaultdict(list)
    for name, path in args.runs:
        runs[name or ""].append(path)
    report = merge(runs, dict(args.rename))
    print(report.to_markdown(metrics=args.metrics), end="")
    if args.output is None:
        return True
    files = report.files(args.output, args.metrics) | _figures(report, args)
    if Journal.exists_in(args.output):
        # These two are that run's own, from which others may be merged.
        del files["report.csv"], files["report.json"]
    with lock_output_directory(args.output, "report", Group()):
        written = write_reports(files, args.output)
    print(f"\nSaved {', '.join(path.name for path in written)} in {args.output}", file=sys.stderr)
    return len(written) == len(files)


def _figures(report: Report, args: Args) -> dict[str, bytes]:
    conditions = [series.condition for series in report.series] if args.figures else []
    files = {}
    for condition, name in safe_names(conditions, "conditions").items():
        figures = {"curves": report.plot_curves(condition)}
        if args.images or any(series.condition == condition for series in report.saved):
            images = args.images or report.spread(condition=condition)
            print(f"masks-{name} shows {', '.join(images)}", file=sys.stderr)
            figures["masks"] = report.plot_masks(images, condition)
        for kind, figure in figures.items():
            files[f"{kind}-{name}.{args.figures}"] = encoded(figure, args.figures)
    return files


def old_and_new(text: str) -> tuple[str, str]:
    """argparse shows this function's name if it raises."""
    old, new = text.split("=", 1)
    return old, new


def register(commands: Commands) -> None:
    add = command(commands, _report, "merge the reports of evaluate into tables and figures")
    add("runs", type=named, nargs="+", metavar="[MODEL=]RUN", help="evaluate's output folders")
    add("--metrics", **METRICS_OPTION)
    pairs = {"type": old_and_new, "nargs": "+", "default": [], "metavar": "OLD=NEW"}
    add("--rename", **pairs, help="methods and data sets")
    add("-o", "--output", type=Path, help="a folder; without it, the tables are only printed")
    formats = {"nargs": "?", "const": "pdf", "choices": ["pdf", "png", "svg"]}
    add("--figures", **formats, help="also draw the curves, and any saved masks")
    add("--images", nargs="+", help="the photos to show; default: six, from best to worst change")
