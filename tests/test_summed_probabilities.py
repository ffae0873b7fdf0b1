"""Heads that sum probabilities over queries or classes, as MaskFormer's does."""

import pytest
import torch
from networks import Wrapped

from camotta import Config, Host, HostError, adapt

CONFIG = Config(guide=None)
CLASS_LOGITS = torch.tensor([[2.0, -1.0], [-3.0, 3.0], [-4.0, 4.0], [-2.0, 4.0]])


def build_query_logits(logits):
    return torch.cat([logits, -logits, logits - 3, logits.flip(-1)], dim=1)


def build_class_logits(logits):
    """(B, queries, 2), with a gradient as a real class head's have."""
    return CLASS_LOGITS + logits.mean((1, 2, 3))[:, None, None] / 100


def sum_with_einsum(logits):
    classes = build_class_logits(logits).softmax(-1)[..., :1]
    return torch.einsum("bqc,bqhw->bchw", classes, build_query_logits(logits).sigmoid())


def sum_with_sigmoid_scores(logits):
    scores = build_class_logits(logits)[..., 0].sigmoid()[..., None, None]
    return (scores * build_query_logits(logits).sigmoid()).sum(1, keepdim=True)


def sum_in_a_loop(logits):
    scores, masks = CLASS_LOGITS.softmax(-1)[:, 0], build_query_logits(logits).split(1, dim=1)
    return sum(score * mask.sigmoid() for score, mask in zip(scores, masks, strict=True))


def sum_competing_queries(logits):
    masks = build_query_logits(logits).softmax(1)
    return torch.einsum("q,bqhw->bhw", CLASS_LOGITS.softmax(-1)[:, 0], masks)[:, None]


def sum_and_normalize(logits):
    classes = build_class_logits(logits).softmax(-1)
    scores = torch.einsum("bqc,bqhw->bchw", classes, build_query_logits(logits).sigmoid())
    return scores[:, :1] / scores.sum(1, keepdim=True)


def sum_foreground_classes(logits):
    return build_query_logits(logits).softmax(1)[:, 1:].sum(1, keepdim=True)


def add_two_classes(logits):
    classes = build_query_logits(logits).softmax(1)
    return classes[:, :1] + classes[:, 2:3]


def sum_instances(logits):
    return torch.cat([logits - 2, -logits - 9, -logits - 12], dim=1).sigmoid().sum(1, keepdim=True)


@pytest.mark.parametrize("activation", [None, "probabilities"])
@pytest.mark.parametrize(
    "head",
    [
        sum_with_einsum,
        sum_with_sigmoid_scores,
        sum_in_a_loop,
        sum_competing_queries,
        sum_and_normalize,
        sum_foreground_classes,
        add_two_classes,
    ],
)
def test_zero_iterations_return_the_sum_unscaled(model, noisy, head, activation):
    detector = Wrapped(model, head)
    mask = adapt(detector, noisy, 0, host=Host(activation=activation), config=CONFIG)
    torch.testing.assert_close(mask, detector(noisy).clamp(0, 1))


def test_sum_that_may_be_an_ensemble_needs_a_declared_activation(model, noisy):
    detector = Wrapped(model, sum_instances)
    with pytest.raises(HostError, match="sum of probabilities that could reach 3"):
        adapt(detector, noisy, 0, config=CONFIG)
    mask = adapt(detector, noisy, 0, host=Host(activation="probabilities"), config=CONFIG)
    torch.testing.assert_close(mask, detector(noisy).clamp(0, 1))


def test_query_sum_beyond_the_unit_range_raises(model, noisy):
    with pytest.raises(HostError, match="sum of probabilities"):
        adapt(Wrapped(model, lambda logits: 255 * sum_with_einsum(logits)), noisy, 0, config=CONFIG)


@pytest.mark.parametrize(
    ("head", "scale"),
    [
        (lambda y: torch.stack([y.sigmoid(), (2 * y).sigmoid()]).sum(0), 2),
        (lambda y: sum(torch.cat([-y, k * y], 1).softmax(1)[:, 1:] for k in (1, 2)), 2),
        (lambda y: 255 * y.sigmoid() * (2 * y).sigmoid(), 255),
    ],
)
def test_ensembles_and_constant_factors_are_still_divided_out(model, noisy, head, scale):
    detector = Wrapped(model, head)
    torch.testing.assert_close(adapt(detector, noisy, 0, config=CONFIG), detector(noisy) / scale)
