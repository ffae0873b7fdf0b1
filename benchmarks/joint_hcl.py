"""The HCL paper's way at a small scale: train a base model with HCL, and then take its steps.

    python benchmarks/joint_hcl.py TRAIN_FOLDER --test CAMO COD10K

Each test image gets one of the conditions. Everything resumes from --output.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from clean_photos import compare
from samples import report_pairs

import camotta
from camotta import Adapter, Config

CONDITIONS = ["clean", "noise:3", "blur:3", "contrast:3"]


def trained(args: argparse.Namespace) -> Adapter:
    torch.manual_seed(0)
    model = camotta.SFNet(args.backbone, True, args.size, 32, attention=False, boundary=False)
    model.to(args.device, memory_format=torch.channels_last)
    recipe = camotta.Recipe(epochs=args.epochs, batch_size=16, learning_rate=1e-3, loss="structure")
    folder = args.output / "joint"
    return camotta.train(model, args.data, folder, recipe=recipe, hcl=Config.paper()).adapter


def changed(joint: Adapter, **settings: float) -> Adapter:
    adapter = Adapter(joint.model, config=replace(joint.config, **settings))
    adapter.fitted = joint.fitted
    return adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder holding Imgs and GT")
    parser.add_argument("--test", type=Path, nargs="+", required=True)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--images", type=int, default=48)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("joint-results"))
    args = parser.parse_args()

    joint, pairs = trained(args), report_pairs(args.test, args.images)
    methods = {
        "no steps": changed(joint, learning_rate=0),
        "default": joint,
        "every weight moves": changed(joint, joint_rate_factor=1),
    }
    rows: dict[str, dict] = {}
    for index, condition in enumerate(CONDITIONS):
        own, output = pairs[index :: len(CONDITIONS)], args.output / "scores"
        report = camotta.evaluate(joint.model, own, condition, methods=methods, output=output)
        for record in (record for record in report.records if record.method in methods):
            rows.setdefault(record.image, {})[record.method] = record.scores
    compare([*rows.values()], "no steps")


if __name__ == "__main__":
    main()
