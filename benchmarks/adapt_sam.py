"""Adapt the pretrained SAM with a box prompt. Needs transformers.

    python benchmarks/adapt_sam.py --photo frog.jpg --box 120 80 400 300
    python benchmarks/adapt_sam.py --test CAMO COD10K --size 512

With --test it measures the gain. Each box then comes from the true mask, so the scores are those
of a prompted model, and cannot be compared with an unprompted detector's.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch.nn.functional as F
from samples import report_pairs
from transformers import SamModel

import camotta

NAME = "facebook/sam-vit-base"


def load_sam(size: int) -> SamModel:
    """SAM is made for 1024 px. Resampling its position tables lets a CPU run it smaller."""
    model = SamModel.from_pretrained(NAME).eval()
    if size == model.config.vision_config.image_size:
        return model
    config, weights, grid = model.config, model.state_dict(), size // 16
    config.vision_config.image_size = config.prompt_encoder_config.image_size = size
    config.prompt_encoder_config.image_embedding_size = grid
    small = SamModel(config)
    for name, wanted in small.state_dict().items():
        if name.endswith("pos_embed"):
            table = F.interpolate(weights[name].movedim(-1, 1), grid, mode="bicubic")
            weights[name] = table.movedim(1, -1)
        elif weights[name].shape != wanted.shape:
            table = F.interpolate(weights[name].T[None], len(wanted), mode="linear")
            weights[name] = table[0].T
    small.load_state_dict(weights)
    return small.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path)
    parser.add_argument("--box", type=float, nargs=4, help="left, top, right, bottom")
    parser.add_argument("--test", type=Path, nargs="+", help="Imgs and GT folders")
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--conditions", nargs="+", default=["noise:3", "blur:3"])
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--iters", type=int, default=30)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("sam-results"))
    args = parser.parse_args()
    if not args.test and not (args.photo and args.box):
        parser.error("give --photo with --box, or --test")

    model = load_sam(args.size).to(args.device)
    host = replace(camotta.hosts.sam(), size=args.size)
    if args.test:
        pairs, conditions = report_pairs(args.test, args.images), args.conditions
        options = {"host": host, "iters": args.iters, "output": args.output}
        print(camotta.evaluate(model, pairs, conditions, metrics=["s_measure"], **options))
    else:
        result = camotta.Adapter(model, host).run(args.photo, args.iters, box=args.box)
        args.output.mkdir(parents=True, exist_ok=True)
        result.plot().savefig(args.output / f"{args.photo.stem}.png")


if __name__ == "__main__":
    main()
