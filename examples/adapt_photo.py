"""Adapt detectors to a degraded photo, and save a figure for each.

    python examples/adapt_photo.py
    python examples/adapt_photo.py --photo frog.jpg --model nets.py:build --size 352

With no arguments it uses generated scenes and a detector trained on the spot.
"""

import argparse
import runpy
from pathlib import Path

import torch
from models import normalise, train_small_detector
from PIL import Image
from torchvision.transforms.functional import to_tensor

import camotta
from camotta.evaluation import Degradation, scene


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="FILE.py:FUNCTION; may be repeated")
    parser.add_argument("--photo", type=Path)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--training-steps", type=int, default=400)
    parser.add_argument("--condition", default="blur:3")
    parser.add_argument("--output", type=Path, default=Path())
    args = parser.parse_args()

    if args.photo:
        photo = Image.open(args.photo).convert("RGB").resize((args.size, args.size))
        clean, truth = to_tensor(photo)[None], None
    else:
        scenes = [scene(args.size, 9000 + i) for i in range(8)]
        clean, truth = map(torch.stack, zip(*scenes, strict=True))
    image = normalise(Degradation(args.condition)(clean))
    specs = [spec.rpartition(":") for spec in args.model or ()]
    models = {name: runpy.run_path(file)[name]().eval() for file, _, name in specs}

    if not models:
        steps = args.training_steps
        models["small_detector"] = train_small_detector(args.size, steps // 2, steps)

    for name, model in models.items():
        # `camotta.adapt(model, image)` gives just the mask, and `run` all that led to it.
        result = camotta.Adapter(model).run(image, iters=30)
        result.plot().savefig(path := args.output / f"{name}.png")
        print(f"Saved {path}")
        if truth is not None:
            # IoU of the soft maps, which neither an empty nor a full mask can raise.
            masks = result.before, result.mask
            before, after = (x.minimum(truth).sum() / x.maximum(truth).sum() for x in masks)
            print(f"Overlap with the true masks: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
