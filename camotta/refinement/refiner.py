"""Choose the refiner that a `Config` names, and run it on groups of images."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from camotta.config import GUIDE, UNRESTRICTED_REFINER, Config
from camotta.engine import precision
from camotta.engine.graphs import shared_graphs
from camotta.refinement import guide, weights
from camotta.refinement.guide import Encoder
from camotta.refinement.learned import LearnedRefiner
from camotta.refinement.rules import refine_by_rules
from camotta.refinement.tokens import token_sides
from camotta.refinement.types import Detected, Refined


def _is_enabled(config: Config, encoder: Encoder | None) -> bool:
    has_encoder = config.guide is not None or encoder is not None
    return has_encoder and (config.affinity or config.prototypes)


def is_learned(config: Config, encoder: Encoder | None = None) -> bool:
    """Whether trained weights refine the mask. They need DINOv2, and fit no custom `encoder`."""
    return _is_enabled(config, None) and encoder is None and config.refiner != UNRESTRICTED_REFINER


def guide_status(config: Config, encoder: Encoder | None = None) -> str:
    """The guide's name, or "none" with the reason."""
    if not _is_enabled(config, encoder):
        return "none, as configured"
    if encoder is not None:
        return getattr(encoder, "__name__", type(encoder).__name__)
    return GUIDE


def describe_refiner(config: Config, encoder: Encoder | None = None) -> str:
    """The name and the digest of the learned weights, or else "unrestricted" or "none"."""
    if is_learned(config, encoder):
        return weights.describe_weights(str(config.refiner))
    return UNRESTRICTED_REFINER if _is_enabled(config, encoder) else "none"


def refined(
    photos: Sequence[Detected],
    steps: int,
    config: Config,
    seed: int,
    encoder: Encoder | None = None,
) -> list[Refined]:
    """TAG, and then PCC. Call it inside `isolated`. Nothing here waits for the device."""
    results = [Refined(photo.logits, {}) for photo in photos]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, (picture, logits, marked, _) in enumerate(photos):
        # With only one class there is nothing to spread, or nothing to set it against.
        if _is_enabled(config, encoder) and 0 < marked.share < 1:
            # The user's own guide is promised one view at a time.
            is_batched = encoder is None and precision.favours_batches(logits.device)
            groups[token_sides(picture) if is_batched else index].append(index)
    steps = steps if config.learning_rate and config.prototype_rate else 0
    for indices in groups.values():
        outputs = _refine_group([photos[index] for index in indices], steps, config, seed, encoder)
        for index, output in zip(indices, outputs, strict=True):
            results[index] = output
    return results


def _refine_group(
    photos: Sequence[Detected], steps: int, config: Config, seed: int, encoder: Encoder | None
) -> Iterator[Refined]:
    if encoder is not None:
        return refine_by_rules(photos, encoder, steps, config, seed)
    device = photos[0].logits.device
    bfloat16 = config.precision == "auto" and precision.has_bfloat16(device)
    dinov2 = guide.load(guide.locate(str(config.guide)), device, bfloat16)
    if is_learned(config):
        network = weights.load_network(str(config.refiner), device)
        return LearnedRefiner(network, dinov2, steps, config, seed).refine_images(photos)
    graphs = shared_graphs(device, config.cuda_graphs)
    return refine_by_rules(photos, partial(graphs.call, dinov2), steps, config, seed)
