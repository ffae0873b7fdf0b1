"""Let the rate find its level: a step should move every model's features about equally far."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from camotta.engine.sample import Example
from camotta.engine.student import Student
from camotta.hosts.wiring import Pass

# How far a first step at this rate moves the stages of a ResNet-18 or a ViT-S, which it suits.
_TRIAL_RATE, _USUAL_DISTANCE = 4e-3, 0.005
_LARGEST_FACTOR, _TRIALS = 1.2, 8


def stage_distance(seen: Pass, anchor: Pass) -> Tensor:
    """One minus the mean cosine about the anchor's mean: what all tokens share locates nothing."""
    cosines = []
    for ours, theirs in zip(seen.stages, anchor.stages, strict=True):
        centre = theirs.float().mean(1, keepdim=True)
        cosines.append(F.cosine_similarity(ours.float() - centre, theirs - centre, dim=-1).mean())
    return 1 - torch.stack(cosines).mean()


def rate_factor(
    student: Student, examples: Sequence[Example], see: Callable[[Student, Example], Pass]
) -> float:
    """What to multiply a rate by for this model. Small changes add up along a deep encoder.

    It tries Adam's first step from all examples but the last, and looks at that one.
    """
    parameters = student.select(lambda x: x.startswith("host.") and not student.in_decoder(x))
    if not parameters or not student.wiring.stages:
        return 1
    *learned, watched = examples
    with torch.enable_grad():
        errors = [stage_distance(see(student, x), x.anchor) for x in learned if x.anchor]
        if not (error := torch.stack(errors).sum()).requires_grad:
            return 1
        gradients = torch.autograd.grad(error, parameters, materialize_grads=True)
    start, factor = student.state(), 1.0
    student.reseed()
    before = see(student, watched)
    for _ in range(_TRIALS):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(factor * _TRIAL_RATE * gradient / (gradient.abs() + 1e-8))
        student.reseed()
        distance = float(stage_distance(see(student, watched), before).nan_to_num(1))
        student.load(start)
        # The distance grows as the square of the step, until it levels off.
        factor = min(factor * math.sqrt(_USUAL_DISTANCE / max(distance, 1e-9)), _LARGEST_FACTOR)
        if distance < 4 * _USUAL_DISTANCE:
            break
    return factor
