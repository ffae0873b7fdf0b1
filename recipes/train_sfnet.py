"""Make the SFNet that ships: a decoder on frozen DINOv2-S features, then its fit.

    python recipes/train_sfnet.py TRAIN_FOLDER camotta/weights

The backbone never changes, so its features are computed once (3 MB for each view of a photo) and
only the rest is run for training. It learns first from clean photos, and then also from spoiled
ones and from crops that hold no object. Every stage resumes from --work.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from feature_cache import EMPTY, SPOILED, FeatureCache, has_view, unpack
from torch import Tensor, nn

import camotta
from camotta.imaging import folders
from camotta.training.loop import Loop
from camotta.training.supervision import sfnet_loss

BACKBONE, SIZE, WIDTH = "vit_small_patch14_dinov2.lvd142m", 448, 32
VIEWS = [0, 1, 2, 3]
RECIPE = camotta.Recipe(epochs=5, learning_rate=2e-3, weight_decay=0.05, loss="structure")
FIELD_RECIPE = replace(RECIPE, epochs=2, learning_rate=2e-4)
# Learning to leave frames empty costs some hard objects, which a part of the old weights wins back.
KEPT = 0.1
# Lowering the logits by this much clears faint marks, at next to no cost in the four measures.
SHIFT = 0.5
# The backbone takes any size, and at this one a step costs two fifths.
FIT_SIZE, FIT_STEPS = 308, 600


class OnFeatures(nn.Module):
    def __init__(self, model: camotta.SFNet) -> None:
        super().__init__()
        self.neck, self.decoder = model.neck, model.decoder

    def forward(self, batch: tuple[list[Tensor], Tensor], step: int) -> Tensor:
        features, masks = unpack(batch, next(self.parameters()).device)
        return sfnet_loss(self.decoder(self.neck(features)), masks, every_stage=True)


def field_views(pairs: list[tuple[Path, Path]]) -> list[tuple[Path, Path, int]]:
    """Each photo clean, which counts twice, and cut to an empty crop. Half are also spoiled."""
    views = []
    for index, (image, mask) in enumerate(pairs):
        odd = index % 2
        numbers = [len(VIEWS) + odd, EMPTY] + [SPOILED + 1 - odd] * (index % 4 >= 2)
        views += [(image, mask, number) for number in numbers if has_view(mask, number)]
    return views + [view for view in views if view[2] < SPOILED]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder holding Imgs and GT")
    parser.add_argument("output", type=Path)
    parser.add_argument("--work", type=Path, default=Path("sfnet-work"))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = camotta.SFNet(BACKBONE, pretrained=True, size=SIZE, width=WIDTH).to(args.device).eval()
    pairs = folders.labelled(args.data)
    objective = OnFeatures(model).to(memory_format=torch.channels_last)

    def learn(name: str, views: list[tuple[Path, Path, int]], recipe: camotta.Recipe) -> None:
        features = FeatureCache(model.backbone, views, SIZE, args.work / "features")
        print(*Loop(objective, features, recipe, checkpoint=args.work / name).run(), sep="\n")

    learn("checkpoint", [(*pair, number) for number in VIEWS for pair in pairs], RECIPE)
    first = {name: tensor.clone() for name, tensor in objective.state_dict().items()}
    learn("field-checkpoint", field_views(pairs), FIELD_RECIPE)
    for name, tensor in objective.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(first[name], KEPT)
    model.decoder.head[-1].bias.data -= SHIFT
    model.save_pretrained(args.output)

    model.camotta_fit = (
        camotta.Adapter(model, camotta.Host(size=FIT_SIZE)).fit(pairs, steps=FIT_STEPS).fitted
    )
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
