"""The settings of a training run."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the SFNet paper's. `docs/training.md` describes each field."""

    size: int | None = None
    epochs: int = 80
    batch_size: int = 8
    learning_rate: float = 1e-4
    decay_power: float = 0.9
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    flip: bool = True
    loss: Literal["auto", "structure"] = "auto"
    precision: Literal["auto", "float32"] = "auto"

    def __post_init__(self) -> None:
        for name in ("size", "epochs", "batch_size"):
            value = getattr(self, name)
            if not (isinstance(value, int) and value > 0) and (name, value) != ("size", None):
                raise ValueError(f"Recipe({name}=) must be a whole number above 0; got {value!r}.")
        for name in ("learning_rate", "decay_power", "weight_decay", "clip_norm"):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise ValueError(f"Recipe({name}=) must be finite and at least 0; got {value!r}.")
        for name, other in (("loss", "structure"), ("precision", "float32")):
            if getattr(self, name) not in ("auto", other):
                raise ValueError(f"Recipe({name}=) must be 'auto' or {other!r}.")
