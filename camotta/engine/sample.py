"""A test image, and what one step learns from."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from camotta.engine.graphs import shared_graphs
from camotta.hosts import prompts
from camotta.hosts.host import HostError
from camotta.hosts.preparation import Prepared
from camotta.hosts.prompts import Call
from camotta.hosts.wiring import Pass
from camotta.imaging.diagnosis import Diagnosis, judge, measure

if TYPE_CHECKING:
    from camotta.engine.session import Session


class Example(NamedTuple):
    """Images are (1, 3, H, W), RGB in [0, 1].

    Attributes:
        call: The normalisation and prompts that go with `image`.
        target: What `image` should look like: itself, or the clean reference that it was made from.
        bare: The bare model's logits, if `image` is the test image.
        anchor: The bare model's pass on `target`, if that is a reference.
        real: Whether that reference is one of the user's photos, whose true `mask` may be known.
        prepared: What the method's `prepare` made of `image`.
    """

    image: Tensor
    call: Call
    target: Tensor
    bare: Tensor | None = None
    anchor: Pass | None = None
    real: bool = False
    mask: Tensor | None = None
    prepared: Any = None


class Sample:
    """One image of a call. Each fact about it is found when first needed."""

    def __init__(self, session: "Session", image: Prepared, call: Call) -> None:
        self.session, self.image, self.call = session, image, call
        self.student = session.student(image.tensor.shape[-2:], call)

    @classmethod
    def of(
        cls, session: "Session", image: Prepared, inputs: Mapping[str, Any], *place: int
    ) -> "Sample":
        """`place` is the image's index, and how many images the inputs are for."""
        return cls(session, image, prompts.call_for(image, session.host, inputs, *place))

    def settle_normalisation(self) -> None:
        """Let the model choose among the guesses, before the pixels are first used."""
        if len(self.image.guesses) > 1:
            preferred = self.session.preferred_normalisation(self.student, self.call)
            if preferred in self.image.guesses:
                self.image = replace(self.image, normalisation=preferred)
                self.call = self.call._replace(normalisation=preferred)

    @property
    def pixels(self) -> Tensor:
        """(1, 3, H, W) RGB in [0, 1], at the model's size."""
        return self.image.pixels

    @cached_property
    def context(self) -> Hashable | None:
        """What the call holds besides the image, or None if that may be tied to the image."""
        return prompts.context(self.call, self.session.host)

    @cached_property
    def bare(self) -> Tensor:
        """The model's own logits, at the size that it gives them."""
        return self.session.bare_logits(self.student, self.image.tensor, self.call.inputs)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        graphs = shared_graphs(self.session.device, self.session.config.cuda_graphs)
        return judge(graphs.call(measure, self.pixels), self.image.photo)

    @property
    def faults_found(self) -> tuple[str, ...]:
        """None, if the method has not looked for any."""
        return self.diagnosis.faults if "diagnosis" in vars(self) else ()


def require_finite(finite: bool) -> None:
    """For the bare logits. The caller looks, as it has other things to read in the same wait."""
    if not finite:
        raise HostError("The model returns NaN or infinity for this image; try it in float32.")
