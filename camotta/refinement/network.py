"""The learned refiner's network: TAG and PCC on DINOv2 tokens, and a boundary decoder on pixels.

Shapes use B for the batch, N = G * G for the tokens of a view, and S = 16 * G for its side.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from camotta.imaging.filters import box_blur, resize
from camotta.refinement.domain import DomainDetector
from camotta.refinement.guide import CHANNEL_COUNT, LEVEL_BLOCKS, PATCH
from camotta.refinement.types import MAX_LOGIT

PIXELS_PER_TOKEN = 16
# The token stage predicts this many cells a side for each token.
CELLS_PER_TOKEN = 4
TOKEN_WIDTH = 128
_HEAD_COUNT = 2
_ATTENTION_WIDTH = 64
_CELL_WIDTH = 16
_LEVEL_COUNT = len(LEVEL_BLOCKS)


def resize_for_encoder(images: Tensor) -> Tensor:
    """Resize (B, 3, S, S) views so that the encoder gives one token for each 16 x 16 pixels."""
    size = [side // PIXELS_PER_TOKEN * PATCH for side in images.shape[-2:]]
    return F.interpolate(images, size, mode="bicubic").clamp(0, 1)


def arrange_tokens(tokens: Tensor, cells_per_token: int = 1) -> Tensor:
    """From (B, N, k * k * C) tokens to a (B, C, k * G, k * G) map in channels-last layout."""
    sizes = {"h": math.isqrt(tokens.shape[1]), "i": cells_per_token, "j": cells_per_token}
    return rearrange(tokens, "b (h w) (i j c) -> b (h i) (w j) c", **sizes).permute(0, 3, 1, 2)


def flatten_tokens(maps: Tensor, cells_per_token: int = 1) -> Tensor:
    """The inverse of `arrange_tokens`."""
    sizes = {"i": cells_per_token, "j": cells_per_token}
    return rearrange(maps, "b c (h i) (w j) -> b (h w) (i j c)", **sizes)


def _build_convolution(
    in_channels: int, out_channels: int, size: int = 3, stride: int = 1
) -> nn.Module:
    padding = (size - stride + 1) // 2
    convolution = nn.Conv2d(in_channels, out_channels, size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _encode_logits(logits: Tensor) -> Tensor:
    """Two input channels in [-1, 1]: one resolves the tails, and one the decision boundary."""
    return torch.cat([(logits / MAX_LOGIT).clamp(-1, 1), (logits / 2).tanh()], dim=1)


def _concatenate(*maps: Tensor) -> Tensor:
    """Concatenate channels in channels-last layout, which `torch.cat` drops for mixed inputs."""
    return torch.cat([x.permute(0, 2, 3, 1) for x in maps], dim=3).permute(0, 3, 1, 2)


class TokenOutput(NamedTuple):
    """What the token stage passes to the boundary decoder.

    Attributes:
        logits: (B, 1, 4G, 4G).
        cells: (B, C, 4G, 4G) features of the mask stream.
        details: (B, C, 4G, 4G) features of the encoder alone.
        stream: (B, N, C) tokens after the last block.
        early_logits: (B, 1, 4G, 4G) logits from which the prototypes were recomputed.
    """

    logits: Tensor
    cells: Tensor
    details: Tensor
    stream: Tensor
    early_logits: Tensor


class AffinityBlock(nn.Module):
    """TAG: attention whose affinities come from the encoder, and whose values from the mask."""

    def __init__(self) -> None:
        super().__init__()
        width = TOKEN_WIDTH
        self.norm = nn.LayerNorm(width)
        self.shared_key = nn.Linear(CHANNEL_COUNT, _ATTENTION_WIDTH, bias=False)
        self.query_value = nn.Linear(width, 2 * _ATTENTION_WIDTH)
        self.log_scale = nn.Parameter(torch.linspace(2, 3, _HEAD_COUNT))
        self.output = nn.Linear(_ATTENTION_WIDTH, width)
        self.local = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, stream: Tensor, features: Tensor, use_affinity: bool) -> Tensor:
        if use_affinity:
            key = self.shared_key(features)
            offset, value = self.query_value(self.norm(stream)).chunk(2, dim=2)
            query, key, value = (
                rearrange(x, "b n (h c) -> b h n c", h=_HEAD_COUNT)
                for x in (key + 0.3 * offset, key, value)
            )
            query = F.normalize(query, dim=3) * self.log_scale.exp().view(-1, 1, 1)
            query, key = query.to(value.dtype), F.normalize(key, dim=3).to(value.dtype)
            attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
            stream = stream + self.output(rearrange(attended, "b h n c -> b n (h c)"))
        stream = stream + flatten_tokens(self.local(arrange_tokens(stream)))
        return stream + self.mlp(stream)


def compute_prototype_cosines(unit_levels: Tensor, logits: Tensor) -> Tensor:
    """PCC: the (B, N, 2L) cosines of (B, L, N, C) tokens to confidence-weighted prototypes."""
    probability = flatten_tokens(F.avg_pool2d(logits.sigmoid(), CELLS_PER_TOKEN))
    confidence = (2 * probability - 1).square() + 0.05
    weights = confidence * torch.cat([probability, 1 - probability], dim=2)
    prototypes = F.normalize(weights.mT[:, None] @ unit_levels, dim=3)
    return 3 * rearrange(unit_levels @ prototypes.mT, "b l n k -> b n (l k)")


class TokenStage(nn.Module):
    """Propagates the detector's mask along the affinities of the encoder's tokens."""

    def __init__(self) -> None:
        super().__init__()
        width, cell_count = TOKEN_WIDTH, CELLS_PER_TOKEN**2
        self.projection = nn.Linear(_LEVEL_COUNT * CHANNEL_COUNT, width)
        self.detail_projection = nn.Linear(2 * CHANNEL_COUNT, cell_count * _CELL_WIDTH)
        self.mask_embedding = nn.Linear(2 * cell_count + 2 * _LEVEL_COUNT + 3, width)
        self.blocks = nn.ModuleList(AffinityBlock() for _ in LEVEL_BLOCKS)
        self.early_head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, cell_count))
        self.recalibration = nn.Linear(2 * _LEVEL_COUNT + cell_count, width)
        self.context = nn.Sequential(
            nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, width)
        )
        self.expansion = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, cell_count * (_CELL_WIDTH + 2))
        )

    def forward(
        self,
        levels: Tensor,
        base_logits: Tensor,
        prototype_logits: Tensor,
        semantic_weight: Tensor,
        use_affinity: bool = True,
    ) -> TokenOutput:
        """Run the stage on one view of each image.

        Args:
            levels: (B, N, L, C) tokens from `Guide.extract_levels`.
            base_logits: (B, 1, S, S) logits of the detector.
            prototype_logits: (B, N, 1) logits of the prototypes that were fitted to the view.
            semantic_weight: (B, 1, 1) in [0, 1]. At 0 the tokens act only through affinities and
                cosines, so the output cannot depend on what animals look like.
        """
        base_logits = F.avg_pool2d(base_logits, PIXELS_PER_TOKEN // CELLS_PER_TOKEN)
        centered = (levels - levels.mean(1, keepdim=True)).transpose(1, 2).contiguous()
        unit_levels = F.normalize(centered, dim=3)
        mask_inputs = [
            flatten_tokens(_encode_logits(base_logits), CELLS_PER_TOKEN),
            compute_prototype_cosines(unit_levels, base_logits),
            prototype_logits / 4,
            prototype_logits.tanh(),
            semantic_weight.expand_as(prototype_logits),
        ]
        stream = 2 * self.mask_embedding(torch.cat(mask_inputs, dim=2))
        stream = stream + semantic_weight * self.projection(levels.flatten(2))
        deep_first = list(zip(self.blocks, centered.unbind(1)[::-1], strict=True))
        for block, features in deep_first[:2]:
            stream = block(stream, features, use_affinity)

        early_logits = arrange_tokens(self.early_head(stream), CELLS_PER_TOKEN) + 0.3 * base_logits
        cosines = compute_prototype_cosines(unit_levels, early_logits.detach())
        early_mask = flatten_tokens((early_logits / 2).tanh(), CELLS_PER_TOKEN)
        stream = stream + self.recalibration(torch.cat([cosines, early_mask], dim=2))
        stream = stream + self.context(self._pool_object(stream, base_logits))
        for block, features in deep_first[2:]:
            stream = block(stream, features, use_affinity)

        expanded = arrange_tokens(self.expansion(stream), CELLS_PER_TOKEN)
        own_logits, gate, cells = expanded.split([1, 1, _CELL_WIDTH], dim=1)
        # The gate is the learned, local weight of the detector's opinion.
        logits = 2 * own_logits + gate.sigmoid() * base_logits
        details = self.detail_projection(torch.cat([centered[:, 0], centered[:, 1]], dim=2))
        details = arrange_tokens(details, CELLS_PER_TOKEN)
        return TokenOutput(logits.float(), cells, details, stream, early_logits.float())

    @staticmethod
    def _pool_object(stream: Tensor, base_logits: Tensor) -> Tensor:
        """(B, 1, 2C) means over the detector's foreground and over its boundary."""
        probability = flatten_tokens(F.avg_pool2d(base_logits.sigmoid(), CELLS_PER_TOKEN))
        weights = torch.cat([probability, probability * (1 - probability)], dim=2)
        weights = weights / (weights.sum(1, keepdim=True) + 0.1)
        return (weights.mT @ F.layer_norm(stream, (TOKEN_WIDTH,))).flatten(1)[:, None]


