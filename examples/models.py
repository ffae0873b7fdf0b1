"""Data and a small detector for the examples, made on the spot."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import Normalize
from torchvision.transforms.functional import to_pil_image
from tqdm import trange

from camotta.evaluation import scene
from camotta.losses import structure_loss

normalise = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def write_scenes(folder: Path, size: int, seeds: range) -> Path:
    """Laid out as a real data set is."""
    for seed in seeds:
        for name, picture in zip(("Imgs", "GT"), scene(size, seed), strict=True):
            (folder / name).mkdir(parents=True, exist_ok=True)
            to_pil_image(picture).save(folder / name / f"{seed}.png")
    return folder


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class SmallDetector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(_block(inputs, outputs, 2), _block(outputs, outputs))
            for inputs, outputs in ((3, 16), (16, 24), (24, 32), (32, 48))
        )
        self.decoder = nn.Sequential(_block(24 + 32 + 48, 16), nn.Conv2d(16, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        features = [image]
        for stage in self.stages:
            features.append(stage(features[-1]))
        merged = [F.interpolate(x, features[2].shape[-2:], mode="bilinear") for x in features[2:]]
        return F.interpolate(self.decoder(torch.cat(merged, 1)), image.shape[-2:], mode="bilinear")


def train_small_detector(size: int, scenes: int = 250, steps: int = 400) -> nn.Module:
    torch.manual_seed(0)
    data = torch.stack([torch.cat(scene(size, 100 + i)) for i in trange(scenes, desc="scenes")])
    model = SmallDetector().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, steps)
    for step in trange(steps, desc="training"):
        images, masks = data[torch.randint(scenes, (8,))].rot90(step, (2, 3)).split(3, dim=1)
        optimiser.zero_grad()
        structure_loss(model(normalise(images)), masks).backward()
        optimiser.step()
        schedule.step()
    return model.eval()
