"""The tables of docs/results.md for undegraded photos, which are passed at their own size.

    python benchmarks/clean_photos.py --model nets.py:build --size 352 --test CAMO COD10K
    python benchmarks/clean_photos.py --maps CAMO_MAPS COD10K_MAPS --test CAMO COD10K

With --maps, this is `camotta.refine` on a detector's saved maps, beside DenseCRF if pydensecrf is
installed. A run resumes from --output.
"""

import importlib.util
import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from samples import Pairs, argument_parser, empty_crops, held_out_in_turn, named_model, report_pairs
from torch import Tensor
from tqdm import tqdm

import camotta
from camotta import Adapter, Config
from camotta.evaluation.records import WORSE_BY, standard_error
from camotta.evaluation.scores import METRICS, score
from camotta.imaging import masks
from camotta.isolation.context import isolated
from camotta.isolation.replica import device_of
from camotta.methods.finishing import finished
from camotta.refinement import learned
from camotta.refinement.domain import DomainDetector
from camotta.refinement.guide import Guide
from camotta.result import as_saved, probabilities

Masks = Iterator[tuple[str, Tensor]]
# From a number of steps and a `Config` to the mask of the image at hand.
Refine = Callable[[int, Config], Tensor]

# The number of steps, the settings, and any constant of `camotta.refinement.learned` to replace.
ABLATIONS: dict[str, tuple[int, dict[str, Any], dict[str, float]]] = {
    "no TAG": (30, {"affinity": False}, {}),
    "no fitted prototypes": (30, {"prototypes": False}, {}),
    "0 steps": (30, {"prototype_rate": 0}, {}),
    "no crops": (30, {}, {"_CROP_WEIGHT": 0}),
}
TEMPERATURE_FACTORS = (0.5, 0.75, 1.5, 2, 4)


@contextmanager
def cache_encoder_outputs() -> Iterator[None]:
    """Lets the ablations of one image share the feature extractor's passes."""
    extract_levels, outputs = Guide.extract_levels, {}

    def extract_cached_levels(guide: Guide, images: Tensor) -> Tensor:
        if (key := images.cpu().numpy().tobytes()) not in outputs:
            outputs[key] = extract_levels(guide, images)
        return outputs[key]

    with patch.object(Guide, "extract_levels", extract_cached_levels):
        yield


def generate_ablations(refine: Refine) -> Masks:
    for name, (steps, settings, constants) in ABLATIONS.items():
        with patch.dict(vars(learned), constants):
            mask = refine(steps, Config(**settings))
        yield name, mask
    with patch.object(DomainDetector, "forward", lambda _, levels, __: 0 * levels[:, :1, :1, 0]):
        mask = refine(30, Config())
    yield "as outside the domain", mask


def generate_controls(photo: Image.Image, base_mask: Tensor, sfnet: Adapter) -> Masks:
    """What simpler means gain, and what the refiner finds without the detector."""
    logits = base_mask.logit(0.5 / 255)
    for factor in TEMPERATURE_FACTORS:
        yield f"logits times {factor}", (factor * logits).sigmoid()
    yield "mean with SFNet", logits.lerp(sfnet(photo, 0).logit(0.5 / 255), 0.5).sigmoid()
    axis = torch.linspace(-1, 1, 64)
    central_disk = 2 * (0.6 - axis.hypot(axis[:, None]))
    yield "uninformative mask", camotta.refine(photo, central_disk.sigmoid())


def generate_adapted_masks(adapter: Adapter, photo: Image.Image, ablate: bool) -> Masks:
    with patch("camotta.methods.replay.finished", wraps=finished) as last_stage:
        result = adapter.run(photo)
    yield from {"bare": result.before, "default": result.mask}.items()

    def refine(steps: int, config: Config) -> Tensor:
        """Starts from the model's logits of the default call, so the model need not run again."""
        with isolated(device_of(adapter.model)):
            (seen,) = finished(last_stage.call_args.args[0], steps, config, None)
        return probabilities(seen.logits, photo.size[::-1], False, seen.edges)

    yield from generate_ablations(refine) if ablate else ()


def generate_refined_masks(saved: Path, photo: Image.Image, config: Config, ablate: bool) -> Masks:
    def refine(steps: int, config: Config) -> Tensor:
        return camotta.refine(photo, saved, steps, config=config)

    yield "bare", (bare := refine(0, config))
    yield "default", refine(30, config)
    yield from generate_ablations(refine) if ablate else ()
    if importlib.util.find_spec("pydensecrf"):
        yield "DenseCRF", dense_crf(photo, bare[0, 0].numpy())


