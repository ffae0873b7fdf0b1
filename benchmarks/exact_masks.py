"""What `refine` does to masks that are right already: exact ones, and ones with stray fragments.

python benchmarks/exact_masks.py --test CAMO COD10K
"""

import statistics

import numpy as np
from PIL import Image
from samples import argument_parser, held_out_in_turn, report_pairs
from scipy import ndimage
from tqdm import tqdm

import camotta
from camotta.evaluation.records import standard_error
from camotta.imaging import masks

MAX_SMALL_AREA = 0.02
FRAGMENT_COUNT = 8
FRAGMENT_RADIUS = 6
MIN_FRAGMENT_DISTANCE = 24


def refine_binary_mask(image: Image.Image, mask: np.ndarray) -> np.ndarray:
    return camotta.refine(image, mask)[0, 0].numpy() > 0.5


def measure_removed_fraction(image: Image.Image, mask: np.ndarray, seed: int) -> float:
    """Add disks to the background of `mask`; a disk is removed if under half of it remains."""
    candidates = np.argwhere(ndimage.distance_transform_edt(~mask) > MIN_FRAGMENT_DISTANCE)
    centers = np.random.default_rng(seed).choice(candidates, FRAGMENT_COUNT)
    rows, columns = np.indices(mask.shape)
    disks = [np.hypot(rows - y, columns - x) <= FRAGMENT_RADIUS for y, x in centers]
    refined = refine_binary_mask(image, mask | np.any(disks, axis=0))
    return statistics.fmean(refined[disk].mean() < 0.5 for disk in disks)


def print_mean(name: str, values: list[float]) -> None:
    mean, error = statistics.fmean(values), standard_error(values)
    print(f"{name}: {mean:.3f} ± {error:.3f} on {len(values)} images", flush=True)


def main() -> None:
    args = argument_parser(__doc__, images=24).parse_args()
    ious, fractions = [], []
    for pair in tqdm(held_out_in_turn(args.test, args.set_aside), "small objects"):
        image, truth = masks.open_pair(*pair)
        if (
            len(ious) < args.images
            and 0 < (mask := np.asarray(truth) > 128).mean() < MAX_SMALL_AREA
        ):
            refined = refine_binary_mask(image.resize(truth.size), mask)
            ious.append(float((refined & mask).sum() / (refined | mask).sum()))
    print_mean(f"IoU of an exact mask that covers under {MAX_SMALL_AREA:.0%}", ious)
    for seed, pair in enumerate(tqdm(report_pairs(args.test, args.images, args.set_aside))):
        image, truth = masks.open_pair(*pair)
        mask = np.asarray(truth) > 128
        fractions.append(measure_removed_fraction(image.resize(truth.size), mask, seed))
    print_mean("Fraction of stray fragments removed", fractions)


if __name__ == "__main__":
    main()
