"""Mix the learned refiner's logits with the detector's, which chooses the object."""

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.refinement.components import dilate_map, find_unsupported_objects
from camotta.refinement.types import FORCED_LOGIT, MAX_LOGIT

# Masks that are sharper than the calibrated ones score better in weighted F, E and MAE.
_REFINED_SCALE = 1.8
_BASE_SCALE = 1.3
_MAX_REFINED_LOGIT = 10
# The weight of the detector's logits, inside and outside the training domain.
_BASE_WEIGHT = 0.1
_NOVEL_BASE_WEIGHT = 0.7
# Outside the domain, the refiner's weight falls to 0 as the fraction of the detector's foreground
# that it retains falls through this range.
_RETENTION_RANGE = (0.5, 0.9)
# That rule applies fully once the domain weight is this far below 1.
_NOVELTY_MARGIN = 0.25
# The radius, in pixels, of the soft border that is removed along with a new object.
_BORDER_RADIUS = 8


def defer_to_detector(logits: Tensor, base_logits: Tensor, domain_weight: Tensor) -> Tensor:
    """Both maps are (1, 1, H, W), and `domain_weight` is one value from `DomainDetector`."""
    foreground = base_logits.sigmoid() * (base_logits > 0)
    retention = (foreground * (logits > 0)).sum() / foreground.sum().clamp_min(1e-6)
    low, high = _RETENTION_RANGE
    disagreement = ((high - retention) / (high - low)).clamp(0, 1)
    novelty = ((1 - domain_weight) / _NOVELTY_MARGIN).clamp_max(1)
    base_weight = _NOVEL_BASE_WEIGHT + (_BASE_WEIGHT - _NOVEL_BASE_WEIGHT) * domain_weight
    base_weight = base_weight + (1 - base_weight) * disagreement * novelty

    logits = (_REFINED_SCALE * logits).clamp(-_MAX_REFINED_LOGIT, _MAX_REFINED_LOGIT)
    logits = logits.lerp(_BASE_SCALE * base_logits.clamp(-MAX_LOGIT, MAX_LOGIT), base_weight)
    return _remove_new_objects(logits + F.softshrink(base_logits, FORCED_LOGIT), base_logits)


def _remove_new_objects(logits: Tensor, base_logits: Tensor) -> Tensor:
    is_new_object = find_unsupported_objects(logits > 0, base_logits > 0)
    is_border = (dilate_map(is_new_object.float(), _BORDER_RADIUS) > 0) & (logits < 0)
    return torch.where(is_new_object | is_border, base_logits.minimum(logits), logits)
