"""Start every pass from the same model, whatever the last one cached, counted or overwrote."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from camotta.hosts.gradients import checkpointing
from camotta.isolation.changes import Watch, all_equal
from camotta.isolation.draws import Shortcut
from camotta.isolation.replica import Copier, frozen_like

_SMALL_BYTES = 2**20


class Worker:
    """Runs a copy of a private `template`, and undoes whatever a pass has changed in it.

    The copy shares the template's weights, except those that its first pass wrote to. Tensors that
    require a gradient are the template's very own, so that steps move both.
    """

    def __init__(self, template: nn.Module) -> None:
        self._copier = Copier(template)
        fixed = [each for each in self._copier.tensors if not each.requires_grad]
        self._twins = {id(each): frozen_like(each, each.detach()) for each in fixed}
        self._written = [(self._twins[id(each)], each) for each in fixed]
        self._has_run = False
        # A later image may write to a buffer that the first left alone, so small ones all reset.
        self._buffers: list[Tensor] = []
        self._buffer_values: list[Tensor] = []
        # torch's attention takes another kernel when nothing screens it, and gives other bits.
        attends = any(isinstance(each, nn.MultiheadAttention) for each in template.modules())
        self._shortcut = Shortcut(not attends and all(x.is_cpu for x in self._copier.tensors))
        self._renew()

    def _renew(self) -> None:
        self._model = self._copier.copy(lambda tensor: self._twins.get(id(tensor), tensor))
        self._watch, self._changed = Watch(self._copier.copied), False

    @property
    def model(self) -> nn.Module:
        """Changes are undone only now, since a backward pass may run blocks again."""
        if self._changed:
            self._watch.restore()
            if not self._watch.is_unchanged():
                self._renew()
            self._changed = False
        return self._model

    def run[T](self, job: Callable[[nn.Module], T]) -> T:
        """`job(model)`, which may be run twice."""
        return self._shortcut.run(partial(self._run, job))

    def _run[T](self, job: Callable[[nn.Module], T]) -> T:
        # Through `.data`, as an earlier pass may still await its backward pass.
        for twin, value in self._written:
            twin.data = value.clone()
        if self._buffers:
            torch._foreach_copy_(self._buffers, self._buffer_values)
        try:
            with checkpointing(False):
                result = job(self.model)
        finally:
            self._changed = not self._watch.is_unchanged()
        if not self._has_run:
            self._share_what_was_not_written()
        return result

    def _share_what_was_not_written(self) -> None:
        pairs, self._written, self._has_run = self._written, [], True
        for twin, value in pairs:
            if not all_equal([(twin, value)]):
                self._written.append((twin, value))
            elif _is_small_buffer(value):
                self._buffers.append(twin.data)
                self._buffer_values.append(value)
            else:
                twin.data = value


def _is_small_buffer(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    return plain and tensor.nbytes <= _SMALL_BYTES
