"""The copy of the caller's model that takes the steps."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor, nn

from camotta.config import Config
from camotta.engine import precision
from camotta.engine.cache import Recent
from camotta.engine.copies import HostCopies
from camotta.engine.graphs import Graphs
from camotta.files import digest
from camotta.hosts import prompts
from camotta.hosts.host import Host
from camotta.hosts.prompts import Call
from camotta.hosts.wiring import Pass
from camotta.isolation.context import forked, reseed
from camotta.storage.fitted import Fitted

if TYPE_CHECKING:
    from camotta.engine.sample import Example

_ANCHOR_BYTES = 256 * 2**20
# More views keep a GPU busy, and a graph for each number of them would hold much memory.
_MOST_REPLAYED_VIEWS = 4

State = dict[str, Tensor]


class Student(HostCopies):
    """A private copy of the model for one input size. Call it with RGB images in [0, 1].

    Attributes:
        networks: The method's own.
        parameters: All that may adapt: the copy's, named "host.…", and those of `networks`.
        initial: Their values as the model and the networks came.
        start: The same after a fit, if there is one.
        call: The normalisation and prompts of the example or sample at hand.
        generator: For a method's random choices. It is seeded when a run starts.
    """

    def __init__(
        self, model: nn.Module, host: Host, config: Config, seed: int, probe: Tensor, call: Call
    ) -> None:
        super().__init__(model, host, config, probe, call)
        self.seed, self.call, self.generator = seed, call, Generator(self.device)
        self.graphs = Graphs(self.generator, self._obstacle_to_graphs())
        self.optimisers: Recent[torch.optim.AdamW] = Recent()
        self._anchors: dict[Hashable, Pass] = {}
        self._shown: tuple[Tensor | None, list[Tensor]] = None, []

    def attach(self, make: Callable[["Student"], nn.Module], fitted: Fitted | None) -> None:
        """Add a method's networks, and what a fit learned."""
        self.fitted = fitted
        # A fit counts from their random start, which must be the same on every device.
        with torch.device("cpu"):
            self.networks = networks = make(self).to(self.device)
        for network in networks.children() if self.bfloat16 else ():
            precision.autocast_forward(network, self.device)
        self.parameters = {f"host.{name}": p for name, p in self.host_parameters.items()}
        self.parameters |= {n: p for n, p in networks.named_parameters() if p.requires_grad}
        self.initial = self.state()
        self.start = self.moved(self.initial, fitted.offsets) if fitted else self.initial

    def _obstacle_to_graphs(self) -> str | None:
        if not self.config.cuda_graphs:
            return "as configured"
        if self.wiring.heavy:
            return "the model is large enough to keep the GPU busy"
        return "the model takes prompts" if self._prompted else None

    def __call__(
        self, image: Tensor, call: Call | None = None, guidance: Tensor | None = None
    ) -> Pass:
        """Given `guidance`, each stage's tokens become `networks(stage, tokens, guidance)`."""
        steer = None if guidance is None else partial(self.networks, guidance=guidance)
        return self._noted(image, self._run(self._student_worker, image, call or self.call, steer))

    def together(self, images: list[Tensor], guidance: Tensor | None = None) -> list[Pass]:
        """A pass on each image, less its stages. They share one batch if the model bears it."""
        if len(images) < 2 or not self.takes_batches:
            return [self(image, None, guidance) for image in images]
        passes = self(torch.cat(images), None, guidance).split(len(images))
        return list(map(self._noted, images, passes))

    @property
    def batches_views(self) -> bool:
        """A CPU is as busy with one view as with several."""
        return precision.favours_batches(self.device)

    def logits(
        self, images: Sequence[Tensor], calls: Sequence[Call], guidance: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        """For each (1, 3, H, W) image, by the quickest way that needs no gradient."""

        def eager(*args: Any) -> Tensor:
            return self(*args).logits

        replayed = self.graphs.wrap("logits", eager)
        if len(images) < 2 or not self.batches_views or not self.takes_batches:
            return list(map(replayed, images, calls, guidance))
        run = replayed if len(images) <= _MOST_REPLAYED_VIEWS else eager
        given = [each for each in guidance if each is not None]
        return run(torch.cat(list(images)), calls[0], torch.cat(given) if given else None).split(1)

    def infer(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Likewise for a function of those tensors and the `networks` alone."""
        return self.graphs.call(function, *tensors)

    def anchor(self, image: Tensor, call: Call | None = None) -> Pass:
        """The pass of the model as it came, which is remembered until the run ends."""
        call = call or self.call
        key = digest([image]), call.normalisation, prompts.identity(call.inputs)
        if key in self._anchors:
            return self._anchors[key]
        # A model that draws random numbers must not notice whether this pass was skipped.
        with forked(self.device):
            reseed(self.device, 0)
            anchor = self.frozen(image, call)._replace(output=None)
        # Images come round in turn, so dropping the oldest would drop each just before its turn.
        if (len(self._anchors) + 1) * sum(x.nbytes for x in anchor.tensors) <= _ANCHOR_BYTES:
            self._anchors[key] = anchor
        return anchor

    def forget_anchors(self) -> None:
        self._anchors.clear()

    def forget_steps(self) -> None:
        """A step's graph holds the memory of a whole backward pass."""
        for optimiser in self.optimisers.values.values():
            self.graphs.forget(optimiser)

    @contextmanager
    def shown(self, example: "Example") -> Iterator[list[Tensor]]:
        """Calls get the example's prompts. Yields a list of the logits for its own image."""
        self.call, self._shown = example.call, (example.image, [])
        try:
            yield self._shown[1]
        finally:
            self._shown = None, []

    def _noted(self, image: Tensor, seen: Pass) -> Pass:
        if image is self._shown[0]:
            self._shown[1].append(seen.logits.detach())
        return seen

    def reseed(self) -> None:
        self.generator.manual_seed(self.seed)
        reseed(self.device, self.seed)

    def state(self) -> State:
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def load(self, state: State) -> None:
        if own := self.parameters:
            torch._foreach_copy_(list(own.values()), [state[name] for name in own])

    def moved(self, state: State, offsets: State) -> State:
        return state | {
            name: value + offsets[name].to(self.device)
            for name, value in state.items()
            if name in offsets and offsets[name].shape == value.shape
        }

    def select(self, wanted: Callable[[str], bool]) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.parameters.items() if wanted(name)]

    def in_decoder(self, name: str) -> bool:
        """Whether that parameter is the model's, and comes after its last stage."""
        layer = name.removeprefix("host.").rpartition(".")[0]
        return name.startswith("host.") and layer not in self.wiring.encoder
