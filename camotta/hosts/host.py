"""What a user may have to say about their model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Activation = Literal["logits", "probabilities"]
Prompt = Literal["box", "points", "image", "mask", "crop", "fixed"]
Output = int | str | tuple[int | str, ...]


class HostError(ValueError):
    """The model cannot be adapted as described. The message names the way out."""


@dataclass(frozen=True)
class Host:
    """How to call a model and where to listen to it. Whatever is left out is detected.

    Args:
        size: The side, or (height, width), to which photos are resized. Tensors are never resized.
        mean: What the model subtracts from pixels in [0, 1], in its own channel order.
        std: What it then divides by. Give both or neither.
        channels: The model's channel order.
        forward: `forward(model, image, **model_inputs)` replaces the plain call, and may return
            just the final map. It must use the model it is given, which is camotta's copy.
        output: Where the final map is among the outputs: an index, a key, or a tuple of them.
        activation: Whether that map holds logits or probabilities.
        stages: Names of the submodules whose outputs are the encoder's stages.
        feature: Name of the submodule whose output is the decoder's last feature map.
        prompts: The kind of each model input, by name, so that it stays aligned with every view.
        inputs: Model inputs for every call that does not give its own.
        side_outputs: Where the coarser masks are, which `train` supervises too.
        output_count: How many tensors the model returns. If it returns another number, `output`
            and `side_outputs` are taken to describe another model, and set aside.
    """

    size: int | tuple[int, int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channels: Literal["rgb", "bgr"] = "rgb"
    forward: Callable[..., Any] | None = None
    output: Output | None = None
    activation: Activation | None = None
    stages: Sequence[str] | None = None
    feature: str | None = None
    prompts: Mapping[str, Prompt] = field(default_factory=dict, repr=False, hash=False)
    inputs: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    side_outputs: Sequence[Output] = field(default=(), repr=False)
    output_count: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.prompts, Mapping) or {*self.prompts.values()} - {*get_args(Prompt)}:
            raise HostError(f"Host(prompts=) maps each input's name to one of {get_args(Prompt)}.")
        object.__setattr__(self, "prompts", dict(self.prompts))
        object.__setattr__(self, "output", _as_path(self.output))
        object.__setattr__(self, "side_outputs", tuple(map(_as_path, self.side_outputs)))
        if (self.mean is None) != (self.std is None):
            raise HostError("Host needs both mean= and std=, or neither.")
        for name in ("mean", "std"):
            given = getattr(self, name)
            if given is None:
                continue
            values = tuple(map(float, given)) if hasattr(given, "__len__") else (float(given),) * 3
            if len(values) != 3 or (name == "std" and min(values) <= 0):
                raise HostError(f"Host({name}=) takes one or three numbers, with std above 0.")
            if name == "mean" and max(values) > 1:
                raise HostError("Host(mean=, std=) are for pixels in [0, 1]: divide both by 255.")
            object.__setattr__(self, name, values)
        if self.size is not None:
            sides = (self.size,) * 2 if isinstance(self.size, int) else tuple(self.size)
            if len(sides) != 2 or min(sides) < 1:
                raise HostError(f"Host(size=) is a side or (height, width); got {self.size}.")
            object.__setattr__(self, "size", sides)
        if self.stages is not None:
            names = [self.stages] if isinstance(self.stages, str) else self.stages
            object.__setattr__(self, "stages", tuple(names))
        if self.channels not in ("rgb", "bgr"):
            raise HostError(f"Host(channels=) is 'rgb' or 'bgr'; got {self.channels!r}.")
        if self.activation not in (None, "logits", "probabilities"):
            raise HostError(
                f"Host(activation=) is 'logits' or 'probabilities'; got {self.activation!r}."
            )


def _as_path(output: Any) -> Any:
    return tuple(output) if isinstance(output, list) else output
