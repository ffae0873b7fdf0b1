"""Whether a model is the one that stored work was made for: its weights, and what it does.

Nothing is compared exactly, since the same model gives other bits on another machine.
"""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from camotta.hosts import captures, normalisation, outputs, prompts, wiring
from camotta.hosts.host import Host
from camotta.hosts.preparation import Prepared, declared_size
from camotta.isolation import replica
from camotta.isolation.context import isolated, reseed
from camotta.isolation.guard import Guard

# The largest relative error of a cast. That of float32 also allows for sums in another order.
_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-18}
_SLACK = 4
# A model that declares no size may still take only one.
_SIZES = [(side, side) for side in (96, 352, 224, 256, 384, 512)]
_PRIME, _PROJECTIONS = 1021, 4


def _fixed_noise(*shape: int) -> Tensor:
    """Uniform in [0, 1]. Unlike a seeded generator's, it is the same in every version of torch."""
    levels = list(hashlib.shake_128(b"camotta").digest(math.prod(shape)))
    return torch.tensor(levels, dtype=torch.float32, device="cpu").view(shape) / 255


with torch.inference_mode(False):
    _DIRECTIONS = (_fixed_noise(_PRIME, _PROJECTIONS) - 0.5) * math.sqrt(12 / _PROJECTIONS)


class Sketch(NamedTuple):
    """A tensor in a few numbers. Two `projections` lie about as far apart as their tensors."""

    shape: list[int]
    norm: float
    projections: list[float]

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        values = tensor.detach().to_dense()
        values = torch.view_as_real(values) if values.is_complex() else values
        values = values.flatten().float().nan_to_num(0, 0, 0)
        whole = len(values) // _PRIME * _PRIME
        folded = values[:whole].view(-1, _PRIME).sum(0)
        folded[: len(values) - whole] += values[whole:]
        projections = (folded.cpu()[:, None] * _DIRECTIONS).sum(0)
        return cls(list(tensor.shape), float(values.norm()), projections.tolist())

    @classmethod
    def parse(cls, stored: list[Any]) -> "Sketch":
        shape, norm, projections = stored
        return cls(list(shape), float(norm), [float(projections[i]) for i in range(_PROJECTIONS)])

    def distance(self, other: "Sketch") -> float:
        """As a share of the larger norm."""
        if self.shape != other.shape:
            return math.inf
        return math.dist(self.projections, other.projections) / max(self.norm, other.norm, 1e-30)


class Answer(NamedTuple):
    """What a model returned for the probe at that `size`. `call` tells what else it was given."""

    size: list[int]
    call: str
    device: str
    outputs: list[Sketch]

    def distance(self, other: "Answer") -> float:
        if len(self.outputs) != len(other.outputs):
            return math.inf
        return max(map(Sketch.distance, self.outputs, other.outputs))


@dataclass(frozen=True)
class Fingerprint:
    """An identity as it is stored. `answer` is None for a model that the probe cannot call."""

    parameters: dict[str, Sketch]
    buffers: dict[str, Sketch]
    rounding: float
    activations: dict[str, str] = field(default_factory=dict)
    answer: Answer | None = None

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "Fingerprint":
        """From the JSON of its `vars`."""
        parameters, buffers = (
            {name: Sketch.parse(sketch) for name, sketch in stored[kind].items()}
            for kind in ("parameters", "buffers")
        )
        answer = None
        if stored["answer"] is not None:
            (height, width), call, device, sketches = stored["answer"]
            answer = Answer([height, width], call, device, [*map(Sketch.parse, sketches)])
        rounding, activations = float(stored["rounding"]), dict(stored["activations"])
        return cls(parameters, buffers, rounding, activations, answer)


