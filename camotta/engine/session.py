"""The set-up that outlives a call: the model's copy, its students and their finished runs.

Nothing here keeps the caller's model alive, and all of it is dropped when that model changes,
except the runs of a model whose weights and output are still the same.
"""

import math
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from camotta.config import Config
from camotta.engine.cache import Recent
from camotta.engine.sample import Sample
from camotta.engine.student import State, Student
from camotta.engine.trainer import Run
from camotta.files import digest, stable_repr
from camotta.hosts import captures, normalisation, prompts, wiring
from camotta.hosts.host import Host
from camotta.hosts.normalisation import CENTRED, IMAGENET, UNIT, Normalisation
from camotta.hosts.preparation import prepare
from camotta.hosts.prompts import Call
from camotta.imaging.photos import Photo
from camotta.imaging.references import generated_references, picked
from camotta.imaging.scenes import scene
from camotta.isolation.changes import marks
from camotta.isolation.context import reseed
from camotta.isolation.defaults import float32_by_default
from camotta.isolation.replica import device_of
from camotta.isolation.snapshot import Snapshot
from camotta.isolation.worker import Worker
from camotta.storage.fitted import Fitted
from camotta.storage.identity import Fingerprint, Identity
from camotta.storage.run_settings import format_run_settings
from camotta.storage.runs import Learned, RunStore, StoredRun

_RUN_BYTES, _MOST_RUNS = 256 * 2**20, 16
# Calling everything foreground scores about half of this.
_LEAST_OVERLAP = 0.3
# Steps on a ResNet-18 take 1.5 kB a pixel. The reduced size is a multiple of 14 and of 64.
_MAX_UNREDUCED_PIXELS = 1_100_000
_REDUCED_STEP_SIZE = (448, 448)


class RunKey(NamedTuple):
    """What a run depends on, within a session."""

    size: tuple[int, ...]
    context: Hashable | None
    method: Hashable | None
    steps: int

    @property
    def is_general(self) -> bool:
        """Whether the run owes nothing to the image that called for it."""
        return self.context is not None and self.method is not None


@dataclass
class Setup:
    """All that a session is made from, besides the model. Of the `method` it uses `networks`."""

    host: Host
    config: Config
    seed: int
    method: Any = field(compare=False)
    fitted: Fitted | None = field(default=None, compare=False)
    cache: Path | None = None
    learned: Learned | None = field(default=None, compare=False)
    uses_legacy_feature: bool = False
    _marks: list[object] = field(init=False)

    def __post_init__(self) -> None:
        # Held, so that no other object can take the id of one.
        self._held = [type(self.method), self.fitted, *tree_leaves(vars(self.method))]
        self._marks = marks(self._held)


@dataclass
class ReusableWork:
    """What a session passes to its successor if the model's weights and output are the same.

    Attributes:
        preferences: The results of `Session.preferred_normalisation`.
        fingerprint: The model's when the first of this work was done, for `probe_inputs`.
    """

    runs: Recent[Run] = field(default_factory=Recent)
    preferences: Recent[Normalisation | None] = field(default_factory=Recent)
    fingerprint: Fingerprint | None = None
    probe_inputs: Mapping[str, Any] = field(default_factory=dict)


