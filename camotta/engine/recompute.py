"""Trade time for memory: run a large model's blocks again in the backward pass."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from camotta.hosts.gradients import checkpointing, uncut
from camotta.hosts.kernels import sound_gradients
from camotta.hosts.wiring import Wiring
from camotta.isolation.context import forked, generators
from camotta.isolation.defaults import float32_by_default
from camotta.isolation.draws import redirected


def recompute(model: nn.Module, wiring: Wiring, device: torch.device) -> None:
    """Make the heavy modules of a private copy keep only their inputs."""
    for name in wiring.heavy:
        module = model.get_submodule(name)
        module.forward = partial(_checkpointed, module, module.forward, device, wiring.cut)


def _checkpointed(
    module: nn.Module,
    forward: Callable[..., Any],
    device: torch.device,
    cut: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Swin's layers tell their blocks the size through attributes, which a later pass overwrites.
    settings = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str)}
    states = [generator.get_state() for generator in generators(device)]
    runs = itertools.count()

    def again(*inputs: Any) -> Any:
        with checkpointing(False):
            if not next(runs):
                return forward(*inputs, **kwargs)
            # The backward pass runs outside all that the forward pass ran in.
            with float32_by_default(True), redirected(), forked(device), uncut(cut):
                vars(module).update(settings)
                for generator, state in zip(generators(device), states, strict=True):
                    generator.set_state(state)
                with sound_gradients(device):
                    return forward(*inputs, **kwargs)

    # Copies, since the caller may go on to change its tensors in place, as in `x += block(x)`.
    copies = tree_map_only(Tensor, torch.clone, args)
    with checkpointing(True):
        return checkpoint(again, *copies, use_reentrant=False, preserve_rng_state=False)
