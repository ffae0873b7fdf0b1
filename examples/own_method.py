"""Write a method, and compare it with the default and with two baselines.

    python examples/own_method.py

It uses generated scenes and a detector trained on the spot.
"""

import argparse
from pathlib import Path

from models import train_small_detector, write_scenes
from torch import Tensor

import camotta
from camotta.methods import MEMO, Example, Replay, Student, Tent


class MirrorConsistency(camotta.Method):
    """The mask of an image's mirror image should be the mirror image of its mask."""

    config = camotta.Config(learning_rate=1e-3)

    def losses(self, student: Student, example: Example) -> dict[str, Tensor]:
        plain, mirrored = student.together([example.image, example.image.flip(-1)])
        return {"mirror": (plain.logits - mirrored.logits.flip(-1)).abs().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--training-steps", type=int, default=300)
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--iters", type=int, default=30)
    parser.add_argument("--output", type=Path, default=Path("scenes"))
    args = parser.parse_args()

    model = train_small_detector(args.size, args.training_steps // 2, args.training_steps)
    data = write_scenes(args.output, args.size, range(9000, 9000 + args.images))
    methods = {"ours": MirrorConsistency(), "default": Replay(), "Tent": Tent(), "MEMO": MEMO()}
    options = {"methods": methods, "iters": args.iters, "metrics": ["s_measure", "mae"]}
    print(camotta.evaluate(model, data, "blur:2", **options))


if __name__ == "__main__":
    main()