@dataclass
class Identity:
    """A model as it is now, called as `host` says and with those `inputs`. Only copies are run."""

    model: nn.Module
    host: Host = field(default_factory=Host)
    inputs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        sizes = filter(None, [declared_size(self.model, self.host), *_SIZES])
        with isolated(self._device):
            answer = next(filter(None, map(self._answer, sizes)), None)
            return replace(self._without_answer(), answer=answer)

    def difference(self, stored: Fingerprint, same_call: bool = False) -> str | None:
        """The first way in which the model differs, in words.

        Answers to other inputs say nothing about the model, and are not compared. With
        `same_call`, the caller has made sure that the inputs are the same.
        """
        with isolated(self._device):
            own = self._without_answer()
            rounding = _ROUNDING[torch.float32]
            found = next(_differences(stored, own, rounding), None)
            # Weights that were rounded alike are equal; others are as close as the coarser allows.
            if found and (cast := _grid(self.model)) != stored.rounding:
                rounding = max(cast, stored.rounding)
                found = next(_differences(stored, own, rounding), None)
            if found:
                return found
            if stored.answer is None or not (same_call or stored.answer.call == self._call):
                return None
            if self._answers_alike(stored.answer, rounding):
                return None
        return "it has the same weights, but a changed layer, setting or forward gives other masks"

    def difference_from_magnitudes(self, stored: Mapping[str, Any]) -> str | None:
        """Files of camotta 0.2 hold only each parameter's shape and mean magnitude."""
        own = {_plain(name): p.detach() for name, p in self.model.named_parameters()}
        stored = {_plain(name): entry for name, entry in stored.items()}
        shapes = {name: entry[0] for name, entry in stored.items()}
        if found := next(_other_layout(shapes, {k: list(p.shape) for k, p in own.items()}), None):
            return found
        for name, (_, expected) in stored.items():
            magnitude = float(own[name].float().abs().mean().nan_to_num())
            if not math.isclose(magnitude, expected, rel_tol=0.01, abs_tol=1e-6):
                return f"its {name!r} holds other weights"
        return None

    @property
    def _device(self) -> torch.device:
        return replica.device_of(self.model)

    @property
    def _call(self) -> str:
        captured = captures.surroundings(self.host)
        values = [x for x in captured if isinstance(x, Tensor | np.ndarray | Number | str)]
        inputs = sorted({**self.host.inputs, **self.inputs}.items())
        return prompts.identity([self.host.forward is None, values, inputs])

    def _without_answer(self) -> Fingerprint:
        """Counters and caches are left to the probe, as running a model changes them."""
        model, kept = self.model, self.model.state_dict().keys()
        buffers = {k: x for k, x in model.named_buffers() if k in kept and x.is_floating_point()}
        return Fingerprint(
            parameters={_plain(name): Sketch.of(p) for name, p in model.named_parameters()},
            buffers={_plain(name): Sketch.of(x) for name, x in buffers.items()},
            rounding=_rounding(model),
            # ReLU6 answers as ReLU does, until an image drives it past 6.
            activations={
                _plain(name): type(layer).__name__
                for name, layer in model.named_modules()
                if type(layer).__module__ == nn.ReLU.__module__
            },
        )

    def _answers_alike(self, stored: Answer, rounding: float) -> bool:
        """Models differ in how much they amplify rounding, so that is measured on this one."""
        own = self._answer(stored.size)
        if own is None or (gap := own.distance(stored)) <= _ROUNDING[torch.float32]:
            return True
        if {own.device, stored.device} != {"cpu"}:
            # A GPU may round what it multiplies to TensorFloat-32, which has float16's digits.
            rounding = max(rounding, _ROUNDING[torch.float16])
        shaken = (self._answer(stored.size, rounding, seed) for seed in (1, 2, 3))
        return any(gap <= _SLACK * own.distance(other) for other in shaken if other)

    def _answer(self, size: Any, jitter: float = 0, seed: int = 0) -> Answer | None:
        """From a float32 copy, whose weights are moved at random by a share of `jitter`."""
        device, dice = self._device, Generator().manual_seed(seed)

        def copied(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return tensor.clone()
            copy = tensor.to(torch.float32, copy=True)
            if jitter:
                copy *= 1 + jitter * torch.randn(copy.shape, generator=dice).to(copy)
            return copy

        image = _picture(size).to(device)
        given = {**_stand_ins(self.host, image), **self.host.inputs, **self.inputs}
        try:
            call = prompts.call_for(Prepared(image, normalisation.UNIT, size), self.host, given)
            copier = replica.Copier(self.model)
            copy = copier.copy(lambda x: replica.frozen_like(x, copied(x.detach())))
            reseed(device, seed)
            with Guard(copier.contents).active():
                output = wiring.call(copy, self.host, image, call.inputs)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # It takes another size, or inputs that only its user has.
            return None
        sketches = [Sketch.of(tensor) for _, tensor in outputs.tensors_in(output)]
        return Answer(list(size), self._call, device.type, sketches) if sketches else None


def _picture(size: tuple[int, int]) -> Tensor:
    """Patches of colour under a fine grain, in [0, 1], which every normalisation's range holds."""
    patches, grain = (
        F.interpolate(_fixed_noise(1, 3, side, side), tuple(size), mode="bilinear")
        for side in (5, 61)
    )
    return patches.lerp(grain, 0.3)


def _stand_ins(host: Host, image: Tensor) -> dict[str, Tensor]:
    middle = image.new_tensor(image.shape[:1:-1]) / 2
    box = torch.cat([middle / 2, middle * 1.5])
    by_kind = {"box": box[None], "points": middle[None, None], "mask": image[:, :1]}
    return {name: by_kind.get(kind, image) for name, kind in prompts.aligned(host).items()}


def _plain(name: str) -> str:
    """Without what `DataParallel` and `torch.compile` add to a name."""
    return re.sub(r"\b(module|_orig_mod)\.", "", name)


def _rounding(model: nn.Module) -> float:
    known = (_ROUNDING[p.dtype] for p in model.parameters() if p.dtype in _ROUNDING)
    return max(known, default=_ROUNDING[torch.float32])


def _grid(model: nn.Module) -> float:
    """The same, but weights that were cast to half precision and back still lie on its grid."""
    dense = (x.detach() for x in replica.tensors(model) if x.layout == torch.strided)
    samples = [x.flatten()[:256] for x in dense if x.dtype == torch.float32]
    for dtype, rounding in _ROUNDING.items():
        if samples and all(torch.equal(x, x.to(dtype).float()) for x in samples):
            return max(rounding, _rounding(model))
    return _rounding(model)


def _other_layout(stored: Mapping[str, list[int]], own: Mapping[str, list[int]]) -> Iterator[str]:
    for name in [*stored, *own]:
        if name not in own:
            yield f"it has no parameter {name!r}"
        elif name not in stored:
            yield f"it has the extra parameter {name!r}"
        elif own[name] != stored[name]:
            yield f"its {name!r} has shape {own[name]}, not {stored[name]}"


def _differences(stored: Fingerprint, own: Fingerprint, rounding: float) -> Iterator[str]:
    shapes = ({name: x.shape for name, x in each.parameters.items()} for each in (stored, own))
    yield from _other_layout(*shapes)
    tensors = own.parameters | own.buffers
    for name, expected in (stored.parameters | stored.buffers).items():
        actual = tensors.get(name, expected)
        # Near 0, float16 has only a fixed step, of 6e-8.
        floor = 2**-14 * math.sqrt(math.prod(expected.shape)) / max(expected.norm, 1e-30)
        if actual.distance(expected) > _SLACK * rounding * (1 + floor):
            yield f"its {name!r} holds other weights"
    for name, kind in stored.activations.items():
        if own.activations.get(name, kind) != kind:
            yield f"its layer {name!r} is a {own.activations[name]}, not a {kind}"
