"""The last defence of the caller's model, for routes to it that no copy can follow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from camotta.hosts.host import HostError
from camotta.isolation.contents import Contents, Kind, is_layer, kind_of


def _refusal(what: str) -> HostError:
    return HostError(
        f"{what} is reached in a way that camotta cannot turn to its copy, so going on could "
        "change your model. Reach every layer through `self`, or through the first argument of "
        "Host(forward=...)."
    )


class Guard:
    """Refuses to call a model's layers, or to compute with its tensors."""

    def __init__(self, contents: Contents) -> None:
        everything = (contents.held | contents.outside).values()
        self._layers = WeakIdKeyDictionary()
        self._layers.update((layer, True) for layer in filter(is_layer, everything))
        self._tensors = {k: x for k, x in contents.held.items() if kind_of(x) is Kind.TENSOR}

    @contextmanager
    def active(self) -> Iterator[None]:
        """In this thread only: another may well be using the model."""
        thread = threading.current_thread()

        def refuse_original(layer: nn.Module, _: Any) -> None:
            if threading.current_thread() is thread and layer in self._layers:
                raise _refusal(f"Your model's own {type(layer).__name__}")

        hook = nn.modules.module.register_module_forward_pre_hook(refuse_original)
        with hook, _Forbidding(set(self._tensors)):
            yield


class _Forbidding(TorchFunctionMode):
    def __init__(self, tensors: set[int]) -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._tensors.isdisjoint(map(id, tree_leaves((args, kwargs)))):
            raise _refusal("One of your model's own tensors")
        return func(*args, **(kwargs or {}))
