"""Four feature maps from a timm network, and a pyramid for those that have only one scale."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 4
_FILE_NAME = "model.safetensors"
_PLAIN_VITS = ("timm.models.vision_transformer", "timm.models.deit")
# The commits that the shipped weights were trained on.
_PINNED = {"timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454"}


def _create(
    name: str, pretrained: bool, size: int, revision: str | None
) -> tuple[Any, bool, str | None]:
    """Build timm's own network. Tell whether it is a plain ViT, and which commit it downloaded.

    `timm.create_model` will not do: importing CamoFormer, HitNet, DSAM or DGNet replaces the
    `pvt_v2_*` entries of its registry, weights' addresses included.
    """
    import timm.models  # Only here, as it doubles the time of `import camotta`.
    from huggingface_hub.utils import httpx

    architecture, _, tag = name.partition(".")
    build = getattr(timm.models, architecture, None)
    known = getattr(sys.modules[build.__module__], "default_cfgs", {}) if callable(build) else {}
    if build is None or architecture not in known:
        raise ValueError(f"timm has no backbone {architecture!r}; see timm.list_models().")
    tags = known[architecture].cfgs
    tag = tag or known[architecture].tags[0]
    if tag not in tags:
        raise ValueError(f"timm's {architecture} has the weights {list(tags)}, not {tag!r}.")
    weights = replace(tags[tag], architecture=architecture, tag=tag)
    if weights.hf_hub_id == "timm/":
        weights.hf_hub_id += f"{architecture}.{tag}".rstrip(".")
    repository = weights.hf_hub_id if pretrained else None
    if repository and (revision := revision or _PINNED.get(repository)):
        weights.hf_hub_id = f"{repository}@{revision}"

    plain = build.__module__ in _PLAIN_VITS
    options = {"img_size": size, "dynamic_img_size": True} if plain else {}
    try:
        network = build(pretrained, pretrained_cfg=weights, num_classes=0, **options)
    except (OSError, RuntimeError, httpx.HTTPError) as error:
        if not pretrained:
            raise
        raise OSError(
            f"Cannot get the backbone's weights, {weights.hf_hub_id or name}, from the Hugging "
            "Face hub. Connect to the network once, or copy the hub's cache (HF_HOME) from a "
            f"machine that has them. The cause: {error}"
        ) from error
    return network, plain, _commit(repository, revision) if repository else None


def _commit(repository: str, revision: str | None) -> str | None:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(repository, _FILE_NAME, revision=revision)
    return Path(path).parent.name if isinstance(path, str) else revision


class Backbone(nn.Module):
    """Maps an image to four (B, C, h, w) features, from shallow to deep.

    Attributes:
        channels: The width of each.
        patch: A plain ViT's patch size, or None if the features already form a pyramid.
        revision: The hub's commit from which the weights were downloaded, if they were.
    """

    def __init__(self, name: str, pretrained: bool, size: int, revision: str | None = None) -> None:
        super().__init__()
        self.network, plain, self.revision = _create(name, pretrained, size, revision)
        levels: Any = getattr(self.network, "feature_info", [])
        if len(levels) < LEVELS or not hasattr(self.network, "forward_intermediates"):
            raise ValueError(f"{name} does not yield the {LEVELS} feature maps that SFNet needs.")
        self.patch: int | None = levels[0]["reduction"] if plain else None
        step = len(levels) // LEVELS if plain else 1
        self.indices = [len(levels) - 1 - step * i for i in reversed(range(LEVELS))]
        self.channels = [levels[index]["num_chs"] for index in self.indices]

    def forward(self, image: Tensor) -> list[Tensor]:
        if self.patch and any(side % self.patch for side in image.shape[-2:]):
            size = [max(round(side / self.patch), 1) * self.patch for side in image.shape[-2:]]
            image = F.interpolate(image, size, mode="bilinear")
        return self.network.forward_intermediates(image, self.indices, intermediates_only=True)


class PyramidNeck(nn.Module):
    """Merges a plain ViT's four depths, and resamples them to 2, 1, 1/2 and 1/4 of its grid."""

    WIDTH = 128

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        width = self.WIDTH
        self.channels = [width // 2, width, width, width]
        self.merge = nn.Sequential(nn.Linear(sum(channels), 2 * width), nn.GELU(), nn.Dropout(0.1))
        self.fine = nn.Linear(2 * width, 4 * self.channels[0])
        self.coarse = nn.Linear(2 * width, width)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        grids = [F.layer_norm(f.movedim(1, -1), f.shape[1:2]) for f in features]
        merged = self.merge(torch.cat(grids, dim=-1))
        levels = [F.pixel_shuffle(self.fine(merged).movedim(-1, 1), 2)]
        levels.append(self.coarse(merged).movedim(-1, 1))
        while len(levels) < LEVELS:
            levels.append(F.avg_pool2d(levels[-1], 2, ceil_mode=True))
        return levels
