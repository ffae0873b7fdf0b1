"""Train a detector from segmentation_models_pytorch, fit an adapter to it, and score both.

    python examples/fit_third_party.py

The data are generated scenes, laid out as a real data set is.
"""

import argparse
from pathlib import Path

import segmentation_models_pytorch as smp
import torch
from models import write_scenes

import camotta

SIZE = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=240)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("third-party"))
    args = parser.parse_args()

    photos = write_scenes(args.output / "train", SIZE, range(100, 100 + args.images))
    test = write_scenes(args.output / "test", SIZE, range(9000, 9000 + args.images // 8))
    torch.manual_seed(0)
    model, host = smp.FPN("resnet18", encoder_weights=None), camotta.Host(size=SIZE)
    camotta.train(model, photos, host=host, recipe=camotta.Recipe(epochs=5, learning_rate=1e-3))

    camotta.Adapter(model, host).fit(photos, steps=args.steps).save(args.output / "fit.safetensors")
    methods = {
        "adapt": camotta.Adapter(model, host),
        "after fit": camotta.Adapter.load(args.output / "fit.safetensors", model),
    }
    print(
        camotta.evaluate(model, test, "noise:3", methods=methods, host=host, metrics=["s_measure"])
    )


if __name__ == "__main__":
    main()
