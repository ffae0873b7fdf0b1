"""The learned refiner: run the network on the whole image and on a crop of each object."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camotta.config import Config
from camotta.engine.graphs import shared_graphs
from camotta.imaging.filters import resize
from camotta.imaging.windows import Window
from camotta.refinement.calibration import calibrate_view
from camotta.refinement.crops import select_object_windows
from camotta.refinement.deference import defer_to_detector
from camotta.refinement.guide import Guide
from camotta.refinement.network import PIXELS_PER_TOKEN, RefinerNetwork, resize_for_encoder
from camotta.refinement.tokens import token_sides
from camotta.refinement.types import MAX_LOGIT, Detected, Refined

_MAX_OUTPUT_SIDE = 2048
_CROP_WEIGHT = 0.8

# An image, and the part of it that the network sees.
View = tuple[Detected, Window]


@dataclass
class LearnedRefiner:
    """`steps` is the number of optimizer steps that fit PCC's prototypes to each view."""

    network: RefinerNetwork
    encoder: Guide
    steps: int
    config: Config
    seed: int

    def refine_images(self, images: Sequence[Detected]) -> Iterator[Refined]:
        """Refine images of equal `token_sides`, each of which has foreground."""
        whole_side, crop_side = (PIXELS_PER_TOKEN * n for n in token_sides(images[0].picture))
        whole_views = [(image, Window.whole(image.picture.size)) for image in images]
        whole_logits, losses, domain_weights = self._refine_views(whole_views, whole_side)

        windows = [select_object_windows(image.picture, image.marked) for image in images]
        indices = [index for index, image_windows in enumerate(windows) for _ in image_windows]
        crop_views = [(images[i], window) for i, own in enumerate(windows) for window in own]
        crop_weights = torch.stack([domain_weights[index] for index in indices])
        crop_logits = self._refine_views(crop_views, crop_side, crop_weights)[0]

        for index, crops in enumerate(crop_logits.split(list(map(len, windows)))):
            image = images[index]
            logits = _merge_views(image, whole_logits[index, None], crops, windows[index])
            base_logits = resize(image.logits, logits.shape[-2:])
            logits = self._call(defer_to_detector, logits, base_logits, domain_weights[index])
            is_finite = logits.isfinite().all()
            image_losses = {name: history[index] for name, history in losses.items()}
            yield Refined(torch.where(is_finite, logits, base_logits), image_losses, is_finite)

    def _refine_views(
        self, views: Sequence[View], side: int, domain_weights: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The (B, 1, side, side) logits, PCC's losses, and the given or detected domain weights."""
        size = side, side
        pixels = torch.cat([image.picture.view(window, size) for image, window in views])
        crops = (window.mirror(resize(window.part(image.logits), size)) for image, window in views)
        base_logits = torch.cat(list(crops)).clamp(-MAX_LOGIT, MAX_LOGIT)
        levels = self._call(self.encoder.extract_levels, resize_for_encoder(pixels))
        if domain_weights is None:
            domain_weights = self.network.domain_detector(levels, base_logits)
        if self.config.prototypes:
            prototype_logits, losses = calibrate_view(
                levels, base_logits, self.steps, self.config, self.seed
            )
        else:
            prototype_logits, losses = levels.new_zeros(*levels.shape[:2], 1), {}
        inputs = pixels, levels, base_logits, prototype_logits, domain_weights
        return self._call(self.network, *inputs, self.config.affinity), losses, domain_weights

    def _call(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        return shared_graphs(args[0].device, self.config.cuda_graphs).call(function, *args)


def _merge_views(
    image: Detected, whole: Tensor, crops: Tensor, windows: Sequence[Window]
) -> Tensor:
    """Paste the (K, 1, S, S) `crops` into `whole`, at a size that keeps their resolution."""
    size = []
    for axis, side in enumerate(image.picture.size):
        zoom = side / min(window.extent[axis] for window in windows)
        useful_side = min(round(zoom * crops.shape[-1]), image.picture.resolution[axis])
        size.append(max(min(useful_side, _MAX_OUTPUT_SIDE), image.logits.shape[2 + axis]))
    logits = resize(whole, size)
    for crop, window in zip(crops.split(1), windows, strict=True):
        part = window.part(logits)
        part.lerp_(
            window.mirror(resize(crop, part.shape[-2:])), _CROP_WEIGHT * window.feather(part)
        )
    return logits