def compare_local_prototypes(features: Tensor, logits: Tensor) -> Tensor:
    """For each channel, how much closer a pixel is to the nearby foreground than background.

    `features` is (B, C, H, W), and `logits` (B, 1, h, w) with h dividing H. The prototypes are
    means over the 3 x 3 tokens around each pixel.
    """
    probability = resize(logits.detach(), features.shape[-2:]).sigmoid().to(features.dtype)
    token_side = CELLS_PER_TOKEN * features.shape[-1] // logits.shape[-1]
    total, foreground, area = (
        box_blur(F.avg_pool2d(x, token_side), 1)
        for x in (features, features * probability, probability)
    )
    inside = (foreground + 0.02 * total) / (area + 0.02)
    outside = (1.02 * total - foreground) / (1.02 - area)
    slope = inside - outside
    terms = _concatenate(slope, slope * (inside + outside) / 2)
    slope, offset = resize(terms, features.shape[-2:]).chunk(2, dim=1)
    return features * slope - offset


class BoundaryDecoder(nn.Module):
    """Moves the token stage's boundary onto the image's edges, at the view's full resolution."""

    def __init__(self) -> None:
        super().__init__()
        fine, coarse = 16, 48
        self.fine_encoder = _build_convolution(3, fine, 4, stride=2)
        self.coarse_encoder = nn.Sequential(
            _build_convolution(fine, 32, 4, stride=2), _build_convolution(32, 32)
        )
        self.embedding = nn.Conv2d(32, _CELL_WIDTH, 1)
        self.coarse_decoder = nn.Sequential(
            _build_convolution(32 + 2 * _CELL_WIDTH + 4, coarse, 1),
            _build_convolution(coarse, coarse),
            _build_convolution(coarse, coarse),
            nn.Conv2d(coarse, 4 * (fine + 1), 1),
        )
        self.fine_decoder = nn.Sequential(
            _build_convolution(3 * fine + 8, fine, 1), _build_convolution(fine, fine)
        )
        self.head = nn.Conv2d(fine, 4, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    def forward(
        self, images: Tensor, base_logits: Tensor, logits: Tensor, cells: Tensor, details: Tensor
    ) -> Tensor:
        """(B, 1, S, S) logits. The last three arguments are the fields of `TokenOutput`."""
        fine = self.fine_encoder((4 * images - 2).contiguous(memory_format=torch.channels_last))
        coarse = self.coarse_encoder(fine)
        coarse_inputs = _concatenate(
            coarse,
            cells,
            compare_local_prototypes(self.embedding(coarse) + details, logits),
            _encode_logits(logits),
            _encode_logits(F.avg_pool2d(base_logits, PIXELS_PER_TOKEN // CELLS_PER_TOKEN)),
        )
        decoded = arrange_tokens(flatten_tokens(self.coarse_decoder(coarse_inputs)), 2)
        fine_inputs = _concatenate(
            fine,
            decoded[:, 1:],
            compare_local_prototypes(fine, logits),
            F.pixel_unshuffle(_encode_logits(base_logits), 2),
        )
        correction = F.pixel_shuffle(self.head(self.fine_decoder(fine_inputs)), 2)
        logits = resize(logits, decoded.shape[-2:]) + decoded[:, :1]
        return resize(logits.float(), images.shape[-2:]) + correction.float()


class RefinerNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_stage = TokenStage()
        self.decoder = BoundaryDecoder()
        self.domain_detector = DomainDetector()

    def forward(
        self,
        images: Tensor,
        levels: Tensor,
        base_logits: Tensor,
        prototype_logits: Tensor,
        semantic_weight: Tensor,
        use_affinity: bool = True,
    ) -> Tensor:
        """(B, 1, S, S) logits for (B, 3, S, S) views. `TokenStage` describes the other inputs."""
        base_logits = base_logits.clamp(-MAX_LOGIT, MAX_LOGIT)
        output = self.token_stage(
            levels, base_logits, prototype_logits, semantic_weight, use_affinity
        )
        return self.decoder(images, base_logits, output.logits, output.cells, output.details)
