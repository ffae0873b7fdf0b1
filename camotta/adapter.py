"""`adapt`, `Adapter` and `Stream`: the library's front door, and the loop behind it."""

import copy
import logging
import math
import multiprocessing.context
import numbers
import os
import pickle
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice, repeat
from operator import attrgetter
from typing import Any, Self, overload, override

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset
from torch.utils.weak import WeakIdKeyDictionary
from tqdm.auto import tqdm

from camotta.config import Config
from camotta.engine.sample import Example, Sample
from camotta.engine.session import RunKey, Session, Setup
from camotta.engine.student import State, Student
from camotta.engine.trainer import Run, Trainer, by_term
from camotta.exporting import Exported
from camotta.hosts import captures, presets
from camotta.hosts.host import Host
from camotta.imaging import photos
from camotta.isolation.context import isolated, lock_for
from camotta.isolation.determinism import deterministic
from camotta.isolation.replica import device_of, unwrap
from camotta.methods import Algorithm1, Method, Prediction, Replay
from camotta.methods.fallbacks import checked
from camotta.result import Result
from camotta.storage import adapter_file
from camotta.storage.fitted import Fitted
from camotta.storage.identity import Identity
from camotta.storage.runs import Learned, cache_folder
from camotta.training.fitting import fitting_examples

Single = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Cache = bool | str | os.PathLike[str]
Several = list[Any] | tuple[Any, ...]

_log = logging.getLogger("camotta")
# Lets `adapt` in a loop reuse its set-up, which goes when the model does.
_SESSIONS = WeakIdKeyDictionary()
_SECONDS_BEFORE_PROGRESS = 2
_MAX_CPU_STEP_PIXELS = 2_400_000


def _descend(method: Method, student: Student, run: Run, count: int, progress: bool = True) -> None:
    """The loop. It takes up to `count` of the steps that the run has left."""
    count, hidden = min(count, run.steps_left), None if progress else True
    examples = islice(run.examples, count)
    bar = tqdm(examples, "camotta", count, False, disable=hidden, delay=_SECONDS_BEFORE_PROGRESS)
    with deterministic(student.device), Trainer(student, run) as trainer, bar:
        for example in bar:
            trainer.step(method.losses, example, method.static)
            if status := method.check(student, run, example):
                _log.info("The steps are undone after %d: %s.", len(run.history), status)
                run.roll_back(status)
                break


def _new_run(method: Method, student: Student, examples: Iterator[Example], steps: int) -> Run:
    _log.info("%s takes %d steps.", type(method).__name__, steps)
    if student.device.type == "cpu" and math.prod(student.size) > _MAX_CPU_STEP_PIXELS:
        raise ValueError(
            f"{type(method).__name__} would take optimizer steps at {student.size[1]}x"
            f"{student.size[0]}, and their limit on a CPU is {_MAX_CPU_STEP_PIXELS / 1e6} "
            "megapixels. Resize the tensor, or pass a uint8 image with host=Host(size=...)."
        )
    with deterministic(student.device):
        groups = method.parameter_groups(student, examples)
        return Run(student.start, steps, groups, examples, parameters=student.parameters)


