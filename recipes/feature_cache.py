"""A frozen backbone's features for a few views of each training photo, computed once."""

import zlib
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from camotta.engine import precision
from camotta.files import write_atomically
from camotta.hosts.normalisation import IMAGENET
from camotta.imaging import photos
from camotta.imaging.camera import uniform
from camotta.imaging.faults import CAMERA, by_camera
from camotta.imaging.masks import open_mask, open_pair
from camotta.training.crops import empty_box

MASK_SIDE = 160
# Views from these numbers on are spoiled by a camera, and then hold no object.
SPOILED, EMPTY = 100, 200
_LEAST_EMPTY = 112


def has_view(mask: Path, number: int) -> bool:
    return number < EMPTY or empty_box(open_mask(mask), _LEAST_EMPTY) is not None


def view(image: Path, mask: Path, number: int, size: int) -> tuple[Tensor, Tensor]:
    """View 0 is the photo as it is. Odd views are mirrored, and all later ones are rescaled."""
    photo, truth = open_pair(image, mask)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{image.stem} {number}".encode()))
    if number >= EMPTY:
        box = empty_box(truth, _LEAST_EMPTY)
        photo, truth = photo.crop(box), truth.crop(box)
    elif number >= SPOILED and uniform(0, 1, generator) < 0.4:
        # As few pixels as an empty crop has, or a soft image would mean an empty one.
        photo = photo.resize([round(side * 0.45) for side in photo.size])
    both = torch.cat([photos.to_pixels(each, (size, size)) for each in (photo, truth)], dim=1)
    if 0 < number < EMPTY:
        both = _rescaled(both, number, generator)
    pixels = both[:, :3]
    if number >= SPOILED and uniform(0, 1, generator) < (0.3 if number >= EMPTY else 0.8):
        pixels = by_camera(CAMERA[int(uniform(0, len(CAMERA), generator))], pixels, generator)
    return pixels, F.interpolate(both[:, 3:4], MASK_SIDE, mode="area")[0]


def _rescaled(both: Tensor, number: int, generator: torch.Generator) -> Tensor:
    draws = torch.rand(5, generator=generator)
    # Odd views step back, since the test sets' objects are smaller than CAMO's.
    scale = (1 + 0.8 * draws[0] if number % 2 else 1 - 0.3 * draws[0]) * (0.9 + draws[1:3] / 5)
    shift = (2 * draws[3:] - 1) * (1 - scale).abs()
    scale[0] *= (-1) ** number
    transform = torch.cat([scale.diag(), shift[:, None]], dim=1)[None]
    grid = F.affine_grid(transform, list(both.shape), align_corners=False)
    return F.grid_sample(both, grid, "bicubic", "reflection", align_corners=False).clamp(0, 1)


def _file_name(image: Path, _: Path, number: int) -> str:
    return f"{image.stem}-{number}.safetensors"


class FeatureCache(torch.utils.data.Dataset):
    """Pairs of a list of (h, w, C) features and a mask. Files that are already there are reused."""

    def __init__(
        self, backbone: nn.Module, views: list[tuple[Path, Path, int]], size: int, folder: Path
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        device = next(backbone.parameters()).device
        fast = precision.has_bfloat16(device)
        backbone = precision.in_bfloat16(backbone) if fast else backbone
        jobs = {folder / _file_name(*each): each for each in views}
        for path in tqdm([path for path in jobs if not path.exists()], "features"):
            pixels, mask = view(*jobs[path], size)
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, fast):
                features = backbone(IMAGENET.apply(pixels).to(device))
            levels = (level[0].movedim(0, -1).bfloat16().contiguous() for level in features)
            stored = {str(depth): level for depth, level in enumerate(levels)}
            write_atomically(path, safetensors.torch.save(stored | {"mask": mask}))
        self.paths = [folder / _file_name(*each) for each in views]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[list[Tensor], Tensor]:
        stored = safetensors.torch.load_file(self.paths[index])
        mask = stored.pop("mask")
        return [stored[depth] for depth in sorted(stored)], mask


def unpack(batch: tuple[list[Tensor], Tensor], device: torch.device) -> tuple[list[Tensor], Tensor]:
    """A batch from the cache as (B, C, h, w) features and masks."""
    # The cache holds bfloat16, which only autocast can mix with float32 weights.
    dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
    return [level.to(device, dtype).movedim(-1, 1) for level in batch[0]], batch[1].to(device)
