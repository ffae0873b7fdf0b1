"""Train the learned refiner, and write a file for `Config(refiner=)`.

    python recipes/train_refiner.py COD_TRAIN -o refiner.safetensors --extra ECSSD DAVIS

Each data set is a directory that holds Imgs and GT. The stages are: cache the frozen encoders'
features (about 6 MB for each image), cross-fit two detectors on them, train the refiner, and fit
its domain detector. Every stage resumes from --work.
"""

import argparse
from pathlib import Path

import torch
from refiner_training.cache import get_scene_path, read_view, write_cache
from refiner_training.detectors import load_or_predict_maps
from refiner_training.examples import ExampleDataset
from refiner_training.objective import RefinerObjective
from refiner_training.optimization import train_objective
from refiner_training.scenes import FOLD_COUNT, SceneSpec, list_scenes

from camotta.imaging import folders
from camotta.refinement.domain import DomainDetector, compute_descriptors
from camotta.refinement.weights import save_network


def fit_domain_detector(detector: DomainDetector, specs: list[SceneSpec], directory: Path) -> None:
    """Fit the subspace on one fold of the main data sets, and the thresholds on the other."""
    folds: list[list[torch.Tensor]] = [[] for _ in range(FOLD_COUNT)]
    for spec in specs:
        if spec.kind in ("clean", "degraded"):
            levels = read_view(get_scene_path(directory, spec), 0, "levels")
            folds[spec.fold].append(compute_descriptors(levels[None]))
    detector.fit(*map(torch.cat, folds))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="+", help="data sets of the target domain")
    add("-o", "--output", type=Path, required=True)
    add("--extra", type=Path, nargs="*", default=[], help="data sets of any other objects")
    add("--work", type=Path, default=Path("refiner-work"))
    add("--variants", type=int, default=1, help="random variants of each image to cache")
    add("--steps", type=int, default=4800)
    add("--batch-size", type=int, default=6)
    add("--device", type=torch.device, default="cpu")
    add("--workers", type=int, default=0, help="processes that load examples")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    # Attention weights underflow, and denormal numbers are slow on a CPU.
    torch.set_flush_denormal(True)
    pairs, extra_pairs = (
        [pair for root in roots for pair in folders.labelled(root)]
        for roots in (args.data, args.extra)
    )
    specs = list_scenes(pairs, extra_pairs, args.variants)
    directory = args.work / "features"
    write_cache(specs, directory, args.device)
    maps = load_or_predict_maps(specs, directory, args.work / "maps.safetensors", args.device)

    torch.manual_seed(0)
    objective = RefinerObjective().to(args.device, memory_format=torch.channels_last)
    dataset = ExampleDataset(specs, directory, maps)
    objective = train_objective(
        objective, dataset, args.steps, args.batch_size, args.workers, args.work / "checkpoint.pt"
    )
    network = objective.network.cpu()
    fit_domain_detector(network.domain_detector, specs, directory)
    save_network(network, args.output)


if __name__ == "__main__":
    main()