class Adapter:
    """Adapts one model to each image it is given, without ever changing that model.

    Args:
        model: Any network that maps (B, 3, H, W) images to a foreground map.
        host: Whatever about the model cannot be detected, and is not in its preset.
        config: The method's settings.
        seed: Fixes every random choice.
        method: What is learned. The default is `Replay`, or `Algorithm1` if `config` says so.
        cache: Keep what the default learns in the user's cache folder, or in that folder.
    """

    def __init__(
        self,
        model: nn.Module,
        host: Host | None = None,
        config: Config | None = None,
        seed: int = 0,
        *,
        method: Method | None = None,
        cache: Cache = False,
    ) -> None:
        _check_types(model=model, host=host, config=config, seed=seed, method=method)
        self._method, self.host = method, host or Host()
        self.config = config or (method or Replay).config
        _warn_of_idle_settings(self.config, self.method)
        captures.refuse_captured_model(self.host, model)
        self.model, self.seed = unwrap(model), int(seed)
        self.host = presets.complete(self.host, self.model)
        self.cache = cache_folder(cache)
        self.learned: Learned | None = None
        self._kept: Session | None = None
        # A model may come with a fit, which was made for restored images and replayed steps.
        suits = self.config.restore and isinstance(self.method, Replay)
        self.fitted: Fitted | None = getattr(self.model, "camotta_fit", None) if suits else None

    @property
    def method(self) -> Method:
        return self._method or (Replay() if self.config.replay else Algorithm1())

    @overload
    def __call__(self, image: Single, iters: int = 30, **model_inputs: Any) -> Tensor: ...
    @overload
    def __call__(self, image: Several, iters: int = 30, **model_inputs: Any) -> list[Tensor]: ...
    def __call__(self, image: Any, iters: int = 30, **model_inputs: Any) -> Any:
        """Foreground probabilities, (B, 1, H, W); a list of images gives a list of masks."""
        with isolated(device_of(self.model)):
            masks = list(map(attrgetter("mask"), self._results(image, iters, model_inputs)))
            if isinstance(image, list | tuple):
                return masks
            return masks[0] if len(masks) == 1 else torch.cat(masks)

    @overload
    def run(self, image: Single, iters: int = 30, **model_inputs: Any) -> Result: ...
    @overload
    def run(self, image: Several, iters: int = 30, **model_inputs: Any) -> list[Result]: ...
    def run(self, image: Any, iters: int = 30, **model_inputs: Any) -> Any:
        """Like a call, but returns the masks with all that led to them."""
        with isolated(device_of(self.model)):
            results = list(self._results(image, iters, model_inputs))
            return results if isinstance(image, list | tuple) else Result.join(results)

    def _results(
        self, images: photos.Images, iters: int, model_inputs: Mapping[str, Any]
    ) -> Iterator[Result]:
        check_count("iters", iters, least=0)
        session = self._session()
        samples = session.samples(photos.split(images), model_inputs)
        if iters == 0:
            yield from map(Result.of_bare_model, samples)
        while batch := list(islice(samples, self.config.images_at_once)):
            runs = list(map(self._learn, batch, repeat(iters)))
            yield from self._finish(batch, runs, iters)
        # A method may change its own attributes as it works, which is no change of the user's.
        session.setup = self._setup()

    def _finish(self, samples: list[Sample], runs: list[Run], iters: int) -> list[Result]:
        """Images that share a run and its parameters share their passes."""
        groups: dict[Hashable, tuple[Run, State, list[Sample]]] = {}
        for sample, run in zip(samples, runs, strict=True):
            state = self.method.adopted(run, sample)
            groups.setdefault((id(run), id(state)), (run, state, []))[2].append(sample)
        seen: dict[Sample, Prediction] = {}
        for run, state, group in groups.values():
            group[0].student.load(state)
            seen.update(zip(group, self._predict(group, run, iters), strict=True))
        guide = self.method.guide_status(self.config)
        refiner = self.method.describe_refiner(self.config)
        return [Result.of(sample, seen[sample], guide, refiner) for sample in samples]

    def _learn(self, sample: Sample, iters: int) -> Run:
        """The run for that image, finished."""
        key, run, student = self._recall(sample, iters)
        if left := run.steps_left:
            _descend(self.method, student, run, left)
        if key.is_general:
            sample.session.remember(key, run, student, advanced=left > 0)
        return run

    def _recall(self, sample: Sample, iters: int) -> tuple[RunKey, Run, Student]:
        """The run for that image as an earlier call left it, or else a new one, and its student."""
        sample.settle_normalisation()
        method, student = self.method, sample.student
        steps = method.steps(student, sample, iters)
        key = RunKey(student.size, sample.context, method.key(sample), steps)
        # Only the default method's steps never see the image, and so may have another size.
        if steps and type(method).examples is Replay.examples:
            student = sample.session.get_step_student(sample)
        if (run := sample.session.recall(key, student)) or not steps:
            return key, run or Run(student.start, 0), student
        student.load(student.start)
        student.reseed()
        return key, _new_run(method, student, method.examples(student, sample), steps), student

    def _predict(self, samples: list[Sample], run: Run, iters: int) -> list[Prediction]:
        student = samples[0].student
        # A model that draws random numbers must not notice whether the steps were recalled.
        student.reseed()
        predictions = self.method.predict(student, samples, run, iters)
        return checked(self.method, run, samples, predictions)

    def _setup(self) -> Setup:
        # A change in the code of the user's own method or parts could not be told.
        cache = self.cache if self.method == Replay() else None
        settings = self.host, self.config, self.seed, self.method
        return Setup(*settings, self.fitted, cache, self.learned)

    def _session(self) -> Session:
        """The one for the model and the settings as they are now."""
        setup = self._setup()
        if not (self._kept and self._kept.serves(self.model, setup)):
            work = self._kept.get_reusable_work(self.model, setup) if self._kept else None
            # The old one goes first, so that two copies of the model never exist at once.
            self._kept = None
            self._kept = Session(self.model, setup, work)
        return self._kept

    def _collect_finished_runs(self) -> Learned | None:
        if not (self._kept or self.learned):
            return None
        with isolated(device_of(self.model)):
            session = self._session()
            if not (runs := session.stored_runs()):
                return None
        fingerprint = Identity(self.model, self.host).fingerprint
        return Learned(runs, fingerprint, session.uses_legacy_feature)

    def __getstate__(self) -> dict[str, Any] | bytes:
        """Replace the session, which holds hooks and closures, with its finished runs."""
        state = vars(self) | {"_kept": None, "learned": self._collect_finished_runs()}
        # torch would pass a file descriptor for each tensor, and forkserver allows about 250.
        return pickle.dumps(state) if multiprocessing.context.get_spawning_popen() else state

    def __setstate__(self, state: dict[str, Any] | bytes) -> None:
        vars(self).update(pickle.loads(state) if isinstance(state, bytes) else state)

    def fit(
        self,
        images: str | os.PathLike[str] | Iterable[Any] | Dataset[Any],
        masks: str | os.PathLike[str] | Sequence[Any] | None = None,
        steps: int = 1200,
        progress: bool = True,
        **model_inputs: Any,
    ) -> Self:
        """Learn from clean photos of the usual kind how this model should see degraded ones.

        Args:
            images: A folder; or a sequence, `Dataset` or `DataLoader` of images or of pairs.
            masks: True masks, if there are any: a folder with the same stems, or a sequence.
            steps: The number of gradient steps.
            progress: Whether to show a progress bar in a terminal.
            model_inputs: Passed to the model with every image.
        """
        check_count("steps", steps, least=1)
        # Algorithm 1 has no use for a clean original, and the same networks as the default.
        method = Replay() if isinstance(self.method, Algorithm1) else self.method
        with isolated(device_of(self.model)):
            session = Session(self.model, Setup(self.host, self.config, self.seed, method))
            student, examples = fitting_examples(
                session, method, images, masks, steps, progress, model_inputs
            )
            student.reseed()
            run = _new_run(method, student, examples, steps)
            _descend(method, student, run, steps, progress)
            if run.status != "adapted":
                raise RuntimeError(
                    "The fit diverged and was discarded; lower Config(learning_rate=)."
                )
            offsets = {name: value - run.start[name] for name, value in run.state.items()}
            identity = Identity(session.model, replace(self.host, size=student.size))
            self.fitted = Fitted(offsets, identity.fingerprint, self.seed)
        return self

    def export(self, example: Single, iters: int = 30, **model_inputs: Any) -> nn.Module:
        """A plain module of the restorer and the model as it adapts to degraded images.

        It maps the model's input, at the size of `example`, to probabilities in one pass.
        """
        check_count("iters", iters, least=1)
        with isolated(device_of(self.model)):
            sample = next(self._session().samples(photos.split(example), model_inputs))
            sample.settle_normalisation()
            # What a module meets cannot be known, so it is made for a degraded image.
            sample.diagnosis = sample.diagnosis._replace(faults=("noise",), severe=False)
            general = self.method.key(sample) is not None
            run = Adapter._learn(self, sample, iters) if general else Run(sample.student.start, 0)
            return Exported(sample, self.method, self.method.adopted(run, sample))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and all that was learned. The file holds no photo and no model."""
        learned = self._collect_finished_runs()
        stored = adapter_file.Stored(
            self.host, self.config, self.seed, self.fitted, learned, getattr(self, "steps", None)
        )
        adapter_file.write(path, stored, self.model, self._method)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        host: Host | None = None,
        *,
        method: Method | None = None,
        cache: Cache = False,
    ) -> Self:
        """Read what `save` wrote. A file holds no code, so give any `forward` or `method` again."""
        stored = adapter_file.read(path, unwrap(model), host, method)
        adapter = cls(model, stored.host, stored.config, stored.seed, method=method, cache=cache)
        adapter.fitted, adapter.learned = stored.fitted, stored.learned
        if isinstance(adapter, Stream) and stored.stream_steps:
            adapter.steps = stored.stream_steps
        return adapter


class Stream(Adapter):
    """An `Adapter` whose `iters` are steps for this frame, added to those of earlier frames.

    They stop once they add up to `steps`. So no frame waits for a whole adaptation, and a long
    stream cannot drift.

    Example:
        >>> stream = camotta.Stream(model)
        >>> masks = [stream(frame, iters=3) for frame in frames]
    """

    def __init__(
        self,
        model: nn.Module,
        host: Host | None = None,
        config: Config | None = None,
        seed: int = 0,
        steps: int = 30,
        *,
        method: Method | None = None,
        cache: Cache = False,
    ) -> None:
        super().__init__(model, host, config, seed, method=method, cache=cache)
        check_count("steps", steps, least=1)
        self.steps = steps

    @override
    def _learn(self, sample: Sample, iters: int) -> Run:
        """The run as it stands after this frame's steps, with the losses of those alone."""
        method, (key, run, student) = self.method, self._recall(sample, self.steps)
        taken, run.fallback = len(run.history), None
        if run.steps_left:
            if taken and key.method is None:
                run.examples = method.examples(student, sample)
            _descend(method, student, run, method.steps(student, sample, iters))
        sample.session.remember(key, run, student, advanced=len(run.history) > taken)
        run = copy.copy(run)
        run.losses = by_term(run.history[taken:])
        return run

    @override
    def _predict(self, samples: list[Sample], run: Run, iters: int) -> list[Prediction]:
        """Steps on the photo cost little, and are of no use to the next frame."""
        return super()._predict(samples, run, self.steps)


