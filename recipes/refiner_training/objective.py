"""The refiner's training losses: supervised ones, and HCL's reconstruction and consistency."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from camotta.config import Config
from camotta.hcl.prototypes import View, calibration_losses
from camotta.hcl.reconstruction import reconstruction_loss
from camotta.losses import structure_loss
from camotta.refinement.calibration import calibrate_view
from camotta.refinement.network import (
    CELLS_PER_TOKEN,
    PIXELS_PER_TOKEN,
    TOKEN_WIDTH,
    RefinerNetwork,
    TokenOutput,
    arrange_tokens,
)
from refiner_training.examples import WINDOW_TOKENS, TrainingExample

# The variational fusion changes the fitted prototypes little, and triples the time of a step.
_PCC_CONFIG = Config(variational=False)
_PCC_STEP_COUNTS = (30, 30, 30, 10, 3, 0)
_HCL_CONFIG = Config(low_frequency=False, high_frequency=False, variational=False)
_HCL_WEIGHT = 0.05
_CHANNEL_DROPOUT = 0.1


class RefinerObjective(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = RefinerNetwork()
        self.reconstruction_head = nn.Sequential(
            nn.LayerNorm(TOKEN_WIDTH), nn.Linear(TOKEN_WIDTH, 3)
        )

    def forward(self, batch: TrainingExample, step: int) -> dict[str, Tensor]:
        levels = batch.levels.float()
        with torch.no_grad():
            step_count = _PCC_STEP_COUNTS[step % len(_PCC_STEP_COUNTS)]
            prototype_logits, _ = calibrate_view(
                levels, batch.base_logits, step_count, _PCC_CONFIG, step
            )
            # Dropping channels keeps the semantic input from memorizing the training images.
            levels *= F.dropout(torch.ones_like(levels[:, :1]), _CHANNEL_DROPOUT)
            levels[:1] = mask_tokens(levels[:1])
        output = self.network.token_stage(
            levels, batch.base_logits, prototype_logits, batch.semantic_weight
        )
        cell_masks = F.avg_pool2d(batch.mask, PIXELS_PER_TOKEN // CELLS_PER_TOKEN)

        def crop(maps: Tensor) -> Tensor:
            return _crop_windows(
                maps, batch.window, maps.shape[-1] * PIXELS_PER_TOKEN // batch.mask.shape[-1]
            )

        decoder_inputs = batch.image, batch.base_logits, output.logits, output.cells, output.details
        logits = self.network.decoder(*map(crop, decoder_inputs))
        hcl_losses = self.compute_hcl_losses(batch.image[:1], TokenOutput(*(x[:1] for x in output)))
        return {
            "tokens": _compute_mask_loss(output.logits, cell_masks),
            "early": 0.3 * _compute_mask_loss(output.early_logits, cell_masks),
            "boundary": _compute_mask_loss(logits, crop(batch.mask)),
            "hcl": _HCL_WEIGHT * sum(hcl_losses.values()),
        }

    def compute_hcl_losses(self, images: Tensor, output: TokenOutput) -> dict[str, Tensor]:
        """L_HRR and L_pro for a pass on masked tokens. They need no ground truth."""
        colors = arrange_tokens(self.reconstruction_head(output.stream)).float() / 4 + 0.5
        target = F.avg_pool2d(images, PIXELS_PER_TOKEN)
        stream = arrange_tokens(output.stream)
        views = View(stream, output.early_logits), View(stream, output.logits)
        losses = calibration_losses(*views, None, _HCL_CONFIG, torch.Generator(images.device))
        return losses | {"hrr": reconstruction_loss(colors[None].contiguous(), target, _HCL_CONFIG)}


def mask_tokens(levels: Tensor) -> Tensor:
    """HRR's spatial masking: replace a random part of (B, N, L, C) tokens by their mean."""
    is_masked = torch.rand_like(levels[:, :, :1, :1]) < _HCL_CONFIG.spatial_ratio
    return torch.where(is_masked, levels.mean(1, keepdim=True), levels)


def _crop_windows(maps: Tensor, windows: Tensor, scale: int) -> Tensor:
    side = WINDOW_TOKENS * scale
    crops = [
        image_maps[:, top : top + side, left : left + side]
        for image_maps, (top, left) in zip(maps.unbind(), (windows * scale).tolist(), strict=True)
    ]
    return torch.stack(crops)


def _compute_mask_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """The structure loss, with a boundary band that suits maps of this size."""
    small = F.avg_pool2d(mask, 2)
    surroundings = F.avg_pool2d(small, 5, 1, 2, count_include_pad=False)
    weight = 1 + 4 * (F.interpolate(surroundings, scale_factor=2, mode="bilinear") - mask).abs()
    return structure_loss(logits, mask, weight)
