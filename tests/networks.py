"""A small detector, and what the tests need to watch it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from camotta.hosts.normalisation import IMAGENET

to_input = IMAGENET.apply
needs_cuda = pytest.mark.cuda


def block(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def resize(x, like):
    return F.interpolate(x, like.shape[-2:], mode="bilinear")


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([block(3, 8, 2), block(8, 12, 2), block(12, 16, 2)])
        self.dropout = nn.Dropout(0.1)
        self.decoder = block(12 + 16, 10)
        self.head = nn.Conv2d(10, 1, 1)

    def decode(self, image):
        middle = self.stages[1](self.stages[0](image))
        deep = self.dropout(self.stages[2](middle))
        return self.decoder(torch.cat([middle, resize(deep, middle)], dim=1))

    def forward(self, image):
        return resize(self.head(self.decode(image)), image)


class Wrapped(nn.Module):
    """A model whose output goes through `finish`."""

    def __init__(self, inner, finish):
        super().__init__()
        self.inner, self.finish = inner, finish

    def forward(self, image, **inputs):
        return self.finish(self.inner(image), **inputs)


def student_of(adapter):
    (student,) = adapter._kept._students.values.values()
    return student


def snapshot(model):
    """Everything that promise 1 covers, in a form that `==` compares."""

    def raw(tensor):
        return None if tensor is None else tensor.detach().cpu().double().numpy().tobytes()

    return {
        "parameters": [
            (name, id(p), p.dtype, p.stride(), raw(p), p.requires_grad, raw(p.grad))
            for name, p in model.named_parameters()
        ],
        "buffers": [(name, raw(b)) for name, b in model.named_buffers()],
        "modules": [
            (m.training, sorted(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks))
            for m in model.modules()
        ],
        "rng": raw(torch.get_rng_state()),
        "settings": (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_cache_enabled(),
            torch.get_autocast_dtype("cpu"),
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.benchmark,
        ),
    }


class Pooling(nn.Module):
    """`Tiny` with the padded average pooling of a Res2Net."""

    def __init__(self, tiny):
        super().__init__()
        self.tiny = tiny

    def forward(self, image):
        return resize(self.tiny.head(F.avg_pool2d(self.tiny.decode(image), 3, 1, 1)), image)
