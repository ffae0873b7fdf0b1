"""Keep a call from depending on, or changing, the state of the process around it."""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from camotta.isolation.defaults import float32_by_default
from camotta.isolation.draws import CPU, global_generator, redirected

__all__ = ["derive_seed", "forked", "generators", "global_generator", "isolated", "reseed"]

_LOCKS: dict[torch.device, AbstractContextManager[bool]] = {}
if hasattr(os, "register_at_fork"):
    # A lock that another thread holds at a fork is never released in the child.
    os.register_at_fork(after_in_child=_LOCKS.clear)


def lock_for(device: torch.device) -> AbstractContextManager[bool]:
    """Calls on one device share its generator, its guide and their copies of a model."""
    return _LOCKS.setdefault(device, threading.RLock())


def derive_seed(*parts: object) -> int:
    """The same number for the same parts, in every process."""
    return zlib.crc32(ascii(parts).encode())


def generators(device: torch.device) -> list[torch.Generator]:
    """Those that a model on that device draws from: ours inside `isolated`, and else torch's."""
    return [global_generator(each) for each in dict.fromkeys([CPU, device])]


def reseed(device: torch.device, seed: int) -> None:
    """Seed only the generators that `forked` restores; `torch.manual_seed` seeds every GPU's."""
    for generator in generators(device):
        generator.manual_seed(seed)


@contextmanager
def forked(device: torch.device) -> Iterator[None]:
    """Restores the generators on leaving."""
    states = [(generator, generator.get_state()) for generator in generators(device)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Leave the caller's inference mode, autocast, default dtype and RNG, with gradients off."""
    with (
        lock_for(device),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        float32_by_default(True),
        redirected(),
        forked(device),
    ):
        reseed(device, 0)
        yield
