"""Prototype consistency calibration (PCC, Eq. 13-24)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from camotta.config import Config
from camotta.hosts.host import HostError
from camotta.hosts.wiring import Pass

_EPSILON = 1e-6

# A (B, C, H, W) feature map, and the (B, 2, H, W) weights of its pixels in each class.
Weighted = tuple[Tensor, Tensor]
# As `VariationalFusion` is called.
Fusion = Callable[[Tensor, Generator | None], tuple[Tensor, Tensor]]


class View(NamedTuple):
    """The host's last feature map on one view, and the logits that label it."""

    feature: Tensor
    logits: Tensor

    @classmethod
    def of(cls, seen: Pass) -> "View":
        if seen.feature is None:
            raise HostError(
                "The model has no last feature, or did not run the module that gave it before. "
                "Name one that it always runs with host=Host(feature=...)."
            )
        return cls(seen.feature, seen.logits)


def entropy(logits: Tensor) -> Tensor:
    """The binary entropy, in a form that stays finite for any logit."""
    return F.softplus(logits) - logits * logits.sigmoid()


def confidence(logits: Tensor, edge_weight: float) -> Tensor:
    """Eq. 13-14: one minus the edge-weighted entropy over its greatest possible value."""
    inside = (logits > 0).to(logits.dtype)
    edge = F.max_pool2d(inside, 3, 1, 1) + F.max_pool2d(-inside, 3, 1, 1)
    weighted = (1 + edge_weight * edge) * entropy(logits)
    return (1 - weighted / ((1 + edge_weight) * math.log(2))).clamp(0, 1)


def prototypes(feature: Tensor, weights: Tensor) -> Tensor:
    """Eq. 15-16: the (B, 2, C) means of a feature map under (B, 2, H, W) class weights."""
    sums = torch.einsum("bchw,bmhw->bmc", feature, weights)
    return sums / weights.sum((2, 3))[..., None].clamp_min(_EPSILON)


def unit_pixels(feature: Tensor) -> Tensor:
    """From a (B, C, H, W) map to (B, C, H * W) pixels of length 1."""
    return F.normalize(feature, dim=1, eps=_EPSILON).flatten(2)


def similarity(pixels: Tensor, centres: Tensor) -> Tensor:
    """Eq. 23: the (B, 2, N) cosines between `unit_pixels` and each prototype."""
    return F.normalize(centres, dim=2, eps=_EPSILON).bmm(pixels)


def _mlp(inputs: int, outputs: int) -> nn.Module:
    """Starts at zero, so that an untrained fusion is the plain average."""
    last = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(nn.Linear(inputs, inputs), nn.GELU(), last)


class VariationalFusion(nn.Module):
    """Eq. 17-22: merge the prototypes of the two views by their uncertainty."""

    # Unit noise would swamp the prototypes before any step has been taken.
    INITIAL_LOG_VARIANCE = -4.0

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mean = _mlp(channels, channels)
        self.log_variance = _mlp(channels, channels)
        self.weight_log_variance = _mlp(channels, 1)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, views: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor]:
        """From (2, B, 2, C) prototypes to the fused (B, 2, C) and their (B, 2) divergence.

        With no `generator`, the latents are their means.
        """
        latent = mean = views + self.mean(views)
        log_variance = self.INITIAL_LOG_VARIANCE + self.log_variance(views)
        if generator is not None:
            noise = torch.randn(views.shape, generator=generator, device=generator.device)
            latent = mean + noise.to(views) * (log_variance / 2).exp()
        shares = (-self.temperature * self.weight_log_variance(latent).exp()).softmax(0)
        divergence = (mean**2 + log_variance.exp() - log_variance - 1) / 2
        return (shares * latent).sum(0), divergence.mean(-1).sum(0)


def class_weights(logits: Tensor, edge_weight: float | None) -> Tensor:
    """The (B, 2, H, W) indicators of Eq. 15, or with an `edge_weight` those of Eq. 16."""
    classes = torch.cat([logits <= 0, logits > 0], dim=1).float()
    return classes if edge_weight is None else classes * confidence(logits, edge_weight)


def view_prototypes(views: Sequence[Weighted]) -> tuple[Tensor, Tensor]:
    """Both views' (2, B, 2, C) prototypes, and which of the (B, 2) classes either view has."""
    centres = torch.stack([prototypes(*view) for view in views])
    # A class that one view lacks borrows the other's prototype; one that both lack counts nowhere.
    present = torch.stack([weights.sum((2, 3)) > 0 for _, weights in views])
    return torch.where(present[..., None], centres, centres.flip(0)), present.any(0).float()


class Consistency:
    """L_KL, L_pro and L_pro(rec) (Eq. 22 and 24) for two views, of whatever prototypes it is given.

    Attributes:
        centres: The views' own (2, B, 2, C) prototypes.
    """

    def __init__(self, views: Sequence[Weighted], temperature: float) -> None:
        self.centres, self._known = view_prototypes(views)
        self._temperature = temperature
        self._pixels = torch.cat([unit_pixels(feature) for feature, _ in views], dim=2)
        self._counts = [weights[0, 0].numel() for _, weights in views]
        totals = (weights.sum((1, 2, 3), keepdim=True).clamp_min(_EPSILON) for _, weights in views)
        shares = [(w / total).flatten(2) for (_, w), total in zip(views, totals, strict=True)]
        contested = self._known.prod(1).view(-1, 1, 1)
        self._factors = -contested * torch.cat(shares, dim=2)

    def __call__(
        self, centres: Tensor, fusion: Fusion | None, generator: Generator
    ) -> dict[str, Tensor]:
        """Each term for each image, (B,). With no `fusion`, the prototypes are averaged."""
        losses = {}
        if fusion is None:
            fused = centres.mean(0)
        else:
            fused, divergence = fusion(centres, generator)
            losses["kl"] = (divergence * self._known).mean(1)
        log_probability = (similarity(self._pixels, fused) / self._temperature).log_softmax(1)
        original, rebuilt = (self._factors * log_probability).split(self._counts, dim=2)
        return losses | {"prototype": original.sum((1, 2)), "prototype_rec": rebuilt.sum((1, 2))}


def calibration_losses(
    original: View,
    rebuilt: View,
    fusion: VariationalFusion | None,
    config: Config,
    generator: Generator,
) -> dict[str, Tensor]:
    """`Consistency` on the host's own features. No gradient passes through the labels."""
    size, views = original.feature.shape[-2:], []
    for view, weighed in ((original, False), (rebuilt, config.confidence)):
        logits = F.interpolate(view.logits.detach(), size, mode="bilinear")
        weights = class_weights(logits, config.edge_weight if weighed else None)
        views.append((view.feature.float(), weights))
    consistency = Consistency(views, config.temperature)
    terms = consistency(consistency.centres, fusion if config.variational else None, generator)
    return {name: term.mean() for name, term in terms.items()}
