"""Compute the frozen encoders' features for each view of each scene, once."""

from pathlib import Path

import safetensors
import safetensors.torch
import timm
import torch
from torch import Tensor
from tqdm import tqdm

from camotta.config import GUIDE
from camotta.files import write_atomically
from camotta.hosts.normalisation import IMAGENET
from camotta.imaging.filters import resize
from camotta.imaging.photos import to_bytes
from camotta.refinement import guide
from camotta.refinement.network import PIXELS_PER_TOKEN, resize_for_encoder
from refiner_training.scenes import SceneSpec, build_scene

GRID_SIDE = 24
VIEW_SIDE = GRID_SIDE * PIXELS_PER_TOKEN
_WEAK_BACKBONE = "resnet18.a1_in1k"
_WEAK_SIDE = 256


def get_scene_path(directory: Path, spec: SceneSpec) -> Path:
    return directory / f"{spec.name}.safetensors"


def read_view(path: Path, view_index: int, name: str) -> Tensor:
    with safetensors.safe_open(path, "pt") as file:
        return file.get_slice(name)[view_index]


def count_views(path: Path) -> int:
    with safetensors.safe_open(path, "pt") as file:
        return file.get_slice("box").get_shape()[0]


@torch.no_grad()
def write_cache(specs: list[SceneSpec], directory: Path, device: torch.device) -> None:
    """Write a file for each scene that has none. Each tensor's first axis is the view.

    View 0 is the whole image. `box` is a view's (width, height, center x, center y) as
    `affine_grid` takes them; the width of a flipped view is negative.
    """
    directory.mkdir(parents=True, exist_ok=True)
    encoder = guide.load(guide.locate(GUIDE), device, device.type == "cuda")
    weak_backbone = timm.create_model(
        _WEAK_BACKBONE, pretrained=True, features_only=True, out_indices=(2, 3, 4)
    )
    weak_backbone = weak_backbone.eval().to(device, memory_format=torch.channels_last)
    view_size = VIEW_SIDE, VIEW_SIDE
    for spec in tqdm(specs, "features", mininterval=30):
        if (path := get_scene_path(directory, spec)).exists():
            continue
        picture, masks, windows = build_scene(spec)
        images = torch.cat([picture.view(window, view_size) for window in windows]).to(device)
        view_masks = [window.mirror(resize(window.part(masks), view_size)) for window in windows]
        weak_levels = weak_backbone(IMAGENET.apply(resize(images[:1], (_WEAK_SIDE, _WEAK_SIDE))))
        weak_levels = [resize(level, weak_levels[1].shape[-2:]) for level in weak_levels]
        boxes = []
        for (height, width), rows, columns, mirrored in windows:
            box_width = (columns.stop - columns.start) / width * (-1 if mirrored else 1)
            center = (
                (columns.start + columns.stop) / width - 1,
                (rows.start + rows.stop) / height - 1,
            )
            boxes.append([box_width, (rows.stop - rows.start) / height, *center])
        tensors = {
            "levels": encoder.extract_levels(resize_for_encoder(images)).half(),
            "weak_features": torch.cat(weak_levels, dim=1).flatten(2).mT.half(),
            "image": to_bytes(images),
            "masks": to_bytes(torch.cat(view_masks)),
            "box": torch.tensor(boxes),
        }
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        write_atomically(path, safetensors.torch.save(tensors))
