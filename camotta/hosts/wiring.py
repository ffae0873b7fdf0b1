"""Run a probed model, listening at its stages and its last feature."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from camotta.config import Config
from camotta.hosts import outputs
from camotta.hosts.gradients import checkpointing, uncut
from camotta.hosts.host import Activation, Host, HostError
from camotta.hosts.kernels import sound_gradients

# Takes a stage's index and its (B, N, C) tokens, and returns the tokens to go on with.
Guide = Callable[[int, Tensor], Tensor]

_SETTINGS = {each.name: kind.__name__ for kind in (Config, Host) for each in fields(kind)}


class Tap(NamedTuple):
    """A place to listen: a module's input if `entering`, or else its output.

    If tokens are to be read as a map, `grid` is the height and width that the last of them fill.
    Calls of the module after the one with `call_index` are ignored.
    """

    name: str
    entering: bool
    channels_last: bool
    channels: int
    grid: tuple[int, int] | None = None
    call_index: int | None = None

    def as_map(self, tensor: Tensor) -> Tensor | None:
        """(B, C, h, w), if it is the feature."""
        if not self.fits(tensor) or tensor.ndim != (3 if self.grid else 4):
            return None
        tensor = tensor.movedim(-1, 1) if self.channels_last else tensor
        if self.grid is None:
            return tensor
        return tensor[..., -self.grid[0] * self.grid[1] :].unflatten(-1, self.grid)

    def fits(self, tensor: Tensor) -> bool:
        """A module that runs several times may also be handed other things than the feature."""
        return tensor.ndim > 2 and tensor.shape[-1 if self.channels_last else 1] == self.channels


class Pass(NamedTuple):
    """Logits at the input's size, each firing of a stage as (B, N, C), the last feature, and all
    that the model returned."""

    logits: Tensor
    stages: list[Tensor]
    feature: Tensor | None
    output: Any = None

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.logits, *self.stages, self.feature) if part is not None]

    def split(self, count: int) -> list["Pass"]:
        """The passes on that many views that went through as one batch, less their stages."""
        features = [None] * count if self.feature is None else self.feature.chunk(count)
        parts = zip(self.logits.chunk(count), features, strict=True)
        return [Pass(logits, [], feature, self.output) for logits, feature in parts]


def first_tensor(value: Any) -> Tensor | None:
    if type(value) in (tuple, list) and value:
        value = value[0]
    return value if isinstance(value, Tensor) else None


def call(model: nn.Module, host: Host, image: Tensor, inputs: Mapping[str, Any]) -> Any:
    # A forward may normalise its input in place.
    image = image.clone()
    return host.forward(model, image, **inputs) if host.forward else model(image, **inputs)


def check_inputs(model: nn.Module, host: Host, inputs: Mapping[str, Any]) -> None:
    """Keywords go to the model, so a setting given in the wrong place ends there."""
    try:
        taken = inspect.signature(host.forward or model.forward).parameters
    except ValueError:  # Functions written in C may have no signature.
        return
    open_ended = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    for name in inputs:
        owner = _SETTINGS.get(name)
        # `**kwargs` would swallow a setting, but may be there for an input of the same name.
        if name in taken or (
            open_ended and (owner != "Host" or name in {*host.inputs, *host.prompts})
        ):
            continue
        fix = f"It is a setting: pass {owner.lower()}={owner}({name}=...)." if owner else ""
        if open_ended:
            fix += f" If the model does take it, pass host=Host(inputs={{'{name}': ...}})."
        raise HostError(
            f"{name}= goes to the model, whose forward names no such input. {fix}".strip()
        )


@dataclass(frozen=True)
class Wiring:
    """What the probe found. `used` modules lead to the mask, and `encoder` ones to a stage.

    `encoder_module` is the outermost module below the model that is called and holds every stage.
    If a pass keeps too much for its backward pass, `heavy` names the blocks to run twice instead.
    Probabilities run up to `white`. If the model has `cut` its own graph, passes must be `uncut`.
    A model that `is_flat_graph` calls operators and no layers, as those of `torch.export` do.
    `legacy_feature` is the `feature` of camotta 0.3 and earlier, which may be a side head's input.
    """

    path: outputs.Path
    activation: Activation
    stages: tuple[Tap, ...]
    feature: Tap | None
    used: frozenset[str]
    encoder: frozenset[str]
    encoder_module: str | None
    heavy: tuple[str, ...]
    white: float = 1
    cut: bool = False
    is_flat_graph: bool = False
    legacy_feature: Tap | None = None

    def logits(self, output: Any) -> Tensor:
        """The final map, at the size that the model gave it."""
        return outputs.as_logits(outputs.follow(output, self.path), self.activation, self.white)

    def run(
        self,
        model: nn.Module,
        host: Host,
        image: Tensor,
        inputs: Mapping[str, Any],
        guide: Guide | None = None,
    ) -> Pass:
        stages: list[Tensor] = []
        features: list[Tensor] = []
        call_indices = itertools.count()

        def on_stage(index: int, _: nn.Module, __: Any, output: Any) -> Any:
            tap, tensor = self.stages[index], first_tensor(output)
            if tensor is None or not tap.fits(tensor):
                return None
            grid = tensor if tap.channels_last else tensor.movedim(1, -1)
            tokens = grid.flatten(1, -2)
            if guide is None or len(tensor) != len(image):
                stages.append(tokens)
                return None
            with uncut(False):
                stages.append(guide(index, tokens))
            grid = stages[-1].reshape(grid.shape)
            guided = grid if tap.channels_last else grid.movedim(-1, 1)
            return guided if output is tensor else type(output)([guided, *output[1:]])

        def on_feature(tap: Tap, _: nn.Module, args: Any, output: Any) -> None:
            if tap.call_index is not None and next(call_indices) > tap.call_index:
                return
            tensor = first_tensor(args if tap.entering else output)
            if tensor is not None and (feature := tap.as_map(tensor)) is not None:
                features[:] = [feature]

        hooks: list[tuple[Tap, Callable[..., Any]]]
        hooks = [(tap, partial(on_stage, index)) for index, tap in enumerate(self.stages)]
        if self.feature is not None:
            hooks.append((self.feature, partial(on_feature, self.feature)))
        with ExitStack() as stack:
            stack.enter_context(sound_gradients(image.device))
            if guide is not None:
                stack.enter_context(checkpointing(False))
            for tap, hook in hooks:
                stack.enter_context(model.get_submodule(tap.name).register_forward_hook(hook))
            output = call(model, host, image, inputs)
            logits = self.logits(output)
            if logits.shape[-2:] != image.shape[-2:]:
                logits = F.interpolate(logits, image.shape[-2:], mode="bilinear")
        return Pass(logits, stages, features[0] if features else None, output)
