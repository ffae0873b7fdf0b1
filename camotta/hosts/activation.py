"""Tell logits from probabilities, and the value that stands for certain foreground."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from camotta.hosts.host import Activation, HostError
from camotta.hosts.interception import OperatorMode

# Autograd nodes by the start of their names. The first kind only moves or blends values.
_CARRYING = (
    *("Upsample", "View", "UnsafeView", "Reshape", "Select", "Slice", "Squeeze", "Unsqueeze"),
    *("Permute", "Transpose", "Clone", "ToCopy", "Cat", "Stack", "Split", "Unbind", "Alias"),
    *("Index", "Expand", "Flip", "Add", "Sub", "Mul", "Div", "Mean", "Sum", "PixelShuffle"),
    *("AvgPool", "AdaptiveAvgPool", "Neg", "Rsub"),
)
_SQUASHING = ("Sigmoid", "Softmax", "Hardsigmoid")
_LINEAR = ("Convolution", "Addmm", "Mm", "Bmm", "LogSoftmax", "NativeBatchNorm", "CudnnBatchNorm")
_SQUASHING_OPS = {"sigmoid", "sigmoid_", "_softmax", "hardsigmoid", "hardsigmoid_"}
_SUMMING = ("Add", "Sum", "Bmm", "Baddbmm", "Mm", "Mv", "Convolution")
# How far bicubic resampling can leave a range, as a share of it.
_OVERSHOOT = 0.45


def find_activation(
    final: Tensor, declared: Activation | None, rerun: Callable[[], Tensor]
) -> tuple[Activation, float]:
    """What the map holds, and what its probabilities were multiplied by.

    Values alone cannot tell, since timid logits lie in [0, 1] and resampled probabilities leave it.
    """
    low, high = (float(bound) for bound in final.detach().aminmax())
    if declared == "logits":
        return declared, 1
    signed = low < -_OVERSHOOT * high
    near_unit = low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT
    saturation = None if signed else _measure_saturation(rerun)
    if saturation and high <= (1 + _OVERSHOOT) * saturation.white:
        nodes = _collect_nodes_after_squashing(final.grad_fn) if final.grad_fn else set()
        if _is_scale_factor(saturation, nodes):
            return "probabilities", saturation.white
        # The weights of a sum over queries or classes are probabilities too, and never all 1.
        has_softmax = any(node.name().startswith("Softmax") for node in nodes)
        if near_unit and (declared or has_softmax or not saturation.is_linear):
            return "probabilities", 1
        raise HostError(
            f"The model's map runs from {low:.3g} to {high:.3g}, and is a sum of probabilities "
            f"that could reach {saturation.white:.3g}. In Host(forward=...), clamp it to [0, 1] if "
            "its terms are queries or classes, or divide it if they are an ensemble's."
        )
    if declared and not near_unit:
        raise HostError(
            f"Host(activation='probabilities') does not fit a map from {low:.3g} to {high:.3g}. "
            "Scale it to [0, 1] in Host(forward=...), or say activation='logits'."
        )
    sources = _sources(final.grad_fn) if final.grad_fn else set()
    if declared or (near_unit and not signed and _all(sources, _SQUASHING)):
        return "probabilities", 1
    # One channel of log-probabilities, and a tanh, are signed without being logits.
    logarithm = high <= 0 and final.shape[-3] == 1 and _all(sources, ("LogSigmoid", "LogSoftmax"))
    bounded = max(-low, high) <= 1 + _OVERSHOOT and _all(sources, ("Tanh",))
    linear = [name.startswith(_LINEAR) for name in sources]
    if not (logarithm or bounded) and (signed or (all if near_unit else any)(linear)):
        return "logits", 1
    raise HostError(
        f"The model's map runs from {low:.3g} to {high:.3g}, and ends in neither a sigmoid nor a "
        "linear layer. Say what it holds with host=Host(activation='logits') or 'probabilities'; "
        "if it holds neither, convert it in Host(forward=...)."
    )


def _all(names: set[str], starts: tuple[str, ...]) -> bool:
    return all(name.startswith(starts) for name in names)


def _sources(root: Node, through_products: bool = True) -> set[str]:
    """The names of the last operations that did more than carry values to `root`.

    With `through_products`, a batched matrix product of probabilities only carries them.
    """
    names, seen, pending = set(), {root}, [root]
    while pending:
        node = pending.pop()
        name, parents = node.name(), {parent for parent, _ in node.next_functions if parent}
        is_carrying = name.startswith(_CARRYING) and not name.startswith("Addmm")
        if through_products and name.startswith("Bmm"):
            is_carrying = all(_all(_sources(parent, False), _SQUASHING) for parent in parents)
        if is_carrying:
            pending += parents - seen
            seen |= parents
        else:
            names.add(name)
    return names


def _collect_nodes_after_squashing(root: Node) -> set[Node]:
    """Return the nodes from `root` back to, and including, the nearest sigmoids."""
    seen, pending = {root}, [root]
    while pending:
        if not (node := pending.pop()).name().startswith(_SQUASHING):
            parents = {parent for parent, _ in node.next_functions if parent}
            pending += parents - seen
            seen |= parents
    return seen


class _Saturation(NamedTuple):
    """How a map responds when every sigmoid and softmax returns a constant.

    Attributes:
        white: Its value when they return 1. It is 0 when they return 0.
        is_linear: Whether it is half of `white` when they return 0.5, unlike a product of two.
    """

    white: float
    is_linear: bool


def _measure_saturation(rerun: Callable[[], Tensor]) -> _Saturation | None:
    """A map of probabilities is black if every sigmoid gives 0, and white if every one gives 1."""

    def run_saturated(value: float) -> tuple[Tensor, int]:
        with torch.no_grad(), _Saturated(value) as saturated:
            return rerun().float(), saturated.count

    at_zero, squashing_count = run_saturated(0)
    if not squashing_count:
        return None
    # One minus a probability is one too.
    black, white = sorted([at_zero, run_saturated(1)[0]], key=lambda end: float(end.mean()))
    top = float(white.max())
    if not (black.abs().max() < 0.01 * top and white.median() > 0.99 * top):
        return None
    if top <= 1.01:
        return _Saturation(1, True)
    is_linear = abs(float(run_saturated(0.5)[0].median()) / top - 0.5) < 0.01
    return _Saturation(top, is_linear)


def _is_scale_factor(saturation: _Saturation, nodes: set[Node]) -> bool:
    """Return whether the map is `white` times a probability: a constant multiple of one, or the sum
    of an ensemble's. A sum over queries or classes is a probability as it is."""
    if saturation.white == 1 or not any(node.name().startswith(_SUMMING) for node in nodes):
        return True
    terms = [node for node in nodes if node.name().startswith(_SQUASHING)]
    is_single_channel = all(math.prod(term._input_metadata[0].shape[:-2]) == 1 for term in terms)
    has_separate_terms = is_single_channel or saturation.white < len(terms) + 0.01
    return saturation.is_linear and has_separate_terms


class _Saturated(OperatorMode):
    def __init__(self, value: float) -> None:
        super().__init__()
        self.value, self.count = value, 0

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ not in _SQUASHING_OPS:
            return result
        self.count += 1
        return result.fill_(self.value)
