"""Training examples: a cached view, with a newly drawn input mask each time."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from camotta.imaging.filters import box_blur, resize
from camotta.isolation.context import derive_seed
from camotta.refinement.network import PIXELS_PER_TOKEN
from camotta.refinement.types import MAX_LOGIT
from refiner_training import errors
from refiner_training.cache import GRID_SIDE, VIEW_SIDE, count_views, get_scene_path, read_view
from refiner_training.errors import draw_uniform
from refiner_training.scenes import SceneSpec

# The boundary decoder is local, so it is trained on a window of this many tokens a side.
WINDOW_TOKENS = 10
_ERROR_SIZE = (VIEW_SIDE // 2,) * 2
_VIEW_SIZE = (VIEW_SIDE,) * 2
_SEMANTIC_DROPOUT = 0.2
_EXACT_FRACTION = 0.04
_FRAGMENT_FRACTION = 0.2


class TrainingExample(NamedTuple):
    """`window` is the (row, column) of the first token of the decoder's window."""

    image: Tensor
    levels: Tensor
    base_logits: Tensor
    mask: Tensor
    semantic_weight: Tensor
    window: Tensor


class ExampleDataset(Dataset[TrainingExample]):
    """Example `index` depends only on that index, so a resumed run continues exactly."""

    def __init__(self, specs: list[SceneSpec], directory: Path, maps: dict[str, Tensor]) -> None:
        self._maps = maps
        paths = {spec: get_scene_path(directory, spec) for spec in specs}
        self._views = [
            (spec, path, index)
            for spec, path in paths.items()
            for index in range(count_views(path))
        ]

    def __getitem__(self, index: int) -> TrainingExample:
        epoch, position = divmod(index, len(self._views))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(0, "order", epoch))
            view = self._views[torch.randperm(len(self._views))[position]]
            torch.default_generator.manual_seed(derive_seed(0, "example", index))
            return self._build_example(*view)

    def _build_example(self, spec: SceneSpec, path: Path, view_index: int) -> TrainingExample:
        semantic_weight = min(max((draw_uniform() - _SEMANTIC_DROPOUT) / 0.04, 0), 1)
        mask, distractor = (read_view(path, view_index, "masks")[None] / 255).split(1, dim=1)
        box = read_view(path, view_index, "box")
        zoom = float(box[:2].prod().abs() ** -0.5)

        if spec.kind != "empty" and draw_uniform() < (0.005 if semantic_weight else 0.12):
            # Nothing in the image explains this mask, as in an unknown domain, so it is correct.
            mask = self._draw_unrelated_mask()
            logits = errors.distort_mask(resize(mask, _ERROR_SIZE), 1, draw_uniform(0.3, 1.2))
        elif draw_uniform() < _EXACT_FRACTION:
            logits = (4 * MAX_LOGIT) * (mask - 0.5)
        else:
            strong, weak = _crop_maps(self._maps[spec.name], box).split(1, dim=1)
            if spec.kind == "empty":
                logits = _draw_false_positives(strong, weak)
            else:
                logits = errors.draw_detector_logits(resize(mask, _ERROR_SIZE), strong, weak, zoom)
        if spec.kind == "mosaic":
            omitted = (4 * box_blur(resize(distractor, logits.shape[-2:]), 6)).clamp_max(1)
            logits = logits.lerp(torch.full_like(logits, -MAX_LOGIT), omitted)
        if draw_uniform() < _FRAGMENT_FRACTION and spec.kind != "empty":
            logits = errors.add_fragments(logits, zoom)
        logits = errors.quantize_logits(resize(logits, _VIEW_SIZE), zoom)

        return TrainingExample(
            image=_jitter_colors(read_view(path, view_index, "image") / 255),
            levels=read_view(path, view_index, "levels"),
            base_logits=logits[0].clamp(-MAX_LOGIT, MAX_LOGIT),
            mask=mask[0],
            semantic_weight=torch.full((1, 1), float(semantic_weight)),
            window=_draw_window(mask, logits),
        )

    def _draw_unrelated_mask(self) -> Tensor:
        _, path, view_index = self._views[int(torch.randint(len(self._views), ()))]
        return read_view(path, view_index, "masks")[None, :1].mT / 255


def _crop_maps(maps: Tensor, box: Tensor) -> Tensor:
    transform = torch.cat([box[:2].diag(), box[2:, None]], dim=1)[None]
    grid = F.affine_grid(transform, [1, 1, *_ERROR_SIZE], align_corners=False)
    return F.grid_sample(maps[None].float(), grid, padding_mode="border", align_corners=False)


def _draw_false_positives(strong: Tensor, weak: Tensor) -> Tensor:
    """A detector's logits for an empty frame, raised if needed until some are positive."""
    logits = strong.lerp(weak, draw_uniform() ** 2) * errors.draw_log_uniform(0.8, 2)
    return logits + (draw_uniform(0.3, 3) - logits.max()).clamp_min(0)


def _jitter_colors(image: Tensor) -> Tensor:
    gray = image.mean(0, keepdim=True)
    gains = draw_uniform(0.75, 1.25) * (1 + 0.08 * torch.randn(3, 1, 1))
    return (gray.lerp(image, draw_uniform(0.6, 1.4)) * gains).clamp(0, 1)


def _draw_window(mask: Tensor, logits: Tensor) -> Tensor:
    """Center the window on the ground truth's boundary or, less often, on the detector's."""
    fractions = F.avg_pool2d(torch.cat([mask, (logits > 0).float()], dim=1), PIXELS_PER_TOKEN)
    on_boundary = (fractions * (1 - fractions))[0].sqrt()
    index = int(torch.multinomial((on_boundary[0] + 0.3 * on_boundary[1] + 1e-3).flatten(), 1))
    center = torch.tensor(divmod(index, GRID_SIDE))
    return (center - WINDOW_TOKENS // 2).clamp(0, GRID_SIDE - WINDOW_TOKENS)
