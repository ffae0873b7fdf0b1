"""Keep the guide from erasing what it cannot judge, and from marking what nobody asked for."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.hcl.prototypes import confidence
from camotta.refinement.components import (
    dilate_map,
    expand_from_grid,
    find_unsupported_objects,
    pool_to_grid,
    sum_per_component,
)

# In cells of `pool_to_grid`. What is narrower than twice this fills no token.
_THIN = 3
# A probability of 95%.
_SURE = 3
# The evidence for an object is the detector's confidence plus this many times the guide's contrast.
# It is wholly doubted up to the first level, and not at all from the second.
_CONTRAST_WEIGHT, _DOUBTED, _BELIEVED = 4, 1.0, 1.4
# Room for what drawing the outline along the photo's edges adds.
_MARGIN = 0.25


def flooded(refined: Tensor, share: float) -> Tensor:
    """Whether most of the background is gone, as when false marks have taught TAG the ground."""
    return (refined <= 0).float().mean() < (1 - share) / 4


def restrained(refined: Tensor, logits: Tensor, contrast: Tensor, share: float) -> Tensor:
    """Lower a map until it marks at most that `share`, as far as its object is in doubt.

    TAG would spread a faint mark on bare ground over all the ground that looks like it.
    """
    evidence = inner_confidence(logits) + _CONTRAST_WEIGHT * contrast
    doubt = ((_BELIEVED - evidence) / (_BELIEVED - _DOUBTED)).clamp(0, 1)
    allowed = min(int(share * refined.numel()), refined.numel() - 1)
    first_too_many = refined.flatten().topk(allowed + 1, sorted=False).values.min()
    return refined - (first_too_many > 0) * doubt * (first_too_many + _MARGIN)


def inner_confidence(logits: Tensor) -> Tensor:
    """The mean confidence of the marked pixels, or 0 if there are none."""
    marked = logits > 0
    return (marked * confidence(logits, 0)).sum() / marked.sum().clamp_min(1)


def spared(refined: Tensor, logits: Tensor) -> Tensor:
    """Put back, from the detector's `logits`, thin parts and objects that were lost as a whole."""
    found = pool_to_grid(logits > 0)
    # One cell wider than the opening, which would leave the corners of thick objects.
    thin = found > dilate_map(-dilate_map(-found, _THIN), _THIN + 1)
    sure = logits > _SURE
    lost = sum_per_component(found, sure * refined.sign()) < 0
    # The pixels beside a sure one come too, or resizing would wear a thin part away.
    kept = dilate_map((expand_from_grid(thin | lost, logits) & sure).float(), 1) > 0
    return torch.where(kept, refined.maximum(logits.minimum(logits / 2)), refined)


def obedient(
    refined: Tensor, logits: Tensor, boxes: Sequence[Tensor], points: Sequence[Tensor]
) -> Tensor:
    """A prompted model has chosen among objects that look alike, which the guide cannot do.

    So the guide may add no object, remove none, mark nothing new outside the (N, 4) `boxes`, and
    change the class of none of the (N, 2) `points`. Coordinates are shares of the image's sides.
    """
    before, after = logits > 0, refined > 0
    undone = find_unsupported_objects(after, before) | find_unsupported_objects(before, after)
    if boxes:
        left, top, right, bottom = torch.cat([*boxes]).T[..., None]
        y, x = ((torch.arange(n, device=logits.device) + 0.5) / n for n in logits.shape[-2:])
        inside = ((top <= y) & (y <= bottom)).float().T @ ((left <= x) & (x <= right)).float()
        undone |= (inside == 0) & (refined > logits)
    refined = torch.where(undone, logits, refined)
    if points:
        places = 2 * torch.cat([*points])[None, None] - 1
        both = torch.cat([refined, logits], dim=1)
        new, old = F.grid_sample(both, places, "nearest", "border", align_corners=False)[0] > 0
        return refined if torch.equal(new, old) else logits
    return refined