def adapt(
    model: nn.Module,
    image: Single | Several,
    iters: int = 30,
    *,
    host: Host | None = None,
    config: Config | None = None,
    seed: int = 0,
    method: Method | None = None,
    cache: Cache = False,
    **model_inputs: Any,
) -> Any:
    """Adapt `model` to `image` and return foreground probabilities, (B, 1, H, W).

    Args:
        model: A trained detector. It is left exactly as it was.
        image: A float tensor just as the model takes it, or a photo (a path, a Pillow image or a
            uint8 array), whose mask comes back at its own size. A list gives a list of masks.
        iters: The number of gradient steps; 0 gives the bare model's prediction.
        host: See `Adapter`, as for `config`, `seed`, `method` and `cache`.
        model_inputs: Passed on to the model.

    Example:
        >>> mask = camotta.adapt(model, x, iters=30)  # in place of model(x).sigmoid()
    """
    adapter = Adapter(model, host, config, seed, method=method, cache=cache)
    with lock_for(device_of(adapter.model)):
        adapter._kept = _SESSIONS.pop(adapter.model, None)
        try:
            return adapter(image, iters, **model_inputs)
        finally:
            _SESSIONS[adapter.model] = adapter._kept


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number of steps, such as 30; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more; got {value}.")


def _check_types(**given: object) -> None:
    kinds = {"model": nn.Module, "seed": numbers.Integral}
    optional = {"host": Host, "config": Config, "method": Method}
    for name, kind in (kinds | optional).items():
        value = given[name]
        if not isinstance(value, kind) and not (value is None and name in optional):
            raise TypeError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}.")


def _warn_of_idle_settings(config: Config, method: Method) -> None:
    idle = {each.name for each in fields(config)} - method.settings
    usual = Config(), method.config
    if changed := sorted(x for x in idle if getattr(config, x) not in map(attrgetter(x), usual)):
        names = ", ".join(f"{name}=" for name in changed)
        warnings.warn(f"Config({names}) does nothing under {type(method).__name__}.", stacklevel=3)
