"""The guide: a pretrained general-purpose encoder, which knows what belongs together."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from camotta.config import GUIDE
from camotta.engine import precision
from camotta.hosts.normalisation import IMAGENET

_REVISION, _FILE_NAME = "c04b5193082a8d5b0c4856c7937384a48136c5de", "model.safetensors"
PATCH = 14
CHANNEL_COUNT = 384
# The transformer blocks whose outputs the learned refiner reads.
LEVEL_BLOCKS = (3, 7, 9, 11)

# From (1, 3, H, W) in [0, 1] to (1, C, h, w) features.
Encoder = Callable[[Tensor], Tensor]


class Guide:
    """DINOv2-S with registers (Oquab et al., 2024; Darcet et al., 2024), under Apache-2.0."""

    def __init__(self, weights: Path, device: torch.device, bfloat16: bool) -> None:
        # Only here, as it doubles the time of `import camotta`.
        from timm.models.vision_transformer import vit_small_patch14_reg4_dinov2

        # With no memory behind them, the layers draw no random numbers and take no time.
        with torch.device("meta"):
            network = vit_small_patch14_reg4_dinov2(num_classes=0, dynamic_img_size=True)
        try:
            stored = safetensors.torch.load(weights.read_bytes())
            network.load_state_dict({k: v.to(device) for k, v in stored.items()}, assign=True)
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise ValueError(
                f"{weights} is damaged, or is not the {_FILE_NAME} of {GUIDE}. Delete it, and "
                "download it again."
            ) from error
        copy = precision.in_bfloat16 if bfloat16 else precision.working_copy
        self._network: Any = copy(network)
        self._bfloat16 = bfloat16

    def __call__(self, view: Tensor) -> Tensor:
        with precision.autocast(view.device, self._bfloat16):
            tokens = self._network.forward_features(IMAGENET.apply(view))
        patches = tokens[:, self._network.num_prefix_tokens :].float()
        return rearrange(patches, "b (h w) c -> b c h w", h=view.shape[2] // PATCH)

    def extract_levels(self, images: Tensor) -> Tensor:
        """From (B, 3, H, W) images to the (B, N, L, C) layer-normalized `LEVEL_BLOCKS` tokens."""
        with precision.autocast(images.device, self._bfloat16):
            levels = self._network.forward_intermediates(
                IMAGENET.apply(images), LEVEL_BLOCKS, output_fmt="NLC", intermediates_only=True
            )
        return F.layer_norm(torch.stack(levels, dim=2).float(), (CHANNEL_COUNT,))


def locate(source: str) -> Path:
    """The path of the weights that `Config.guide` names, which are downloaded if needed."""
    if source == GUIDE:
        return _download()
    if not (path := Path(source).expanduser() / _FILE_NAME).is_file():
        raise FileNotFoundError(
            f"There is no {path}. Config(guide=) takes a folder that holds the {_FILE_NAME} of "
            f"{GUIDE}, or None to do without."
        )
    return path


@functools.cache
def _download() -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(GUIDE, _FILE_NAME, revision=_REVISION))
    except Exception as error:  # The hub's client also lets its HTTP library's own errors through.
        raise OSError(
            f"Cannot download the feature extractor {GUIDE} from the Hugging Face hub: {error}. "
            f"To work offline, copy its {_FILE_NAME} to a directory and pass that as "
            "Config(guide=DIRECTORY) or --guide. Config(guide=None) skips refinement, which "
            "gives worse masks."
        ) from error


@functools.lru_cache(maxsize=8)
def load(weights: Path, device: torch.device, bfloat16: bool) -> Guide:
    return Guide(weights, device, bfloat16)
