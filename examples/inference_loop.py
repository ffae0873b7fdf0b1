"""camotta inside a loop of your own: single images, then the frames of one camera.

    python examples/inference_loop.py

It uses generated scenes and a detector trained on the spot.
"""

import argparse

import torch
from models import normalise, train_small_detector

import camotta
from camotta.evaluation import Degradation, scene


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--training-steps", type=int, default=300)
    parser.add_argument("--frames", type=int, default=20)
    parser.add_argument("--condition", default="blur:2")
    args = parser.parse_args()

    model = train_small_detector(args.size, args.training_steps // 2, args.training_steps)
    stream, errors = camotta.Stream(model), []
    for index in range(args.frames):
        picture, truth = scene(args.size, 9000 + index)
        image = normalise(Degradation(args.condition)(picture[None], seed=index))
        with torch.inference_mode():
            bare = model(image).sigmoid()
            adapted = camotta.adapt(model, image, iters=30)
            streamed = stream(image, iters=3)
        errors.append([(mask - truth).abs().mean() for mask in (bare, adapted, streamed)])
    for name, error in zip(("bare", "adapt", "Stream"), torch.tensor(errors).mean(0), strict=True):
        print(f"{name}: mean absolute error {error:.3f}")


if __name__ == "__main__":
    main()