class Session:
    def __init__(self, model: nn.Module, setup: Setup, work: ReusableWork | None = None) -> None:
        self.setup, self.host, self.config, self.seed = setup, setup.host, setup.config, setup.seed
        fitted = setup.fitted
        self.fitted = fitted if fitted and fitted.offsets_for(model, self.host) else None
        self.snapshot = Snapshot(model)
        self.model, self.device = self.snapshot.model, device_of(model)
        dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
        self._dtype = next(dtypes, torch.float32)
        self._described_method = stable_repr((type(setup.method).__name__, vars(setup.method)))
        self._bare: Worker | None = None
        self._students: Recent[Student] = Recent()
        self._step_students: Recent[Student | None] = Recent()
        self._work = work or ReusableWork()
        self._process_id = os.getpid()
        stored = self.fitted or (setup.learned if setup.learned and self.store.from_file else setup)
        self.uses_legacy_feature = stored.uses_legacy_feature

    def serves(self, model: nn.Module, setup: Setup) -> bool:
        # At a fork, another thread may have been in the middle of a pass on the copies.
        same_process = self._process_id == os.getpid()
        return same_process and setup == self.setup and self.snapshot.matches(model)

    def get_reusable_work(self, model: nn.Module, setup: Setup) -> ReusableWork | None:
        """Return this session's runs if they are valid for a `model` that it no longer `serves`."""
        work, fingerprint = self._work, self._work.fingerprint
        if fingerprint is None or fingerprint.answer is None or setup != self.setup:
            return None
        if not self.snapshot.has_same_weights(model):
            return None
        identity = Identity(model, self.host, work.probe_inputs)
        return None if identity.difference(fingerprint, same_call=True) else work

    def _record_fingerprint(self, call: Call) -> None:
        """The copy shares globals and hooks' settings with the model, so this cannot wait."""
        if self._work.fingerprint is None:
            aligned = prompts.aligned(self.host)
            inputs = {name: value for name, value in call.inputs.items() if name not in aligned}
            self._work.fingerprint = Identity(self.model, self.host, inputs).fingerprint
            self._work.probe_inputs = inputs

    @cached_property
    def store(self) -> RunStore:
        host = self.host
        fit = digest(x for _, x in sorted(self.fitted.offsets.items())) if self.fitted else None
        settings = format_run_settings(host, self.config, self.seed, fit, self._described_method)
        return RunStore(self.model, host, settings, self.setup.cache, self.setup.learned)

    def samples(self, images: Sequence[Photo], inputs: Mapping[str, Any]) -> Iterator[Sample]:
        for index, image in enumerate(images):
            prepared = prepare(image, self.model, self.host, self.device)
            yield Sample.of(self, prepared, inputs, index, len(images))

    def student(self, size: tuple[int, ...], call: Call) -> Student:
        def make() -> Student:
            # The probe sees a generated scene, so that no user's image shapes later results.
            # Values in [0, 1] are in range under every convention.
            both = torch.cat(scene(96, seed=3))[None].to(self.device)
            probe, mask = F.interpolate(both, size, mode="bilinear").split(3, dim=1)
            convention = normalisation.declared(self.host) or UNIT
            probing = prompts.standing_in(Call(convention, call.inputs), self.host, mask)
            # A fit's offsets count from the random start of its own seed.
            reseed(self.device, (self.fitted or self).seed)
            with self.snapshot.trial():
                student = Student(self.model, self.host, self.config, self.seed, probe, probing)
            if self.uses_legacy_feature:
                student.wiring = replace(student.wiring, feature=student.wiring.legacy_feature)
            student.attach(self.setup.method.networks, self.fitted)
            return student

        # A student's graphs hold the scalars that `forward` captured when they were recorded.
        scalars = filter(captures.is_plain, captures.surroundings(self.host))
        key = tuple(size), prompts.is_understood(call, self.host), *call.inputs, *scalars
        return self._students.get(key, make, capacity=2)

    def get_step_student(self, sample: Sample) -> Student:
        """Return the student that takes the steps on synthetic images for `sample`.

        For a very large input it has a smaller size, if the model accepts that with the same
        adaptable parameters.
        """

        def build_student() -> Student | None:
            try:
                student = self.student(_REDUCED_STEP_SIZE, sample.call)
            except (RuntimeError, ValueError, AssertionError):  # The model has a fixed input size.
                return None
            return (
                student if _get_shapes(student.start) == _get_shapes(sample.student.start) else None
            )

        if math.prod(sample.student.size) <= _MAX_UNREDUCED_PIXELS:
            return sample.student
        key = sample.student.size, sample.context
        return self._step_students.get(key, build_student, capacity=1) or sample.student

    def recall(self, key: RunKey, student: Student) -> Run | None:
        """Takes the run out, so that a call that raises leaves no half-made step behind."""
        if (run := self._work.runs.values.pop(key, None)) is None:
            stored = self.store.get(key, _machine(student)) if key.is_general else None
            return Run.restored(stored, student) if stored else None
        if _get_shapes(run.start) != _get_shapes(student.start):
            return None
        run.bind_parameters(student.parameters)
        return run

    def remember(self, key: RunKey, run: Run, student: Student, advanced: bool) -> None:
        if run.steps:
            self._record_fingerprint(student.call)
        size = sum(tensor.nbytes for tensor in run.state.values())
        self._work.runs.get(key, lambda: run, min(_RUN_BYTES // max(size, 1), _MOST_RUNS))
        if advanced and not run.steps_left:
            student.forget_steps()
        if advanced and _is_worth_storing(key, run):
            self.store.put(key, _machine(student), run.stored())

    def stored_runs(self) -> dict[str, StoredRun]:
        runs = self._work.runs.values.items()
        own = ((key, run) for key, run in runs if _is_worth_storing(key, run))
        return {**self.store.from_file, **{self.store.name(k): run.stored() for k, run in own}}

    def bare_logits(self, student: Student, image: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """The model's own prediction, in its own precision and at its own size."""
        bare = self._bare = self._bare or Worker(self.model)

        def run(image: Tensor, inputs: Mapping[str, Any]) -> Tensor:
            with float32_by_default(False):
                output = bare.run(lambda model: wiring.call(model, self.host, image, inputs))
            return student.wiring.logits(output)

        reseed(self.device, self.seed)
        return student.graphs.wrap("bare", run)(image.to(self._dtype), inputs)

    def preferred_normalisation(self, student: Student, call: Call) -> Normalisation | None:
        """The one under which the model best finds the animals of generated scenes, if it does.

        [-1, 1] is not tried: it lies between the others, and detectors bear a factor of two well.
        """

        def ask() -> Normalisation | None:
            self._record_fingerprint(call)
            student.reseed()
            scenes, host = generated_references(student.size), self.host
            overlaps = {x._replace(channels=host.channels): 0.0 for x in (UNIT, CENTRED, IMAGENET)}
            for reference in scenes:
                pixels, truth = picked(reference, student.size, self.device).split(3, 1)
                for each in overlaps:
                    prompted = prompts.standing_in(Call(each, call.inputs), host, truth)
                    mask = student.frozen(pixels, prompted).logits.sigmoid()
                    overlaps[each] += float(mask.minimum(truth).sum() / mask.maximum(truth).sum())
            best = max(overlaps, key=overlaps.__getitem__)
            return best if overlaps[best] > _LEAST_OVERLAP * len(scenes) else None

        # An undeclared prompt would mislead it.
        context = prompts.context(call._replace(normalisation=UNIT), self.host)
        return (
            None
            if context is None
            else self._work.preferences.get((student.size, context), ask, 64)
        )


def _get_shapes(state: State) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items()}


def _is_worth_storing(key: Any, run: Run) -> bool:
    return key.is_general and run.status == "adapted" and not run.steps_left


def _machine(student: Student) -> str:
    return f"{student.device.type}, {student.precision}, {student.wiring.feature}"
