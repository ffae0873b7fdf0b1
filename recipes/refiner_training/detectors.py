"""Cross-fitted detectors: each scene gets its maps from heads that never saw its image."""

import math
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from camotta.files import write_atomically
from camotta.imaging.filters import resize
from camotta.losses import structure_loss
from camotta.refinement.network import arrange_tokens
from refiner_training.cache import get_scene_path, read_view
from refiner_training.scenes import FOLD_COUNT, SceneSpec

# The cached features of the strong detector (DINOv2-S) and of the weak one (ResNet-18).
FEATURE_NAMES = ("levels", "weak_features")
MAP_SIDE = 96
_WIDTH = 96
_BATCH_SIZE = 8
_EPOCH_COUNT = 5


class DetectorHead(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.projection = nn.Linear(channel_count, _WIDTH)
        self.decoder = nn.Sequential(
            *(nn.BatchNorm2d(_WIDTH), nn.ReLU(), nn.Conv2d(_WIDTH, 64, 3, padding=2, dilation=2)),
            *(nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)),
            *(nn.BatchNorm2d(64), nn.ReLU(), nn.Upsample(scale_factor=2, mode="bilinear")),
            *(nn.Conv2d(64, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 1)),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.decoder(arrange_tokens(self.projection(tokens)))
        return resize(3 * logits - 2, (MAP_SIDE, MAP_SIDE))


def _read_features(paths: list[Path], name: str, device: torch.device) -> Tensor:
    return torch.stack([read_view(path, 0, name).flatten(1) for path in paths]).to(device).float()


def _train_head(paths: list[Path], name: str, device: torch.device) -> DetectorHead:
    head = DetectorHead(_read_features(paths[:1], name, device).shape[2])
    head = head.to(device, memory_format=torch.channels_last)
    step_count = _EPOCH_COUNT * math.ceil(len(paths) / _BATCH_SIZE)
    optimizer = torch.optim.AdamW(head.parameters(), 3e-3, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for _ in trange(step_count, desc=f"detector on {name}", mininterval=30):
        batch = [paths[index] for index in torch.randint(len(paths), (_BATCH_SIZE,))]
        masks = torch.stack([read_view(path, 0, "masks").amax(0, keepdim=True) for path in batch])
        masks = F.adaptive_avg_pool2d(masks.to(device) / 255, MAP_SIDE)
        optimizer.zero_grad()
        structure_loss(head(_read_features(batch, name, device)), masks).backward()
        optimizer.step()
        scheduler.step()
    return head.eval()


def load_or_predict_maps(
    specs: list[SceneSpec], directory: Path, output_path: Path, device: torch.device
) -> dict[str, Tensor]:
    """The (2, 96, 96) logits of the strong and the weak detector, by the name of the scene."""
    maps = safetensors.torch.load(output_path.read_bytes()) if output_path.exists() else {}
    for fold in range(FOLD_COUNT):
        held_out = [spec for spec in specs if spec.fold == fold and spec.name not in maps]
        if not held_out:
            continue
        torch.manual_seed(fold)
        training = [spec for spec in specs if spec.fold != fold and spec.kind in ("clean", "extra")]
        # With fewer salient objects than camouflaged ones, the heads err as COD detectors do.
        training = [
            spec for index, spec in enumerate(training) if spec.kind == "clean" or index % 3 == 0
        ]
        paths = [get_scene_path(directory, spec) for spec in training]
        heads = {name: _train_head(paths, name, device) for name in FEATURE_NAMES}
        with torch.no_grad():
            for spec in held_out:
                path = get_scene_path(directory, spec)
                logits = [
                    head(_read_features([path], name, device)) for name, head in heads.items()
                ]
                maps[spec.name] = torch.cat(logits, dim=1)[0].half().cpu().contiguous()
        write_atomically(output_path, safetensors.torch.save(maps))
    return maps
