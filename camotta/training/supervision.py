"""What a detector's maps owe to the true mask."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.losses.structure import (
    boundary_loss,
    boundary_weight,
    structure_loss,
    weighted_iou_loss,
)
from camotta.models.decoder import Maps


def stage_losses(
    stages: Sequence[Tensor], mask: Tensor, loss: Callable[..., Tensor] = structure_loss
) -> Tensor:
    """The sum over logits of any size; with the default loss, HCL's L_dec."""
    weight = boundary_weight(mask)
    resized = (F.interpolate(x.float(), mask.shape[-2:], mode="bilinear") for x in stages)
    return torch.stack([loss(logits, mask, weight) for logits in resized]).sum()


def sfnet_loss(maps: Maps, mask: Tensor, every_stage: bool = False) -> Tensor:
    """SFNet's Eq. 17, or with `every_stage` the structure loss in place of its IoU terms."""
    masks = [maps.final] if maps.coarse is None else [maps.final, maps.coarse]
    if every_stage:
        loss = stage_losses([*masks, *maps.stages], mask)
    else:
        loss = stage_losses(masks, mask, weighted_iou_loss)
    return loss if maps.boundary is None else loss + boundary_loss(maps.boundary, mask)
