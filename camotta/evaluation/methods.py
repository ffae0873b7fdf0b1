"""Call the methods that `evaluate` compares, without trusting those that are the user's own."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camotta.adapter import Adapter
from camotta.config import UNRESTRICTED_REFINER
from camotta.evaluation.records import BARE
from camotta.isolation.context import isolated
from camotta.isolation.replica import device_of
from camotta.isolation.snapshot import Snapshot
from camotta.storage.identity import Identity

# Takes a (3, H, W) uint8 photo, and returns (1, 1, H, W) probabilities.
Predictor = Callable[..., Tensor]
_ROUNDING = 1e-2


class Methods:
    """A custom method may change the model, so camotta's own then run on a copy made at first."""

    def __init__(self, bare: Adapter, methods: Mapping[str, Predictor], iters: int) -> None:
        self._bare, self._iters = bare, iters
        self._methods: dict[str, Predictor] = {BARE: bare, **methods}
        self._custom = [
            name
            for name, each in methods.items()
            if not type(each).__module__.startswith("camotta.")
        ]
        if not self._custom:
            return
        with isolated(device_of(bare.model)):
            self._snapshot = Snapshot(bare.model)
        for name, method in self._methods.items():
            if (
                isinstance(method, Adapter)
                and name not in self._custom
                and method.model is bare.model
            ):
                self._methods[name] = shielded = copy.copy(method)
                shielded.model = self._snapshot.model
        if len(self._custom) > 1:
            self._fingerprint = Identity(self._snapshot.model, bare.host).fingerprint

    def __call__(
        self, name: str, photo: Tensor | Image.Image, inputs: Mapping[str, Any]
    ) -> tuple[Tensor, str]:
        """Return new (1, 1, h, w) probabilities on the CPU, and the weights used, or else ""."""
        method, iters = self._methods[name], 0 if name == BARE else self._iters
        own = {key: x.clone() if isinstance(x, Tensor) else x for key, x in inputs.items()}
        if isinstance(method, Adapter) and type(method).__call__ is Adapter.__call__:
            result = Adapter.run(method, photo, iters, **own)
            is_learned = result.refiner not in ("none", UNRESTRICTED_REFINER)
            return result.mask.cpu(), result.guide + f", refiner {result.refiner}" * is_learned
        if isinstance(photo, Image.Image):
            photo = torch.from_numpy(np.array(photo)).movedim(-1, 0)
        pixels = photo.clone(memory_format=torch.contiguous_format)
        return _probabilities(name, method(pixels, iters=iters, **own)), ""

    def check_model(self, name: str) -> None:
        """After that method's call. Other custom methods cannot be turned to a copy."""
        bare = self._bare
        if len(self._custom) < 2 or name not in self._custom or self._snapshot.matches(bare.model):
            return
        if difference := Identity(bare.model, bare.host).difference(self._fingerprint):
            raise ValueError(
                f"The method {name!r} changed the model ({difference}), which would move the other "
                "methods' scores. Load the model again, and give that method a copy.deepcopy of it."
            )


def _probabilities(name: str, mask: Any) -> Tensor:
    def refusal(what: str, fix: str = "") -> ValueError:
        wanted = "one map of probabilities, (1, 1, H, W)"
        return ValueError(f"The method {name!r} returned {what}; it must return {wanted}. {fix}")

    if isinstance(mask, np.ndarray):
        mask = torch.from_numpy(mask.astype(np.float32))
    if not isinstance(mask, Tensor):
        raise refusal(f"a {type(mask).__name__}")
    if mask.squeeze().ndim != 2 or mask.ndim > 4:
        raise refusal(f"shape {tuple(mask.shape)}")
    mask = mask.detach().squeeze().to("cpu", torch.float32)[None, None]
    if not mask.isfinite().all():
        raise refusal("NaN or infinity")
    low, high = mask.aminmax()
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        fix = "Pass logits through a sigmoid, divide 8-bit levels by 255, or clamp what overshoots."
        raise refusal(f"values from {low:.3g} to {high:.3g}", fix)
    return mask.clamp(0, 1)
