"""TAG on the photo: the guide's affinities spread a mask over what belongs together."""

import torch.nn.functional as F
from torch import Tensor

_TEMPERATURE = 0.15
# A token counts as the object's if it is within this cosine of being as alike as the mask's own.
_TOLERANCE = 0.35
_LOGITS_PER_COSINE = 10


def spread(features: Tensor, components: Tensor, mask: Tensor) -> Tensor:
    """(N, 1) logits for or against each token, from its affinity to a mask of that shape.

    `features` of unit length give the affinities, along which the `components` are averaged.
    """
    affinity = (features @ features.T).div_(_TEMPERATURE).softmax(1)
    smoothed = affinity @ components
    likeness = F.normalize(smoothed, dim=1) @ F.normalize(smoothed.T @ mask, dim=0)
    usual = (likeness * mask).sum() / mask.sum().clamp_min(1e-6)
    return _LOGITS_PER_COSINE * (likeness - usual + _TOLERANCE)
