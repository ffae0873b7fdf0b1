"""PCC on the photo: steps fit a prototype for each class to the confident pixels."""

import copy
import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from camotta.config import Config
from camotta.engine.graphs import shared_graphs
from camotta.hcl import prototypes
from camotta.hcl.prototypes import Fusion, VariationalFusion, Weighted
from camotta.isolation.context import forked, reseed
from camotta.refinement.network import CELLS_PER_TOKEN, PIXELS_PER_TOKEN, flatten_tokens
from camotta.refinement.tokens import Tokens

# A channel that is the same for every token lets the prototypes set a threshold.
_CONSTANT = 0.6
# Far higher than in the host: it bounds how sharply the prototypes can follow a wrong label.
_TEMPERATURE = 0.25
# At 1 both classes would weigh the same, however small the object.
_BALANCE = 0.75
_KL_WEIGHT, _FUSION_RATE_FACTOR, _BETAS = 0.01, 0.1, (0.8, 0.99)
_COMPONENT_COUNT = 31
_POWER_STEPS = 10
_POWER_SHIFT = 1e-3


def calibrate(
    tokens: Sequence[Tokens],
    components: Sequence[Tensor],
    logits: Sequence[Tensor],
    steps: int,
    config: Config,
    seed: int,
) -> list[tuple[Tensor, dict[str, Tensor]]]:
    """For each photo, (N, 1) logits from the prototypes that its map of logits leads to, and each
    step's losses. The photos have equally many tokens, and share the steps' kernels."""
    edge_weight = config.edge_weight if config.confidence else None
    classes = (prototypes.class_weights(each, edge_weight) for each in logits)
    weights = torch.stack(list(map(Tokens.pool, tokens, classes)))
    evidence, losses = fit_prototypes(
        torch.stack([*components]), weights, tokens[0].counts, steps, config, seed
    )
    return [(own, {k: x[i] for k, x in losses.items()}) for i, own in enumerate(evidence)]


