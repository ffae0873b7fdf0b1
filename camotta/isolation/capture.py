"""Capture a CUDA graph without harm to the process: to its streams, or to its other graphs."""

import functools
import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_leaves

from camotta.background import THREAD_NAME
from camotta.hosts.interception import OperatorMode, replaced
from camotta.isolation.draws import global_generator

# torch hands out this many for each priority, and then the same ones again.
_STREAMS = 32
_KNOWN = ("torch.", "camotta.")
_COPIES = ("aten::_to_copy", "aten::copy_")
_ASSIGNMENTS = ("aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
# These read their error codes back.
_CHECKED = ("check_errors", "eigh", "eig", "svd", "pinv", "lstsq", "matrix_exp")


class Obstacles(OperatorMode):
    """Notes each operation that a graph cannot hold. It needs no GPU to find them.

    A capture that fails can leave the process's CUDA generator unusable, so none is tried blind.

    Attributes:
        borrowed: The memory that was used and not made. A graph keeps only its address, so that a
            tensor which a model's own cache drops would leave it reading freed memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []
        self.borrowed: list[torch.UntypedStorage] = []
        self._seen: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[list[str]]:
        def note(*_: Any, **__: Any) -> None:
            self.found.append("synchronize waits for the device")

        with ExitStack() as stack:
            for owner in (torch.cuda, torch.accelerator, torch.cuda.Stream, torch.cuda.Event):
                if "synchronize" in vars(owner):
                    stack.enter_context(replaced(owner, "synchronize", note))
            stack.enter_context(self)
            yield self.found

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.borrowed += self._unseen((args, kwargs))
        self._unseen(result := op(*args, **(kwargs or {})))
        name = op._schema.name
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        indices = args[1] if name in (*_ASSIGNMENTS, "aten::index") else ()
        masked = any(index is not None and index.dtype == torch.bool for index in indices)
        # With a Python number on the right, a masked assignment is a `masked_fill`.
        if masked and name in _ASSIGNMENTS and args[2].is_cpu and args[2].numel() == 1:
            masked = len(indices) > 1
        if torch.Tag.data_dependent_output in op.tags or name.partition("linalg_")[2] in _CHECKED:
            self.found.append(f"{name} reads a value back")
        elif masked or (torch.Tag.dynamic_output_shape in op.tags and not indices):
            self.found.append(f"{name} has a shape that depends on the data")
        elif name == "aten::lift_fresh" and (result.ndim or result.device.type != "cpu"):
            self.found.append("a tensor is made from Python values")
        elif len({x.device for x in tensors if x.ndim or name in _COPIES}) > 1:
            self.found.append(f"{name} moves data between devices")
        return result

    def _unseen(self, tree: Any) -> list[torch.UntypedStorage]:
        dense = (x for x in tree_leaves(tree) if getattr(x, "layout", None) == torch.strided)
        storages = {each._cdata: each for each in map(Tensor.untyped_storage, dense)}
        unseen = storages.keys() - self._seen
        self._seen |= unseen
        return [storages[key] for key in unseen]


def has_company() -> bool:
    """Whether another thread may use the GPU. During a capture, its random draws and its waits
    for the device would raise.

    Daemons count only while they are in code that imports torch, since notebooks, progress bars
    and data loaders all start some.
    """
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    frames = sys._current_frames()
    # This frame would refer to itself, and keep its callers' locals until a garbage collection.
    del frames[threading.get_ident()]

    def in_torch_code(thread: threading.Thread) -> bool:
        stack = traceback.walk_stack(frames[thread.ident]) if thread.ident in frames else ()
        modules = (frame.f_globals for frame, _ in stack if "torch" in frame.f_globals)
        return any(not each.get("__name__", "").startswith(_KNOWN) for each in modules)

    return any(
        in_torch_code(each) if each.daemon or each.name.startswith(THREAD_NAME) else True
        for each in others
    )


def record(run: Callable[[], Any], generator: Generator) -> tuple[Callable[[], object], Any]:
    """Capture `run`. Returns what replays it, and the outputs that each replay overwrites."""
    with torch.cuda.device(generator.device), _no_collection():
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream = _stream_for(graph, generator.device)
        if torch.__version__ < "2.14":  # From then on, a capture finds them by itself.
            graph.register_generator_state(generator)
            graph.register_generator_state(global_generator(generator.device))
        stream.wait_stream(outer)
        try:
            # This also resets the current stream, which torch leaves set when a capture fails.
            with torch.cuda.stream(stream):
                # Libraries set up workspaces for each stream, which they cannot do in a capture.
                run()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    outputs = run()
        finally:
            outer.wait_stream(stream)
    return graph.replay, outputs


def _stream_for(graph: torch.cuda.CUDAGraph, device: torch.device) -> torch.cuda.Stream:
    """One that no living graph came from. Destroying a graph frees its stream's cuBLAS workspace,
    into which any other graph from that stream would go on writing (pytorch#193402)."""
    if not (free := _free_streams(device)):
        gc.collect()
    if not free:
        raise RuntimeError(f"all {_STREAMS} streams hold a graph")
    weakref.finalize(graph, free.append, stream := free.pop())
    return stream


@functools.cache
def _free_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Of high priority, since the caller's own graphs as a rule come from the others."""
    return [torch.cuda.Stream(device, priority=-1) for _ in range(_STREAMS)]


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector could destroy another graph, which ends a capture (pytorch#161037)."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
