"""The tables of docs/results.md for degraded photos, for any detector.

    python benchmarks/robustness.py --model nets.py:build --size 352 --test CAMO COD10K

The photos are dealt among a suite's conditions, so each condition has a share of them. Every suite
resumes from its own folder under --output.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from samples import Pairs, argument_parser, named_model, read_pairs, report_pairs

import camotta
from camotta import Adapter, methods
from camotta.evaluation.methods import Predictor
from camotta.evaluation.records import BARE, WORSE_BY, Record, standard_error
from camotta.hosts.normalisation import for_photos

CAMERA = ["turbid", "fog", "unfocused", "shake", "infrared", "dusk", "recompressed"]
# Each suite's conditions, and how many of them a photo gets.
SUITES = {
    "camera": ([*(f"{kind}:3" for kind in CAMERA), "shake:2+dusk:2"], 2),
    "held-out": (["rain:3", "misted:3", "glare:3"], 1),
    "severe": (["turbid:5", "shake:5", "dusk:5"], 1),
    "corruptions": (["noise:3", "blur:3", "contrast:3"], 1),
    "noise": (["noise:3"], 1),
}
METRICS = ("s_measure", "weighted_f", "e_measure", "mae")
BASELINES = ["FlipAndScale", "StatisticMixing", "Tent", "MEMO", "SAR", "MaskedReconstruction"]


def exported(adapter: Adapter) -> Predictor:
    """For photos that come at the model's size."""
    convention = for_photos(adapter.host)
    module = adapter.export(torch.zeros(3, *adapter.host.size, dtype=torch.uint8))
    return lambda photo, iters: module(convention.apply(photo[None] / 255))


def chosen(name: str, default: Adapter, args: argparse.Namespace) -> Predictor:
    model, host = default.model, default.host
    if name == "fit":
        if not (path := args.output / "fit.safetensors").exists():
            Adapter(model, host).fit(args.fit, steps=args.fit_steps).save(path)
        return Adapter.load(path, model)
    if name == "export":
        return exported(default)
    return default if name == "default" else Adapter(model, host, method=getattr(methods, name)())


def change(values: list[float]) -> str:
    return f"{statistics.fmean(values):+.4f} ± {standard_error(values):.4f}"


def per_photo(values: list[tuple[str, float]]) -> list[float]:
    """Conditions of one photo are not independent samples, so they are averaged first."""
    grouped = defaultdict(list)
    for image, value in values:
        grouped[image].append(value)
    return [statistics.fmean(each) for each in grouped.values()]


def won_back(gains: list[float], losses: list[float]) -> str:
    """Mean gain over mean loss, with the standard error of a ratio by the delta method."""
    if sum(losses) <= 0:
        return "nothing lost"
    share = sum(gains) / sum(losses)
    residuals = [gain - share * loss for gain, loss in zip(gains, losses, strict=True)]
    return f"{share:.0%} ± {100 * standard_error(residuals) / statistics.fmean(losses):.0f}"


def summarise(records: list[Record], clean: dict[str, float]) -> None:
    bare = {(r.image, r.condition): r.scores for r in records if r.method == BARE}
    groups = defaultdict(list)
    for record in (each for each in records if each.method != BARE):
        groups[record.method, record.condition].append(record)
        groups[record.method, "~all"].append(record)
    print(f"| Method | Condition | Photos | S lost | {' | '.join(METRICS)} | Worse | Won back |")
    print("|---" * 10 + "|")
    for (method, condition), own in sorted(groups.items()):
        before = [bare[r.image, r.condition] for r in own]
        gains = {
            m: [(r.image, r.scores[m] - b[m]) for r, b in zip(own, before, strict=True)]
            for m in METRICS
        }
        pairs = zip(own, before, strict=True)
        losses = per_photo([(r.image, clean[r.image] - b["s_measure"]) for r, b in pairs])
        cells = [method, condition.lstrip("~"), str(len(losses)), f"{statistics.fmean(losses):.3f}"]
        cells += [change(per_photo(gains[metric])) for metric in METRICS]
        cells += [f"{statistics.fmean(gain < -WORSE_BY for _, gain in gains['s_measure']):.0%}"]
        print(f"| {' | '.join(cells)} | {won_back(per_photo(gains['s_measure']), losses)} |")
    print(flush=True)


def main() -> None:
    parser = argument_parser(__doc__, images=96)
    usual = ["camera", "held-out", "corruptions"]
    parser.add_argument("--suites", nargs="+", choices=[*SUITES, "bare"], default=usual)
    names = ["default", "fit", "export", *BASELINES]
    parser.add_argument("--methods", nargs="+", choices=names, default=["default"])
    parser.add_argument("--fit", type=Path, help="a folder of clean photos, for that method")
    parser.add_argument("--fit-steps", type=int, default=1200)
    parser.add_argument("--output", type=Path, default=Path("results"))
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    model, host = named_model(args), camotta.Host(size=args.size)
    default, pairs = (
        Adapter(model, host, cache=True),
        report_pairs(args.test, args.images, args.set_aside),
    )
    compared = {name: chosen(name, default, args) for name in args.methods}

    def run(
        suite: str, pairs: Pairs, condition: str, methods: dict, **more: object
    ) -> list[Record]:
        options = {"methods": methods, "host": host, "output": args.output / suite}
        return camotta.evaluate(model, pairs, condition, **options, **more).records

    clean = run("clean", pairs, "clean", {}, metrics=["s_measure"])
    for suite in args.suites:
        print(f"## {suite}\n", flush=True)
        if suite == "bare":
            for root in args.test:
                scores = [each.scores for each in run(suite, read_pairs(root), "clean", {})]
                print(
                    root.name,
                    len(scores),
                    *(f"{m} {change([x[m] for x in scores])}" for m in METRICS),
                )
            continue
        (conditions, each), records = SUITES[suite], []
        hands = len(conditions) // each
        for index, condition in enumerate(conditions):
            records += run(suite, pairs[index % hands :: hands], condition, compared)
        summarise(records, {record.image: record.scores["s_measure"] for record in clean})


if __name__ == "__main__":
    main()
