"""SFNet's decoder, Eq. 1-16 of "Boundary-Aware Camouflaged Object Detection via Spatial-Frequency
Domain Supervision". `docs/method.md` states how each equation is read."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Maps(NamedTuple):
    """Logits at the decoder's own sizes: f_out, f_r, E_d, and one for each coarser stage.

    Without DDBS and AGBG, `final` is f_r, and there is no `coarse` or `boundary`.
    """

    final: Tensor
    coarse: Tensor | None
    boundary: Tensor | None
    stages: list[Tensor]


def resize(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[-2:], mode="bilinear")


def _conv(
    inputs: int, outputs: int, kernel: int | tuple[int, int], dilation: int = 1
) -> nn.Sequential:
    sides = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = dilation * (sides[0] // 2), dilation * (sides[1] // 2)
    convolution = nn.Conv2d(inputs, outputs, sides, 1, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _head(width: int) -> nn.Module:
    """Eq. 9 and 16."""
    return nn.Sequential(_conv(width, width, 3), nn.ReLU(), nn.Conv2d(width, 1, 1))


class ReceptiveFieldBlock(nn.Module):
    """RFB (Liu et al., ECCV 2018): branches whose kernel and dilation grow together."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        narrow = width // 2
        self.branches = nn.ModuleList([_conv(inputs, narrow, 1)])
        for side in (3, 5, 7):
            self.branches.append(
                nn.Sequential(
                    _conv(inputs, narrow, 1),
                    nn.ReLU(),
                    _conv(narrow, narrow, (1, side)),
                    _conv(narrow, narrow, (side, 1)),
                    _conv(narrow, narrow, 3, dilation=side),
                )
            )
        self.merge = _conv(4 * narrow, width, 3)
        self.shortcut = _conv(inputs, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        merged = self.merge(torch.cat([branch(x) for branch in self.branches], dim=1))
        return F.relu(merged + self.shortcut(x))


class MultiScaleDynamicAttention(nn.Module):
    """MSDA, Eq. 1-7."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(nn.Conv2d(width, width, k, padding=k // 2) for k in (3, 5, 7))
        self.scale_weights = nn.Parameter(torch.ones(3))
        self.channel = nn.Sequential(
            nn.Conv2d(width, width // 4, 1), nn.ReLU(), nn.Conv2d(width // 4, width, 1)
        )
        self.detail = nn.Conv2d(width, 1, 3, padding=1)
        self.spatial = nn.Conv2d(3, 1, 7, padding=3)
        self.alpha = nn.Parameter(torch.tensor(0.5))

    def mix_scales(self, x: Tensor) -> Tensor:
        """Eq. 1. A weighted sum of convolutions is one convolution, with the summed kernel."""
        kernels, biases = [], []
        for weight, scale in zip(self.scale_weights, self.scales, strict=True):
            assert isinstance(scale, nn.Conv2d) and scale.bias is not None
            kernels.append(weight * F.pad(scale.weight, [(7 - scale.kernel_size[0]) // 2] * 4))
            biases.append(weight * scale.bias)
        return F.conv2d(x, torch.stack(kernels).sum(0), torch.stack(biases).sum(0), padding=3)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.mix_scales(x)
        low = mixed.mean((2, 3), keepdim=True)
        attended = mixed * self.channel(low).sigmoid()
        cues = attended.mean(1, True), attended.amax(1, True), self.detail(mixed - low)
        spatial = self.spatial(torch.cat(cues, dim=1)).sigmoid()
        return attended * (self.alpha + (1 - self.alpha) * spatial)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = _conv(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def enhanced_amplitude(feature: Tensor, enhancement: Tensor) -> Tensor:
    """M' of Eq. 10, in float32: half-precision FFTs take only powers of two."""
    amplitude = torch.fft.fft2(feature.float(), norm="ortho").abs()
    return amplitude * (1 + enhancement * (amplitude > amplitude.mean((2, 3), keepdim=True)))


def sobel_magnitude(x: Tensor) -> Tensor:
    """Eq. 11."""
    padded = F.pad(x, (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    # The root's slope is infinite at zero.
    return (across.square() + down.square() + 1e-6).sqrt()


class DualDomainBoundary(nn.Module):
    """DDBS, Eq. 10-13: returns f_e and E_d."""

    SCALES = (1, 0.5, 0.25)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enhancement = nn.Parameter(torch.tensor(0.5))
        self.fuse = nn.Sequential(_conv(len(self.SCALES) * width + 1, width, 3), nn.ReLU())
        self.head = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, feature: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        cues = [sobel_magnitude(coarse.float().sigmoid()).to(feature.dtype)]
        for scale in self.SCALES:
            size = [max(round(scale * side), 1) for side in feature.shape[-2:]]
            scaled = feature if scale == 1 else F.interpolate(feature, size, mode="bilinear")
            # The mean's amplitude grows with the map, and would drown every other cue.
            amplitude = enhanced_amplitude(scaled, self.enhancement).log1p()
            cues.append(resize(amplitude.to(feature.dtype), feature))
        boundary = self.fuse(torch.cat(cues, dim=1))
        return boundary, self.head(boundary)


class GatedBoundaryGuidance(nn.Module):
    """AGBG, Eq. 14-15: returns f_d."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.Conv2d(width, 1, 1))

    def forward(self, feature: Tensor, boundary: Tensor) -> Tensor:
        gate = self.gate(torch.cat([feature, boundary], dim=1)).sigmoid()
        return (gate * boundary).sigmoid() * feature + feature


class Decoder(nn.Module):
    def __init__(self, channels: list[int], width: int, attention: bool, boundary: bool) -> None:
        super().__init__()
        self.receptive = nn.ModuleList(ReceptiveFieldBlock(inputs, width) for inputs in channels)
        self.attention = nn.ModuleList(
            MultiScaleDynamicAttention(width) if attention else nn.Identity() for _ in channels
        )
        self.fusion = nn.ModuleList(
            nn.Sequential(_Residual(width), _Residual(width)) for _ in channels
        )
        self.stage_heads = nn.ModuleList(nn.Conv2d(width, 1, 1) for _ in channels[1:])
        self.coarse_head = _head(width)
        self.boundary = DualDomainBoundary(width) if boundary else None
        self.guidance = GatedBoundaryGuidance(width) if boundary else None
        self.head = _head(width) if boundary else None

    def forward(self, features: list[Tensor]) -> Maps:
        fused: list[Tensor] = []
        for level in reversed(range(len(features))):
            x = self.attention[level](self.receptive[level](features[level]))
            fused.append(self.fusion[level](x + resize(fused[-1], x) if fused else x))  # Eq. 8
        *deeper, feature = fused
        stages = [head(x) for head, x in zip(self.stage_heads, deeper, strict=True)]
        coarse = self.coarse_head(feature)
        if self.boundary is None or self.guidance is None or self.head is None:
            return Maps(coarse, None, None, stages)
        boundary, edges = self.boundary(feature, coarse)
        return Maps(self.head(self.guidance(feature, boundary)), coarse, edges, stages)
