"""Simpler ways to adapt, from other papers. Each is also an example of a `Method`."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, override

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from camotta.config import Config
from camotta.engine.sample import Example, Sample
from camotta.engine.student import Student
from camotta.engine.trainer import Groups, Losses
from camotta.hcl.masking import mask_patches
from camotta.hcl.prototypes import View, entropy
from camotta.imaging.corruptions import noise
from camotta.imaging.filters import area_means
from camotta.imaging.pictures import Picture
from camotta.imaging.windows import Window
from camotta.methods.base import Method
from camotta.methods.views import average_views


class Stepless(Method):
    """Changes only how the model is asked."""

    settings = Method.settings - {"parameters", "learning_rate", "decay"}

    @override
    def steps(self, student: Student, sample: Sample, iters: int) -> int:
        return 0

    @override
    def losses(self, student: Student, example: Example) -> Losses:
        return {}


@dataclass
class FlipAndScale(Stepless):
    """Average over the image and its mirror, whole and enlarged about the centre."""

    @override
    def logits(self, student: Student, sample: Sample) -> Tensor:
        def centre(*_: object) -> list[tuple[Window, float]]:
            rows, columns = (slice(side // 10, side + -side // 10) for side in student.size)
            return [(Window(student.size, rows, columns, flip), 1) for flip in (False, True)]

        return average_views(student, [sample], [Picture(sample.pixels)], [None], True, centre)[0]


@dataclass
class StatisticMixing(Stepless):
    """Blend a share of the image's own statistics into each BatchNorm (Schneider et al., 2020)."""

    share: float = 0.1

    @override
    def logits(self, student: Student, sample: Sample) -> Tensor:
        def mix(layer: Any, args: tuple[Tensor], _: Tensor) -> Tensor:
            variance, mean = torch.var_mean(args[0].float(), (0, 2, 3), correction=0)
            mean = layer.running_mean.lerp(mean, self.share)
            variance = layer.running_var.lerp(variance, self.share)
            return F.batch_norm(args[0], mean, variance, layer.weight, layer.bias, eps=layer.eps)

        with ExitStack() as hooks:
            for layer in student.model.modules():
                if type(layer) is nn.BatchNorm2d and layer.track_running_stats:
                    hooks.enter_context(layer.register_forward_hook(mix))
            return student(sample.pixels).logits


@dataclass
class Tent(Method):
    """Minimise the mask's entropy over the norm layers (Wang et al., ICLR 2021).

    BatchNorm keeps its stored statistics: those of one image do far more harm.
    """

    rate: float = 1e-5

    config = Config(decay=False)
    settings = Method.settings - {"learning_rate"}
    static = True

    @override
    def parameter_groups(self, student: Student, examples: Iterator[Example]) -> Groups:
        plain_adam = {"lr": self.rate, "betas": (0.9, 0.999), "weight_decay": 0}
        return [{"params": list(student.parameters.values()), **plain_adam}]

    @override
    def losses(self, student: Student, example: Example) -> Losses:
        return {"entropy": entropy(student(example.image).logits).mean()}


@dataclass
class MEMO(Tent):
    """Minimise the entropy of the mean mask over augmented copies (Zhang et al., NeurIPS 2022).

    The augmentations change only colours, so that the copies' masks and prompts line up.
    """

    copies: int = 4

    static = True

    @override
    def losses(self, student: Student, example: Example) -> Losses:
        image, generator = example.image, student.generator
        draws = torch.randn(self.copies, 2, generator=generator, device=generator.device).to(image)
        views = [
            noise(image.mean().lerp(image ** gamma.exp(), contrast.exp()), 0.02, generator)
            for gamma, contrast in 0.25 * draws
        ]
        passes = student.together([view.clamp(0, 1) for view in views])
        mean = torch.stack([each.logits.sigmoid() for each in passes]).mean(0)
        return {"entropy": entropy(mean.logit(1e-6)).mean()}


@dataclass
class SAR(Tent):
    """Minimise reliable pixels' entropy at the sharpest point nearby (Niu et al., ICLR 2023).

    Its recovery from collapse is the one that every method has.
    """

    radius: float = 0.05
    #: In nats: .4 of the greatest entropy of two classes.
    margin: float = 0.277

    static = True

    @override
    def losses(self, student: Student, example: Example) -> Losses:
        parameters, here = list(student.parameters.values()), student.state()

        def slope() -> tuple[Tensor, tuple[Tensor, ...]]:
            entropies = entropy(student(example.image).logits)
            reliable = entropies < self.margin
            loss = (entropies * reliable).sum() / reliable.sum().clamp_min(1)
            return loss.detach(), torch.autograd.grad(loss, parameters, materialize_grads=True)

        ascent = slope()[1]
        scale = self.radius / (torch.stack([each.norm() for each in ascent]).norm() + 1e-12)
        with torch.no_grad():
            torch._foreach_add_([*parameters], [scale * each for each in ascent])
        loss, gradients = slope()
        with torch.no_grad():
            student.load(here)
        # This is 0, and hands the gradient from there to the parameters here.
        moves = (((p - p.detach()) * g).sum() for p, g in zip(parameters, gradients, strict=True))
        return {"entropy": sum(moves, loss)}


@dataclass
class MaskedReconstruction(Tent):
    """Rebuild the image from the model's features of a masked copy (TTT-MIM; Mansour et al., 2024).

    The model was trained with no such head, so each step solves for the best linear one. That way
    the gradient is the model's from the first step on.
    """

    rate: float = 1e-4

    settings = Tent.settings | {"mask_pattern", "patch_size", "spatial_ratio"}
    static = True

    @override
    def losses(self, student: Student, example: Example) -> Losses:
        masked = mask_patches(example.image, student.config, student.generator)
        feature = View.of(student(masked)).feature.float()
        pixels = area_means(example.image, feature.shape[-2:])
        target, tokens = (rearrange(x, "1 c h w -> (h w) c") for x in (pixels, feature))
        tokens = F.pad(tokens, (0, 1), value=1)
        with torch.no_grad():
            gram = tokens.T @ tokens
            gram.diagonal().add_(1e-3 * gram.diagonal().mean())
            head = torch.linalg.solve_ex(gram, tokens.T @ target).result
        return {"reconstruction": F.mse_loss(tokens @ head, target)}