def fit_prototypes(
    components: Tensor,
    weights: Tensor,
    token_counts: Sequence[int],
    steps: int,
    config: Config,
    seed: int,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Fit a background and a foreground prototype to each image of a batch.

    Args:
        components: (B, N, C) principal components of the tokens.
        weights: (B, N, 2) weight of each token in each class.
        token_counts: Splits the N tokens into the two views whose prototypes are fused.

    Returns:
        The prototypes' (B, N, 1) logits, and each loss term at each step, (B, steps).
    """
    features = F.normalize(F.pad(components, (0, 1), value=_CONSTANT), dim=2)
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-6) ** _BALANCE
    channel_count = features.shape[2]
    # Scaled to unit variance, which is what the fusion's prior and noise are made for.
    maps = (x.mT[..., None] for x in (math.sqrt(channel_count) * features, weights))
    views = [*zip(*(x.split(list(token_counts), dim=2) for x in maps), strict=True)]

    fusion = _new_fusion(channel_count, seed, features.device) if config.variational else None
    graphs = shared_graphs(features.device, config.cuda_graphs)
    graphs.generator.manual_seed(seed)
    job = fusion, steps, config.prototype_rate
    fused, losses = graphs.wrap(job, partial(_fit, *job, graphs.generator))(views)
    cosines = prototypes.similarity(prototypes.unit_pixels(features.mT), fused)
    return cosines.diff(dim=1).mT / _TEMPERATURE, losses


def compute_principal_components(features: Tensor) -> Tensor:
    """Project (..., N, C) tokens on the few directions in which they differ most.

    More directions would fit any label. Subspace iteration finds them, because `eigh` synchronizes
    with a GPU and may swap two directions at a rounding error.
    """
    covariance = features.mT @ features / features.shape[-2]
    directions = torch.eye(features.shape[-1], device=features.device)[:, :_COMPONENT_COUNT]
    for _ in range(_POWER_STEPS):
        # The shift keeps the directions apart where the tokens span fewer.
        directions = covariance @ directions + _POWER_SHIFT * directions
        factor = torch.linalg.cholesky_ex(directions.mT @ directions, upper=True).L
        directions = torch.linalg.solve_triangular(factor, directions, upper=True, left=False)
    return features @ directions


@functools.lru_cache(maxsize=8)
def _new_fusion(channels: int, seed: int, device: torch.device) -> VariationalFusion:
    """From the same random start on every device. Only copies of it learn."""
    with forked(device), torch.device("cpu"):
        reseed(device, seed)
        return VariationalFusion(channels).to(device)


def _copies(start: VariationalFusion, count: int) -> tuple[Fusion, list[Tensor]]:
    """A fusion for each of so many photos, called as one, and all their parameters."""
    if count == 1:
        return (fusion := copy.deepcopy(start)), [*fusion.parameters()]
    stacked = torch.func.stack_module_state([start] * count)[0]

    def fuse(views: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor]:
        one = partial(torch.func.functional_call, start, kwargs={"generator": generator})
        # Every photo meets the noise that it would meet alone.
        return torch.vmap(one, in_dims=(0, 1), randomness="same")(stacked, views)

    return fuse, [*stacked.values()]


def _fit(
    start: VariationalFusion | None,
    steps: int,
    rate: float,
    generator: Generator,
    views: list[Weighted],
) -> tuple[Tensor, dict[str, Tensor]]:
    """The fused (B, 2, C) prototypes after the steps, and each term's (B, steps) losses."""
    consistency = prototypes.Consistency(views, _TEMPERATURE)
    centres = nn.Parameter(consistency.centres)
    fusion, parameters = _copies(start, centres.shape[1]) if start else (None, [])
    groups: list[dict[str, Any]] = [{"params": [centres]}, {"params": parameters}]
    optimiser = torch.optim.Adam(groups, betas=_BETAS, fused=True, capturable=centres.is_cuda)
    # Each view counts by its confident pixels.
    whole, closer = (weights.sum((1, 2, 3)) for _, weights in views)
    factors = {"kl": torch.full_like(whole, _KL_WEIGHT)} if fusion else {}
    factors |= {"prototype": whole / (whole + closer), "prototype_rec": closer / (whole + closer)}
    stacked_factors, history = torch.stack([*factors.values()]), []
    for step in range(steps):
        for group, share in zip(optimiser.param_groups, (1, _FUSION_RATE_FACTOR), strict=True):
            group["lr"] = share * rate * (1 - step / steps)
        with torch.enable_grad():
            terms = consistency(centres, fusion, generator)
            weighted = stacked_factors * torch.stack([terms[name] for name in factors])
            optimiser.zero_grad()
            weighted.sum().backward()
        optimiser.step()
        history.append(weighted.detach())
    losses = zip(factors, torch.stack(history, dim=2), strict=True) if history else ()
    fused = fusion(centres, None)[0] if fusion else centres.mean(0)
    return fused, {f"photo_{name}": term for name, term in losses}


def calibrate_view(
    levels: Tensor, logits: Tensor, steps: int, config: Config, seed: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """`fit_prototypes` for (B, N, L, C) tokens, labeled by the (B, 1, S, S) logits of their view.

    The even and the odd tokens serve as the two views whose prototypes are fused.
    """
    features = F.normalize(levels[:, :, -1] - levels[:, :, -1].mean(1, keepdim=True), dim=2)
    token_count = features.shape[1]
    cell_logits = F.avg_pool2d(logits, PIXELS_PER_TOKEN // CELLS_PER_TOKEN)
    classes = prototypes.class_weights(
        cell_logits, config.edge_weight if config.confidence else None
    )
    weights = flatten_tokens(F.avg_pool2d(classes, CELLS_PER_TOKEN))
    order = (torch.arange(token_count, device=levels.device) % 2).argsort(stable=True)
    token_counts = token_count - token_count // 2, token_count // 2
    components = compute_principal_components(features)
    evidence, losses = fit_prototypes(
        components[:, order], weights[:, order], token_counts, steps, config, seed
    )
    return evidence[:, order.argsort()], losses
