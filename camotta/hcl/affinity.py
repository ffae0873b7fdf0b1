"""Task affinity guidance (TAG, Eq. 9-12): HRR's features steer one stage of the host."""

import math

import torch
from torch import Tensor, nn


class ChannelNonLocal(nn.Module):
    """Eq. 9: project (B, N, C) tokens to `width` channels and relate those to one another."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels, 3 * width)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        normalised = nn.functional.layer_norm(tokens, tokens.shape[-1:])
        query, key, value = self.project(normalised).chunk(3, dim=-1)
        # Cosines between channels do not grow with the number of pixels.
        query, key = (nn.functional.normalize(part, dim=1) for part in (query, key))
        return value, (query.mT @ key * math.sqrt(value.shape[-1])).softmax(-1)


def keep_top(weights: Tensor, share: float) -> Tensor:
    """Zero all but the largest `share` of each row."""
    values, indices = weights.topk(math.ceil(share * weights.shape[-1]), sorted=False)
    return torch.zeros_like(weights).scatter(-1, indices, values)


class AffinityGuidance(nn.Module):
    """Adds a correction to a stage's tokens. Its gate starts at zero, so it starts as identity."""

    def __init__(self, channels: int, guide_channels: int, width: int, top_k: float) -> None:
        super().__init__()
        self.top_k = top_k
        self.host = ChannelNonLocal(channels, width)
        self.guide = ChannelNonLocal(guide_channels, width)
        self.attention = nn.Linear(width, 3 * width)
        self.gate = nn.Parameter(torch.zeros(width, channels))

    def fuse(self, affinity: Tensor, guide_affinity: Tensor) -> Tensor:
        """Eq. 10-11: the rows of both maps attend to each other to weigh the two."""
        both = torch.cat([affinity, guide_affinity], dim=1)
        query, key, value = self.attention(both * both.shape[-1]).chunk(3, dim=-1)
        attended = (query @ key.mT / math.sqrt(both.shape[-1])).softmax(-1) @ value
        first, second = keep_top(attended.sigmoid(), self.top_k).chunk(2, dim=1)
        return first * affinity + second * guide_affinity

    def forward(self, tokens: Tensor, guide_tokens: Tensor) -> Tensor:
        value, affinity = self.host(tokens)
        # Several views of a batch may pass at once, one after the other.
        views = len(tokens) // len(guide_tokens)
        affinity = self.fuse(affinity, self.guide(guide_tokens)[1].repeat(views, 1, 1))
        # Hosts' activations differ in scale by orders of magnitude; one rate must suit them all.
        scale = tokens.detach().abs().mean((1, 2), keepdim=True)
        return tokens + (scale * (value @ (affinity.mT @ self.gate))).to(tokens.dtype)
