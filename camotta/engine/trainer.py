"""A run of gradient steps, and the trainer that takes them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor

from camotta.engine.sample import Example
from camotta.engine.student import State, Student
from camotta.storage.runs import StoredRun

BETAS = (0.9, 0.99)

# In rising order of concern.
Status = Literal["bare", "no steps", "adapted", "collapsed", "diverged"]
Losses = dict[str, Tensor]
# As torch's optimisers take them: "params", "lr", and any other of AdamW's options.
Groups = list[dict[str, Any]]


@dataclass
class Run:
    """Steps from the parameters `start` to those in `state`. They may be taken a few at a time.

    Attributes:
        history: Each step's losses.
        losses: The same by term, as they were when the steps last stopped.
        logits: The student's, if the latest step showed it the example's own image.
        fallback: The last such logits that were sound.
        parameters: By name, those of the student to which `groups` refer.
    """

    start: State
    steps: int
    groups: Groups = field(default_factory=list)
    examples: Iterator[Example] = field(default_factory=lambda: iter(()))
    status: Status = "no steps"
    history: list[Losses] = field(default_factory=list)
    losses: Losses = field(default_factory=dict)
    logits: Tensor | None = None
    fallback: Tensor | None = None
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    _paused: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.state = self.start
        self._between: tuple[State, float, State] | None = None

    @property
    def steps_left(self) -> int:
        return self.steps - len(self.history)

    def bind_parameters(self, parameters: Mapping[str, Tensor]) -> None:
        """Let the remaining steps update another student's `parameters`, matched by name."""
        if self.groups and parameters is not self.parameters:
            replacements = {old: parameters[name] for name, old in self.parameters.items()}
            self.groups = [
                group | {"params": [replacements[old] for old in group["params"]]}
                for group in self.groups
            ]
            self.parameters = parameters

    def taken_back(self, share: float) -> State:
        """The parameters that far back towards the start. Asking again gives the same object."""
        if self.state is self.start:
            return self.start
        if not self._between or self._between[0] is not self.state or self._between[1] != share:
            between = {name: x.lerp(self.start[name], share) for name, x in self.state.items()}
            self._between = self.state, share, between
        return self._between[2]

    def stored(self) -> StoredRun:
        offsets = {f"offsets/{name}": x - self.start[name] for name, x in self.state.items()}
        return offsets | {f"losses/{name}": x for name, x in self.losses.items()}

    @classmethod
    def restored(cls, stored: StoredRun, student: Student) -> "Run":
        offsets, losses = (
            {name.removeprefix(part): x for name, x in stored.items() if name.startswith(part)}
            for part in ("offsets/", "losses/")
        )
        losses = {name: term.to(student.device) for name, term in losses.items()}
        history = [dict(zip(losses, x, strict=True)) for x in zip(*losses.values(), strict=True)]
        run = cls(student.start, len(history), status="adapted", history=history, losses=losses)
        run.state = student.moved(run.start, offsets)
        return run

    def roll_back(self, status: Status) -> None:
        self.state, self.status, self.steps = self.start, status, len(self.history)


def by_term(history: list[Losses]) -> Losses:
    """From each step's losses to each loss's steps; NaN where a step had no such term."""
    terms = {name: term for step in history for name, term in step.items()}
    return {
        name: torch.stack([step[name] if name in step else term * torch.nan for step in history])
        for name, term in terms.items()
    }


class Trainer:
    """Puts the student where the run stands, and on leaving keeps in the run where it has got."""

    def __init__(self, student: Student, run: Run) -> None:
        self._student, self._run = student, run
        self._parameters = [each for group in run.groups for each in group["params"]]
        # A graph steps the very tensors that it was captured with, so an optimiser is reused.
        layout = repr([g | {"params": [*map(id, g["params"])], "lr": 0} for g in run.groups])
        self._optimiser = student.optimisers.get(layout, self._new_optimiser, capacity=4)
        self._moments = [x for state in self._optimiser.state.values() for x in state.values()]
        kinds = zip(*(state.values() for state in self._optimiser.state.values()), strict=True)
        self._changed = [*(list(group["params"]) for group in run.groups), *map(list, kinds)]

    def _new_optimiser(self) -> torch.optim.AdamW:
        device = self._student.device
        groups = [group | {"lr": torch.zeros((), device=device)} for group in self._run.groups]
        on_gpu = device.type == "cuda"
        optimiser = torch.optim.AdamW(groups, betas=BETAS, fused=True, capturable=on_gpu)
        # A step at a rate of 0 makes the moments.
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimiser.step()
        optimiser.zero_grad()
        return optimiser

    def __enter__(self) -> Self:
        self._student.load(self._run.state)
        self._optimiser.zero_grad()
        if self._run._paused:
            generator_state, *moments = self._run._paused
            self._student.generator.set_state(generator_state)
            torch._foreach_copy_(self._moments, moments)
        else:
            self._student.reseed()
            for moment in self._moments:
                moment.zero_()
        return self

    def __exit__(self, *_: object) -> None:
        run, student = self._run, self._student
        run.losses = by_term(run.history)
        if run.status == "adapted":
            run.state = student.state()
        if run.steps_left:
            run._paused = [student.generator.get_state(), *map(torch.clone, self._moments)]
        else:
            run._paused, run.examples, run.groups, run.parameters = [], iter(()), [], {}
            student.forget_anchors()
            if run.status == "adapted":
                # By way of its offsets, so that the run gives the same bits once it is stored.
                run.state = Run.restored(run.stored(), student).state

    def step(
        self, losses: Callable[[Student, Example], Losses], example: Example, static: bool
    ) -> None:
        run, student = self._run, self._student
        share = 1 - len(run.history) / run.steps if student.config.decay else 1
        for own, group in zip(self._optimiser.param_groups, run.groups, strict=True):
            own["lr"].fill_(share * group["lr"])
        update: Callable[[Example], Any] = partial(self._update, losses)
        if static:
            update = student.graphs.wrap(self._optimiser, update, self._changed)
        terms, run.logits = update(example)
        run.history.append(terms)
        run.status = "adapted"

    def _update(
        self, losses: Callable[[Student, Example], Losses], example: Example
    ) -> tuple[Losses, Tensor | None]:
        """Forward, backward and update, with no value read back and no changing shape."""
        with torch.enable_grad(), self._student.shown(example) as logits:
            terms = _checked(losses(self._student, example))
            total = sum(terms.values(), torch.zeros((), device=self._student.device))
        if total.requires_grad and self._parameters:
            total.backward(inputs=self._parameters)
            self._optimiser.step()
            self._optimiser.zero_grad()
        return {name: term.detach() for name, term in terms.items()}, next(iter(logits), None)


def _checked(terms: Losses) -> Losses:
    if not isinstance(terms, dict) or any(getattr(x, "ndim", 1) for x in terms.values()):
        raise TypeError('Method.losses must return a dict of scalar tensors: {"name": x.mean()}.')
    if terms and not any(term.requires_grad for term in terms.values()):
        raise ValueError("No term of Method.losses has a gradient; compute them from student(...).")
    return terms
