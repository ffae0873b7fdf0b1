"""The models and the custom method that the files in `released/0.3.0` were written for."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import camotta

HOST = camotta.Host(size=32)
PRESET_HOST = replace(camotta.hosts.hitnet(), size=32)
# With a learning rate of 0, the restorer's offsets are zeros, which compress well.
CONFIG = camotta.Config(affinity_width=4, hrr_rate_factor=0, precision="float32")
JOINT_CONFIG = camotta.Config.paper(affinity_width=4, precision="float32")
RECIPE = camotta.Recipe(size=32, epochs=2, batch_size=2, learning_rate=1e-2, precision="float32")


def build_block(in_channels, out_channels, stride):
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1)
    return nn.Sequential(convolution, nn.GroupNorm(2, out_channels), nn.ReLU())


class FixedDetector(nn.Module):
    """Its weights are the same bits on every machine."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([build_block(3, 8, 2), build_block(8, 8, 2)])
        self.decoder = build_block(8, 6, 1)
        self.head = nn.Conv2d(6, 1, 1)
        self.side_head = nn.Conv2d(8, 1, 1)
        for parameter in self.parameters():
            parameter.data = (torch.arange(parameter.numel()) * 7 % 11 - 4).view_as(parameter) / 16
        self.eval()

    def encode(self, image):
        return self.stages[1](self.stages[0](image))

    def predict_logits(self, features):
        return F.interpolate(self.head(self.decoder(features)), scale_factor=4, mode="bilinear")

    def forward(self, image):
        return self.predict_logits(self.encode(image))


class SideHeadDetector(FixedDetector):
    """Its side head runs after the final head, and its output is discarded."""

    def forward(self, image):
        logits = self.predict_logits(features := self.encode(image))
        self.side_head(features)
        return logits


class HitNetStyleDetector(FixedDetector):
    """Returns what the `hitnet` preset's `forward` expects."""

    def forward(self, image):
        logits = super().forward(image)
        return [logits / 2], logits / 2


def predict_red_channel(photo, iters):
    """A custom method for `evaluate`."""
    return photo[None, :1] / 255
