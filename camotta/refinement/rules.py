"""The "unrestricted" refiner: TAG and PCC as fixed rules, with no trained weights of their own."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.config import Config
from camotta.engine.graphs import shared_graphs
from camotta.imaging.filters import resize
from camotta.refinement.calibration import calibrate, compute_principal_components
from camotta.refinement.guide import Encoder
from camotta.refinement.safeguards import flooded, restrained, spared
from camotta.refinement.spreading import spread
from camotta.refinement.tokens import Tokens, tokenised
from camotta.refinement.types import FORCED_LOGIT, MAX_LOGIT, Detected, Refined

_LABEL_SIDE = 288
# The host's logits and the prototypes' are mixed so. Both they and TAG lean towards the object,
# so as to miss no part of it, and the shift undoes that.
_HOST, _PROTOTYPES, _SHIFT = 0.6, 2.5, -2.6


def refine_by_rules(
    photos: Sequence[Detected], encoder: Encoder, steps: int, config: Config, seed: int
) -> Iterator[Refined]:
    """Refine images of equal `token_sides`, each of which has foreground."""
    tokens = tokenised(encoder, photos)
    graphs = shared_graphs(photos[0].logits.device, config.cuda_graphs)
    components = [graphs.call(compute_principal_components, each.features) for each in tokens]

    def with_tag(photo: Detected, own: Tokens, principal: Tensor) -> Tensor:
        host = photo.logits.clamp(-MAX_LOGIT, MAX_LOGIT)
        if not config.affinity:
            return host
        evidence = graphs.call(spread, own.features, principal, own.pool(photo.logits.sigmoid()))
        return host + own.paint(evidence, host.shape[-2:])

    def guarded(photo: Detected, own: Tokens, better: Tensor, losses: dict[str, Tensor]) -> Refined:
        _, logits, marked, share = photo
        better = better + _SHIFT
        kept = better.isfinite().all() & ~flooded(better, marked.share)
        better = better + F.softshrink(logits, FORCED_LOGIT)
        contrast = own.contrast(better.sigmoid())
        better = restrained(graphs.call(spared, better, logits), logits, contrast, share)
        return Refined(torch.where(kept, better, logits), losses, kept)

    maps = list(map(with_tag, photos, tokens, components))
    if not config.prototypes:
        yield from map(guarded, photos, tokens, maps, repeat({}))
        return
    labels = [resize(each, [min(side, _LABEL_SIDE) for side in each.shape[-2:]]) for each in maps]
    calibrated = calibrate(tokens, components, labels, steps, config, seed)
    for photo, own, (evidence, losses) in zip(photos, tokens, calibrated, strict=True):
        host = photo.logits.clamp(-MAX_LOGIT, MAX_LOGIT)
        better = _HOST * host + _PROTOTYPES * own.paint(evidence, host.shape[-2:])
        yield guarded(photo, own, better, losses)
