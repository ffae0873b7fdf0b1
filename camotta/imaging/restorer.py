"""The network behind HRR, which returns a clean image from a degraded or masked one."""

import functools
from importlib.resources import files
from typing import NamedTuple, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from camotta.imaging.overlays import detect_overlays, find_scene_box
from camotta.imaging.spectrum import SpectrumReader, apply_gain, power_spectrum
from camotta.imaging.tone import repair_tone

WIDTHS = (32, 64, 128)
_STRIDE = 8
# The weights from which the fits of camotta 0.1 and 0.2 count.
FIRST = "hrr-1"


def shipped(name: str) -> dict[str, Tensor]:
    return safetensors.torch.load(
        (files("camotta") / "weights" / f"{name}.safetensors").read_bytes()
    )


class RestorerInput(NamedTuple):
    """The image after tone repair, the same after the linear filter, and the faults' severity."""

    toned: Tensor
    filtered: Tensor
    severity: Tensor

    def corner(self, side: int) -> "RestorerInput":
        toned, filtered = (image[..., :side, :side] for image in (self.toned, self.filtered))
        return RestorerInput(toned, filtered, self.severity)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x).relu_())


class Reconstructor(nn.Module):
    """A linear filter, and a U-Net that finishes its work. Images are RGB in [0, 1]."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = WIDTHS
        self.reader = SpectrumReader().requires_grad_(False)
        self.stem = nn.Conv2d(6 * 4, fine, 3, padding=1)
        self.conditioning = nn.Linear(2, fine)
        self.encoder = nn.ModuleList(
            [
                _Residual(fine),
                nn.Sequential(nn.Conv2d(fine, middle, 2, 2), _Residual(middle)),
                nn.Sequential(
                    nn.Conv2d(middle, coarse, 2, 2), _Residual(coarse), _Residual(coarse)
                ),
            ]
        )
        self.widen = nn.ModuleList(
            [nn.ConvTranspose2d(coarse, middle, 2, 2), nn.ConvTranspose2d(middle, fine, 2, 2)]
        )
        self.decoder = nn.ModuleList([_Residual(middle), _Residual(fine)])
        self.head = nn.Conv2d(fine, 3 * 4, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    @classmethod
    def pretrained(cls, name: str = "hrr") -> Self:
        """The network that `recipes/pretrain_hrr.py` trained."""
        network = cls()
        network.load_state_dict(shipped(name))
        return network

    @staticmethod
    @functools.cache
    def shared(device: torch.device) -> "Reconstructor":
        """The same, for callers that never change it."""
        # With no memory behind them, the layers draw none of the caller's random numbers.
        with torch.device("meta"):
            network = Reconstructor()
        network.to_empty(device=device).load_state_dict(shipped("hrr"))
        return network.requires_grad_(False)

    @torch.no_grad()
    def prepare(self, images: Tensor) -> RestorerInput:
        """Repair the tone, then estimate the severity and apply the best linear filter."""
        with torch.autocast(images.device.type, enabled=False):
            overlays = detect_overlays(images)
            toned = repair_tone(images, overlays.scene)
            return self.filtered(toned, power_spectrum(toned, overlays))

    def filtered(self, toned: Tensor, power: Tensor) -> RestorerInput:
        """The same, where a diagnosis has done the first half."""
        gain, severity = self.reader(power)
        # Sharpening a bar's edge would ring far into the scene.
        box = find_scene_box(toned)
        filtered = apply_gain(box.reflect_scene(toned), gain)
        return RestorerInput(toned, torch.where(box.to_mask(toned), filtered, toned), severity)

    def forward(self, inputs: RestorerInput) -> tuple[Tensor, Tensor]:
        """The image I_rec, and the X_rec that TAG reads, at an eighth of the size."""
        toned, filtered, severity = inputs
        height, width = toned.shape[-2:]
        x = 4 * torch.cat([filtered - 0.5, toned - filtered], dim=1)
        x = F.pad(x, (0, -width % _STRIDE, 0, -height % _STRIDE), mode="replicate")
        x = self.stem(F.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last))
        x = x + self.conditioning(severity)[..., None, None]
        levels = []
        for stage in self.encoder:
            levels.append(x := stage(x))
        for widen, stage, skip in zip(self.widen, self.decoder, levels[-2::-1], strict=True):
            x = stage(widen(x) + skip)
        correction = F.pixel_shuffle(self.head(x), 2)[..., :height, :width]
        return filtered + correction.float() / 4, levels[-1]