def dense_crf(photo: Image.Image, mask: np.ndarray) -> Tensor:
    """Kraehenbuehl and Koltun (2011), with the kernels of pydensecrf's own example."""
    from pydensecrf.densecrf import DenseCRF2D

    field = DenseCRF2D(*photo.size, 2)
    field.setUnaryEnergy(-np.log(np.stack([1 - mask, mask]).reshape(2, -1)))
    field.addPairwiseGaussian(sxy=3, compat=3)
    field.addPairwiseBilateral(sxy=80, srgb=13, rgbim=np.array(photo), compat=10)
    return torch.tensor(np.array(field.inference(5))[1]).view(1, 1, *mask.shape)


def scored(pairs: Pairs, predict: Callable[[Path, Image.Image], Masks], file: Path) -> list[dict]:
    """For each photo, each method's scores."""
    done = dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}
    for pair in tqdm([pair for pair in pairs if pair[0].name not in done], "photos"):
        photo, truth = masks.open_pair(*pair)
        with cache_encoder_outputs():
            done[pair[0].name] = {
                name: score(as_saved(mask, truth.size[::-1]), np.asarray(truth), METRICS)
                for name, mask in predict(pair[0], photo)
            }
        with file.open("a") as journal:
            print(json.dumps([pair[0].name, done[pair[0].name]]), file=journal)
    return [done[image.name] for image, _ in pairs]


def compare(rows: list[dict], reference: str) -> None:
    means = (f"{m} {statistics.fmean(row[reference][m] for row in rows):.3f}" for m in METRICS)
    print(f"\n{len(rows)} photos, against {reference}: {', '.join(means)}\n")
    print(f"| Method | {' | '.join(METRICS)} | Worse |\n{'|---' * (len(METRICS) + 2)}|")
    for method in (name for name in rows[0] if name not in (reference, "bare")):
        gains = {m: [row[method][m] - row[reference][m] for row in rows] for m in METRICS}
        cells = [f"{statistics.fmean(g):+.4f} ± {standard_error(g):.4f}" for g in gains.values()]
        worse = statistics.fmean(gain < -WORSE_BY for gain in gains["s_measure"])
        print(f"| {method} | {' | '.join(cells)} | {worse:.0%} |", flush=True)


def count_marks(adapter: Adapter, pairs: Pairs, count: int) -> None:
    crops = itertools.islice(empty_crops(pairs), count)
    results = (adapter.run(crop) for crop in tqdm(crops, "empty crops", count))
    areas = np.array([[(x > 0.5).float().mean() for x in (r.before, r.mask)] for r in results])
    marked, change = areas > 0, areas[:, 1] - areas[:, 0]
    print(
        f"\n{len(areas)} empty crops, before and after. Frames marked: {marked.sum(0)}, of which "
        f"{(marked[:, 1] & ~marked[:, 0]).sum()} are new. Area marked: {areas.mean(0).round(4)}, "
        f"a change of {change.mean():+.4f} ± {standard_error(change.tolist()):.4f}"
    )


def main() -> None:
    parser = argument_parser(__doc__, images=96)
    parser.add_argument("--maps", type=Path, nargs="+", help="folders of maps, in place of a model")
    parser.add_argument("--ablate", action="store_true", help="also switch each part off")
    parser.add_argument("--controls", action="store_true", help="also run the three controls")
    parser.add_argument("--refiner", default=Config().refiner, help="as for Config")
    parser.add_argument("--empty", type=int, default=0, help="crops that hold no object")
    parser.add_argument("--output", type=Path, default=Path("clean-photos.jsonl"))
    args = parser.parse_args()

    saved = {path.stem: path for folder in args.maps or () for path in folder.iterdir()}
    config = Config(refiner=args.refiner)
    if not saved:
        adapter = Adapter(named_model(args), camotta.Host(size=args.size), config, cache=True)
    if args.controls:
        sfnet = Adapter(camotta.SFNet.from_pretrained().to(args.device))

    def predict(path: Path, photo: Image.Image) -> Masks:
        if saved:
            outputs = dict(generate_refined_masks(saved[path.stem], photo, config, args.ablate))
        else:
            outputs = dict(generate_adapted_masks(adapter, photo, args.ablate))
        yield from outputs.items()
        yield from generate_controls(photo, outputs["bare"], sfnet) if args.controls else ()

    rows = scored(report_pairs(args.test, args.images, args.set_aside), predict, args.output)
    compare(rows, "bare")
    if args.ablate:
        compare(rows, "default")
    if args.empty and not saved:
        count_marks(adapter, held_out_in_turn(args.test, args.set_aside), args.empty)


if __name__ == "__main__":
    main()
