"""`Method`: the hooks through which the loop in `adapter.py` learns what to do."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from camotta.config import Config
from camotta.engine.sample import Example, Sample, require_finite
from camotta.engine.student import State, Student
from camotta.engine.trainer import Groups, Losses, Run, Status
from camotta.imaging.pictures import Picture
from camotta.imaging.summaries import Summary, summarise

_COLLAPSE_FACTOR = 20


class Prediction(NamedTuple):
    """One image's logits, at any size.

    Attributes:
        edges: The picture along whose edges they are brought to full size, if they are.
        losses: Those of any steps that the prediction itself took.
        kept: Whether those steps made the logits. It is a tensor, so that nothing waits for it.
        status: In place of the run's.
    """

    logits: Tensor
    reconstruction: Tensor | None = None
    edges: Picture | None = None
    losses: Mapping[str, Tensor] = MappingProxyType({})
    status: Status | None = None
    kept: Tensor | None = None


class Method(ABC):
    """A way to adapt. With only `losses` given, each image gets `iters` steps on itself.

    Several adapters may share one, so what it learns belongs in its `networks`.

    Example:
        >>> class Entropy(camotta.Method):
        ...     def losses(self, student, example):
        ...         return {"entropy": entropy(student(example.image).logits).mean()}
    """

    #: Used if the caller gives none.
    config: ClassVar[Config] = Config()
    #: The fields of `Config` that act. Setting another gives a warning.
    settings: ClassVar[frozenset[str]] = frozenset(
        {"parameters", "learning_rate", "decay"}
        | {"precision", "stretch", "cuda_graphs", "images_at_once"}
    )
    #: Whether `losses` runs the same operations at every step, so that a GPU may replay them. A
    #: subclass may count its steps or read a schedule, and so does not inherit this.
    static: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.static = vars(cls).get("static", False)

    @abstractmethod
    def losses(self, student: Student, example: Example) -> Losses:
        """Named scalar terms, whose sum one step lowers."""

    def networks(self, student: Student) -> nn.Module:
        """Any networks of the method's own, whose parameters adapt too."""
        return nn.Module()

    def steps(self, student: Student, sample: Sample, iters: int) -> int:
        return iters if student.config.learning_rate else 0

    def key(self, sample: Sample) -> Hashable | None:
        """Images with one key share one run. With None, the steps are this image's alone."""
        return None

    def examples(self, student: Student, sample: Sample) -> Iterator[Example]:
        pixels, bare = sample.pixels, F.interpolate(sample.bare, student.size, mode="bilinear")
        prepared = self.prepare(student, pixels)
        return itertools.repeat(Example(pixels, sample.call, pixels, bare, prepared=prepared))

    def prepare(self, student: Student, image: Tensor) -> Any:
        """Tensors for `Example.prepared`, which no step changes."""
        return None

    def parameter_groups(self, student: Student, examples: Iterator[Example]) -> Groups:
        """What AdamW moves, and how fast. It may try some of the examples first."""
        return [{"params": list(student.parameters.values()), "lr": student.config.learning_rate}]

    def check(self, student: Student, run: Run, example: Example) -> Status | None:
        """After each step: what has gone wrong, if anything. That ends the run and undoes it."""
        if run.logits is None or example.bare is None:
            return None if all(x.isfinite() for x in run.history[-1].values()) else "diverged"
        now, bare = summarise(run.logits, example.bare)
        require_finite(bare.finite)
        if not (status := failure(now, bare)):
            run.fallback = run.logits
        return status

    def adopted(self, run: Run, sample: Sample) -> State:
        """The parameters to predict that image with."""
        return run.state

    def logits(self, student: Student, sample: Sample) -> Tensor:
        """A fresh pass after the last step."""
        return student(sample.pixels).logits

    def predict(
        self, student: Student, samples: Sequence[Sample], run: Run, iters: int
    ) -> list[Prediction]:
        """For the images that share a run. The student has the `adopted` parameters."""
        predictions = []
        for sample in samples:
            student.call = sample.call
            predictions.append(Prediction(self.logits(student, sample)))
        return predictions

    def guide_status(self, config: Config) -> str:
        """The guide's name, or "none" with the reason."""
        return "none, as configured"

    def describe_refiner(self, config: Config) -> str:
        """The value of `Result.refiner`."""
        return "none"


def failure(now: Summary, start: Summary) -> Status | None:
    """A mask has collapsed if nearly all of the object, or of the background, has vanished."""
    if not now.finite:
        return "diverged"
    shares = (now.share, start.share), (1 - now.share, 1 - start.share)
    return "collapsed" if any(new * _COLLAPSE_FACTOR < old for new, old in shares) else None
