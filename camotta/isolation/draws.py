"""Send this thread's random draws to generators of our own.

Seeding and restoring the global generator would replay other threads' numbers, and let their draws
into ours.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from camotta.hosts.interception import OperatorMode, replaced

CPU = torch.device("cpu")
_DRAWING = re.compile(
    "rand|normal(?!ize)|uniform|bernoulli|dropout|nomial|poisson|gumbel|rrelu|exponential|cauchy"
    "|geometric|gamma|dirichlet|attention|fractional|lowrank|orthogonal"
)

_GPUS = ("cuda", "mps")
# `torch.manual_seed` calls the last two.
_SEEDERS = (
    (torch.cuda, "manual_seed"),
    (torch.cuda, "manual_seed_all"),
    (torch.mps, "manual_seed"),
)

_THREAD = threading.local()
# While draws are redirected, the devices whose generators are in use.
_redirected: ContextVar[set[torch.device] | None] = ContextVar("redirected", default=None)


def global_generator(device: torch.device) -> Generator:
    """The one that this thread's draws come from, unless they name another."""
    if (devices := _redirected.get()) is None:
        return _torchs_generator(device)
    devices.add(device)
    return own_generator(device)


def own_generator(device: torch.device) -> Generator:
    """A CPU's is this thread's alone, as calls on several GPUs may all draw from one."""
    if device.type in _GPUS:
        return _gpu_generator(device)
    if not hasattr(_THREAD, "generator"):
        _THREAD.generator = Generator(CPU)
    return _THREAD.generator


@functools.cache
def _gpu_generator(device: torch.device) -> Generator:
    return Generator(device)


def _torchs_generator(device: torch.device) -> Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    return torch.default_generator


def _seed_own(kind: str, seed: int) -> None:
    for device in _redirected.get() or ():
        if device.type == kind:
            own_generator(device).manual_seed(int(seed))


@contextmanager
def redirected() -> Iterator[None]:
    """Also covers a model that calls `torch.manual_seed`."""
    with ExitStack() as stack:
        stack.callback(_redirected.reset, _redirected.set(set()))
        stack.enter_context(replaced(torch.random, "default_generator", own_generator(CPU)))
        for module, name in _SEEDERS:
            kind = module.__name__.removeprefix("torch.")
            stack.enter_context(replaced(module, name, functools.partial(_seed_own, kind)))
        with _Screen():
            yield


class Shortcut:
    """Spares a job that draws nothing the screening of its every call, a twentieth of its time."""

    def __init__(self, allowed: bool) -> None:
        self._allowed, self._tried = allowed, False

    def run[T](self, job: Callable[[], T]) -> T:
        """If the global generator moves all the same, the job is run again, and screened."""
        theirs, found = torch.default_generator, None
        if not self._allowed or not isinstance(_get_current_function_mode(), _Screen):
            return job()
        if self._tried:
            found = theirs.get_state()
            with _pop_mode_temporarily():
                result = job()
            if _is_at(theirs, found):
                return result
            self._allowed = False
        ours = own_generator(CPU).get_state()
        result, self._tried = job(), True
        if not _is_at(own_generator(CPU), ours):
            self._allowed = False
            # So it was not another thread, but a model that draws for some images only.
            if found is not None:
                theirs.set_state(found)
        return result


def _is_at(generator: Generator, state: Tensor) -> bool:
    """`torch.equal` would look like a value that the step reads back."""
    return generator.get_state().numpy().tobytes() == state.numpy().tobytes()


@functools.cache
def _may_draw(name: str) -> bool:
    return bool(_DRAWING.search(name))


class _Screen(TorchFunctionMode):
    """A dispatch mode slows every operation, so it is entered only for those that may draw."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _may_draw(getattr(func, "__name__", "")):
            return func(*args, **kwargs) if kwargs else func(*args)
        with _Redirect():
            return func(*args, **(kwargs or {}))


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload of `op` that differs only in taking a generator, if there is one."""

    def signature(overload: Any) -> dict[str, str]:
        return {each.name: str(each.type) for each in overload._schema.arguments}

    wanted = signature(op) | {"generator": "Optional[Generator]"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in overloads if signature(each) == wanted), None)


class _Redirect(OperatorMode):
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        first = next((each.device for each in args if isinstance(each, Tensor)), CPU)
        # A tensor made there tells which GPU is meant.
        device = torch.empty(0, device=given["device"]).device if given.get("device") else first
        idle = "attention" in op.name() and not given.get("dropout_p")
        if idle or given.get("generator") is not None or device.type not in ("cpu", *_GPUS):
            return op(*args, **kwargs)
        ours = own_generator(device)
        if overload := _with_generator(op):
            return overload(**given | {"generator": ours})
        # Fused dropout takes no generator, so it borrows the global one for this one operation.
        theirs = _torchs_generator(device)
        state = theirs.get_state()
        theirs.set_state(ours.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            ours.set_state(theirs.get_state())
            theirs.set_state(state)
