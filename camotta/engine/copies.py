"""The two working copies of a host, and how they are best run."""

from functools import cached_property

import torch
from torch import Tensor, nn

from camotta.config import Config
from camotta.engine import precision
from camotta.engine.recompute import recompute
from camotta.hosts import prompts
from camotta.hosts.gradients import uncut
from camotta.hosts.host import Host
from camotta.hosts.probe import probe
from camotta.hosts.prompts import Call
from camotta.hosts.wiring import Guide, Pass, Wiring
from camotta.isolation.context import forked, reseed
from camotta.isolation.replica import replicate
from camotta.isolation.worker import Worker


def norm_parameters(model: nn.Module, wiring: Wiring) -> dict[str, nn.Parameter]:
    """Scales and shifts of the norm layers on the way to the mask; without any, the biases."""
    norms: dict[str, nn.Parameter] = {}
    biases: dict[str, nn.Parameter] = {}
    for name, module in model.named_modules():
        own = dict(module.named_parameters(name, recurse=False))
        vectors = [p for p in own.values() if p.numel() == max(p.shape, default=1)]
        if name not in wiring.used:
            continue
        # Home-made norm layers are known by their name, or by holding just two like vectors.
        pair = len(vectors) == 2 and vectors[0].shape == vectors[1].shape
        if len(vectors) == len(own) and (pair or "norm" in type(module).__name__.lower()):
            norms |= own
        biases |= {key: p for key, p in own.items() if key.endswith("bias")}
    return norms or biases


def _plain_layout_if_constant(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """torch 2.11's GroupNorm crashes going backward from channels-last input with no gradient."""
    learning = torch.is_grad_enabled()
    return tuple(x.contiguous() if learning and not x.requires_grad else x for x in args)


class HostCopies:
    """The frozen one never changes; `model` shares its weights, except the `host_parameters`.

    Attributes:
        bfloat16: Whether passes run in bfloat16.
        precision: The same in words, with the reason if they do not.
    """

    def __init__(
        self, model: nn.Module, host: Host, config: Config, sample: Tensor, call: Call
    ) -> None:
        self.host, self.config, self.device = host, config, sample.device
        self.size = sample.shape[2], sample.shape[3]
        self._prompted = bool(host.prompts) or not prompts.is_understood(call, host)
        self._sample, self._call = sample, call
        self._use(precision.working_copy(model))
        image = call.normalisation.apply(sample)
        self.wiring, expected = self._frozen_worker.run(
            lambda frozen: probe(frozen, host, image, call.inputs)
        )
        self.bfloat16 = self._whole_host_autocasts = False
        self.precision = self._choose_precision(model, expected)

        student = replicate(self._frozen, lambda tensor: tensor)
        recompute(student, self.wiring, self.device)
        for module in student.modules():
            if isinstance(module, nn.GroupNorm):
                module.register_forward_pre_hook(_plain_layout_if_constant)
        own = student.named_parameters()
        everything = config.parameters == "all"
        adapted = dict(own) if everything else norm_parameters(student, self.wiring)
        self.host_parameters = {k: p for k, p in adapted.items() if p.is_floating_point()}
        originals = dict(model.named_parameters(remove_duplicate=False))
        for name, parameter in self.host_parameters.items():
            # Weights that adapt must keep float32's resolution.
            parameter.data = torch.empty_like(parameter, dtype=torch.float32).copy_(originals[name])
            parameter.requires_grad_()
        self._student_worker = Worker(student)

    @property
    def model(self) -> nn.Module:
        """The copy that the next adapting pass runs on."""
        return self._student_worker.model

    def _use(self, frozen: nn.Module) -> None:
        self._frozen, self._frozen_worker = frozen, Worker(frozen)

    def _choose_precision(self, model: nn.Module, expected: Tensor) -> str:
        if self.config.precision == "float32":
            return "float32, as configured"
        if not precision.has_bfloat16(self.device):
            return "float32: this hardware has no bfloat16"
        plain, encoder = self._frozen, self.wiring.encoder_module
        reasons: list[str] = []
        # SAM's encoder bears bfloat16, and the sines of its prompt encoder do not.
        for part in ("", encoder) if encoder else ("",):
            self._use(precision.in_bfloat16(model, part))
            self._whole_host_autocasts = not part
            if not (reason := self._objection_to_precision(expected)):
                self.bfloat16 = True
                return f"bfloat16 in {part} only: {reasons[0]}" if part else "bfloat16"
            reasons.append(reason)
        self._use(plain)
        self._whole_host_autocasts = False
        return f"float32: {reasons[0]}"

    def _objection_to_precision(self, expected: Tensor) -> str | None:
        try:
            logits = self.wiring.logits(self.frozen(self._sample, self._call).output)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            return f"the model fails in bfloat16 ({str(error).splitlines()[0]})"
        return (
            None if precision.agrees(logits, expected) else "the model's mask changes in bfloat16"
        )

    @cached_property
    def takes_batches(self) -> bool:
        """Whether views may pass together: no image's mask may depend on its neighbour."""
        sample, call = self._sample, self._call
        if self.wiring.heavy or self._prompted:
            return False
        try:
            # A model that draws random numbers must not notice which image asked first.
            with forked(self.device):
                reseed(self.device, 0)
                with_twin, with_other = (
                    self.frozen(torch.cat([sample, x]), call) for x in (sample, sample**3 / 2)
                )
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # Research code asserts, indexes or reshapes for one image only.
            return False
        alone = torch.allclose(with_twin.logits[0], with_other.logits[0], atol=1e-4)
        return alone and all(len(part) == 2 for part in with_twin.tensors)

    def frozen(self, pixels: Tensor, call: Call) -> Pass:
        with torch.no_grad():
            return self._run(self._frozen_worker, pixels, call, None)

    def _run(self, worker: Worker, pixels: Tensor, call: Call, guide: Guide | None) -> Pass:
        image = call.normalisation.apply(pixels)

        def run(model: nn.Module) -> Pass:
            with (
                precision.autocast(self.device, self._whole_host_autocasts),
                uncut(self.wiring.cut and torch.is_grad_enabled()),
            ):
                return self.wiring.run(model, self.host, image, call.inputs, guide)

        return worker.run(run)
