"""How well `Result.quality` ranks masks by their IoU, over photos of which half are degraded.

    python benchmarks/trust.py --model nets.py:build --size 224 --test CAMO COD10K

A run resumes from --output.
"""

import itertools
import json
from pathlib import Path

import numpy as np
from robustness import CAMERA
from samples import argument_parser, empty_crops, held_out_in_turn, named_model, report_pairs
from scipy.stats import spearmanr
from tqdm import tqdm

import camotta
from camotta.evaluation import Degradation
from camotta.imaging import masks, photos
from camotta.imaging.filters import resize

CONDITIONS = [condition for kind in CAMERA for condition in ("clean", f"{kind}:3")]


def measured(adapter: camotta.Adapter, pair: tuple[Path, Path], index: int) -> dict[str, float]:
    photo, truth = masks.open_pair(*pair)
    if (condition := CONDITIONS[index % len(CONDITIONS)]) != "clean":
        photo = photos.to_bytes(Degradation(condition)(photos.to_tensor(photo), index)[0])
    result, inside = adapter.run(photo), photos.to_tensor(truth) > 0.5
    marked = resize(result.mask, inside.shape[-2:]) > 0.5
    iou = (marked & inside).sum() / (marked | inside).sum().clamp_min(1)
    found = {"iou": iou, "quality": result.quality, "mean confidence": result.confidence.mean()}
    return {name: float(value) for name, value in found.items()}


def correlation(a: np.ndarray, b: np.ndarray) -> str:
    """Spearman's, with its standard error from a bootstrap over photos."""
    draws = np.random.default_rng(0).integers(len(a), size=(500, len(a)))
    error = np.std([spearmanr(a[each], b[each]).statistic for each in draws])
    return f"{spearmanr(a, b).statistic:+.2f} ± {error:.2f}"


def main() -> None:
    parser = argument_parser(__doc__, images=200)
    parser.add_argument("--empty", type=int, default=0, help="crops that hold no object")
    parser.add_argument("--output", type=Path, default=Path("trust.jsonl"))
    args = parser.parse_args()

    model = named_model(args)
    adapter = camotta.Adapter(model, camotta.Host(size=args.size), cache=True)
    pairs = report_pairs(args.test, args.images, args.set_aside)
    rows = [*map(json.loads, args.output.read_text().splitlines())] if args.output.exists() else []
    for index in tqdm(range(len(rows), len(pairs)), "photos"):
        rows.append(measured(adapter, pairs[index], index))
        with args.output.open("a") as journal:
            print(json.dumps(rows[-1]), file=journal)
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    for name in ("quality", "mean confidence"):
        print(f"{len(rows)} photos, {name} and IoU: {correlation(columns[name], columns['iou'])}")

    mixed = held_out_in_turn(args.test, args.set_aside)
    if results := [*map(adapter.run, itertools.islice(empty_crops(mixed), args.empty))]:
        before = sum(bool(each.before.max() > 0.5) for each in results)
        marked = np.array([float(each.quality) for each in results if each.mask.max() > 0.5])
        print(f"{len(results)} empty crops: {before} are marked before, and {len(marked)} after.")
        if len(marked):
            below = (marked[:, None] < columns["quality"]).mean()
            print(f"One of those ranks below a photo with an object {below:.0%} of the time.")


if __name__ == "__main__":
    main()
