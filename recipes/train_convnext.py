"""Make the ConvNeXt detector of docs/results.md: a small decoder on a frozen ConvNeXt-T at 352 px.

    python recipes/train_convnext.py TRAIN_FOLDER convnext.safetensors

The commands take it as `--model recipes/train_convnext.py:ConvNeXtFPN --checkpoint FILE`.
"""

import argparse
from pathlib import Path

import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from feature_cache import FeatureCache, unpack
from torch import Tensor, nn

import camotta
from camotta.imaging import folders
from camotta.training.loop import Loop
from camotta.training.supervision import stage_losses

BACKBONE, SIZE, WIDTH = "convnext_tiny.fb_in22k", 352, 48
VIEWS = [0, 1]
RECIPE = camotta.Recipe(epochs=5, learning_rate=3e-3, weight_decay=0.05)


def _block(inputs: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, WIDTH, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(WIDTH), nn.ReLU())


class Decoder(nn.Module):
    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_block(width, 1) for width in channels)
        self.fuse = nn.ModuleList(_block(WIDTH, 3) for _ in channels)
        self.head = nn.Conv2d(WIDTH, 1, 1)

    def forward(self, features: list[Tensor]) -> Tensor:
        merged = None
        for feature, lateral, fuse in [*zip(features, self.lateral, self.fuse, strict=True)][::-1]:
            level = lateral(feature)
            if merged is not None:
                level = level + F.interpolate(merged, level.shape[-2:], mode="bilinear")
            merged = fuse(level)
        return self.head(merged)


class ConvNeXtFPN(nn.Module):
    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.camotta_host = camotta.Host(size=SIZE)
        self.encoder = timm.create_model(
            BACKBONE, pretrained, features_only=True, out_indices=(1, 2, 3)
        )
        self.decoder = Decoder(self.encoder.feature_info.channels())

    def forward(self, image: Tensor) -> Tensor:
        return F.interpolate(self.decoder(self.encoder(image)), image.shape[-2:], mode="bilinear")


class OnFeatures(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, batch: tuple[list[Tensor], Tensor], step: int) -> Tensor:
        features, masks = unpack(batch, next(self.parameters()).device)
        return stage_losses([self.decoder(features)], masks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder holding Imgs and GT")
    parser.add_argument("output", type=Path, help="a safetensors file")
    parser.add_argument("--work", type=Path, default=Path("convnext-work"))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = ConvNeXtFPN(pretrained=True).to(args.device).eval()
    pairs = folders.labelled(args.data)
    views = [(*pair, number) for number in VIEWS for pair in pairs]
    features = FeatureCache(model.encoder, views, SIZE, args.work / "features")
    objective = OnFeatures(model.decoder).to(memory_format=torch.channels_last)
    print(*Loop(objective, features, RECIPE, checkpoint=args.work / "checkpoint").run(), sep="\n")
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(weights, args.output)


if __name__ == "__main__":
    main()
