"""Replay a function of tensors as a CUDA graph, once it has been shown to give the same result."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from camotta.engine.cache import Recent
from camotta.isolation import capture
from camotta.isolation.context import generators

_MOST_GRAPHS, _MOST_COUNTED = 12, 1000
# A capture costs five runs and more, which a lone photo should not pay.
_EAGER_RUNS = 2
# A replay may differ from an eager run by this many times what two eager runs do, and a step by
# rounding too. A prediction may not, or a mask would depend on how many came before it.
_SLACK, _ROUNDING = 3, 1e-3

# Tensors that a function changes in place, in groups that are each checked by themselves.
State = Sequence[Sequence[Tensor]]


def available(device: torch.device) -> bool:
    return device.type == "cuda"


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], object]
    outputs: Any
    borrowed: object


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _joined(state: State) -> list[Tensor]:
    return [torch.cat([each.flatten() for each in group]) for group in state if group]


def _copy(tree: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, tree)


class Graphs:
    """Runs functions through graphs, or eagerly if `obstacle` says why it must."""

    def __init__(self, generator: Generator, obstacle: str | None) -> None:
        self.generator = generator
        self.obstacle = obstacle if available(generator.device) else "not on a GPU"
        self._graphs: Recent[_Graph | None] = Recent()
        self._counts: Counter[int] = Counter()
        self._eager_runs, self._put_off = _EAGER_RUNS, False

    def __str__(self) -> str:
        reason = self.obstacle or (self._put_off and "another thread may be using the GPU")
        return f"eager: {reason}" if reason else "CUDA graphs"

    def wrap(
        self, job: Hashable, function: Callable[..., Any], state: State = ()
    ) -> Callable[..., Any]:
        """The same function, which may change `state` in place. Equal `job`s do the same."""
        return function if self.obstacle else partial(self._run, job, function, state)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """For a function that changes nothing, and is the same object each time."""
        return self.wrap(function, function)(*args)

    def forget(self, job: Hashable) -> None:
        """Give back the memory that its graphs hold."""
        for key in [key for key in self._graphs.values if key[0] is job]:  # type: ignore[index]
            del self._graphs.values[key]

    def _run(self, job: Hashable, function: Callable[..., Any], state: State, *args: Any) -> Any:
        if self.obstacle:
            return function(*args)
        leaves, layout = tree_flatten(args)
        kinds = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        key = job, str(layout), *kinds
        if key not in self._graphs.values:
            self._put_off = capture.has_company()
            if self._put_off or not (state or self._recurs(key)):
                return function(*args)
        graph = self._graphs.get(key, lambda: self._capture(function, args, state), _MOST_GRAPHS)
        if graph is None:
            # None will be replayed again, and an eager run may need their memory.
            self._graphs.values.clear()
            return function(*args)
        torch._foreach_copy_(graph.inputs, [x for x in leaves if isinstance(x, Tensor)])
        graph.replay()
        return _copy(graph.outputs)

    def _recurs(self, key: Hashable) -> bool:
        """Whether it has come often enough. Steps, which have a state, are sure to."""
        if len(self._counts) > _MOST_COUNTED:
            self._counts.clear()
        self._counts[hash(key)] += 1
        if self._counts[hash(key)] <= self._eager_runs:
            return False
        del self._counts[hash(key)]
        # Or else photos of many sizes would push out one another's graphs for ever.
        if len(self._graphs.values) == _MOST_GRAPHS:
            self._eager_runs *= 2
        return True

    def _capture(self, function: Callable[..., Any], args: Any, state: State) -> _Graph | None:
        args, saved = _copy(args), _copy([list(group) for group in state])
        starts = _joined(saved)
        drawn = self.generator, *generators(self.generator.device)
        dice = [(each, each.get_state()) for each in drawn]

        def rewind() -> None:
            if changed := _tensors(state):
                torch._foreach_copy_(changed, _tensors(saved))
            for generator, value in dice:
                generator.set_state(value)

        def effect(run: Callable[[], Any]) -> list[Tensor]:
            """The outputs, and how far each group of the state has moved."""
            rewind()
            outputs = _copy(_tensors(run()))
            return outputs + [now - then for now, then in zip(_joined(state), starts, strict=True)]

        eager = partial(function, *args)
        try:
            # The first run also does what is done only once, such as compiling kernels.
            expected, again = effect(eager), effect(eager)
            with (trial := capture.Obstacles()).watching() as obstacles:
                eager()
            if obstacles:
                self.obstacle = obstacles[0]
                return None
            replay, outputs = capture.record(eager, self.generator)
            agrees = partial(_agrees, rounding=_ROUNDING if state else 0)
            if not all(map(agrees, effect(lambda: (replay(), outputs)), expected, again)):
                self.obstacle = "the graph's result differs from the eager one"
                return None
            return _Graph(_tensors(args), replay, outputs, trial.borrowed)
        except RuntimeError as error:
            self.obstacle = f"the capture failed ({str(error).partition(chr(10))[0]})"
            return None
        finally:
            rewind()


@functools.cache
def shared_graphs(device: torch.device, enabled: bool) -> Graphs:
    """For camotta's own work on a photo, which is the same whatever the model."""
    return Graphs(Generator(device), None if enabled else "as configured")


def _agrees(replayed: Tensor, eager: Tensor, again: Tensor, rounding: float) -> bool:
    """However eager runs differ, a replay that leaves out half of their effect is wrong."""
    # A flat image has measures that are not finite. They count as 0, so the rest is compared.
    replayed, eager, again = (x.float().nan_to_num(0, 0, 0) for x in (replayed, eager, again))
    size = eager.norm()
    allowed = (_SLACK * (again - eager).norm() + rounding * size).minimum(size / 2)
    return bool((replayed - eager).norm() <= allowed)
