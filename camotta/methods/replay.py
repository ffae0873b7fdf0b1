"""The default: learn from degraded references, whose clean originals give the steps a target."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from camotta.config import Config
from camotta.engine.sample import Example, Sample
from camotta.engine.student import State, Student
from camotta.engine.trainer import Groups, Losses, Run, Status
from camotta.hcl.prototypes import View
from camotta.hosts import prompts
from camotta.hosts.prompts import Call
from camotta.hosts.wiring import Pass
from camotta.imaging.faults import FAULTS, Fault, shuffled
from camotta.imaging.references import generated_references, picked
from camotta.imaging.summaries import summarise
from camotta.losses import structure_loss
from camotta.methods.algorithm1 import ALL_SETTINGS, WithHCL, hcl_groups, hcl_of
from camotta.methods.base import Method, Prediction, failure
from camotta.methods.finishing import Looked, finished
from camotta.methods.rates import rate_factor, stage_distance
from camotta.refinement import refiner
from camotta.refinement.guide import Encoder

# HRR is convolutional, so on references a corner teaches it as much as the whole would.
_HRR_WINDOW = 64
# A step of TAG's gate reaches every channel through each of its rows, and so counts many times.
_TAG_SHARE = 0.15
_HELD_OUT = 3
# A few references measure the loss only roughly, so a small rise is no evidence of harm.
_TOLERATED_RISE = 1.25


@dataclass(kw_only=True)
class Replay(WithHCL):
    """Restores a degraded photo, adapts the model to such faults, and refines every mask.

    Args:
        restorer: In place of HRR's picture. From (1, 3, H, W) in [0, 1] to the same.
        guide: In place of the guide. From such an image to (1, C, h, w) features.
        faults: What is replayed. Each spoils such an image, with a generator on the CPU.
    """

    restorer: Callable[[Tensor], Tensor] | None = None
    guide: Encoder | None = None
    faults: Sequence[Fault] = FAULTS

    settings = ALL_SETTINGS - {"joint_rate_factor"}

    @property
    def static(self) -> bool:  # type: ignore[override]
        return self.restorer is None

    def __post_init__(self) -> None:
        if not self.faults:
            raise ValueError("Replay(faults=) needs at least one fault.")

    @override
    def key(self, sample: Sample) -> Hashable:
        """The steps never see the image, so one run serves every degraded one."""
        return sample.diagnosis.degraded

    @override
    def steps(self, student: Student, sample: Sample, iters: int) -> int:
        """A fit has taken them already, on better references."""
        needed = sample.diagnosis.degraded and not student.fitted
        return needed * student.config.replay_factor * super().steps(student, sample, iters)

    @override
    def examples(self, student: Student, sample: Sample) -> Iterator[Example]:
        return replayed(self, student, sample.call, generated_references(student.size), self.faults)

    @override
    def parameter_groups(self, student: Student, examples: Iterator[Example]) -> Groups:
        config, trials = student.config, list(itertools.islice(examples, 2))
        rate = config.learning_rate * rate_factor(student, trials, self._restored_pass)
        hrr_rate = config.learning_rate * config.hrr_rate_factor
        if trials[0].real:
            # The configured rates suit a sprint on scenes; a fit is a long run on real photos.
            return hcl_groups(student, rate / 2, _TAG_SHARE * rate / 2, 5 * hrr_rate)
        # Nothing anchors the decoder here, and Adam makes full steps of PCC's faintest gradient.
        return hcl_groups(
            student, rate, _TAG_SHARE * rate, hrr_rate, decoder=not student.wiring.stages
        )

    def _restored_pass(self, student: Student, example: Example) -> Pass:
        with torch.no_grad():
            restored = hcl_of(student).reconstructor(example.prepared)[0]
        return student(self._chosen(student, restored, example.image), example.call)

    @override
    def losses(self, student: Student, example: Example) -> Losses:
        """HCL's terms, with the anchor as PCC's original view, and ours that pull towards it."""
        hcl, anchor, inputs = hcl_of(student), example.anchor, example.prepared
        assert anchor is not None
        # Only a fit is long enough to teach HRR the model's taste.
        with contextlib.nullcontext() if example.real else torch.no_grad():
            restored, feature = hcl.reconstructor(inputs)
        corner = inputs.corner(_HRR_WINDOW), example.target[..., :_HRR_WINDOW, :_HRR_WINDOW]
        terms, features = hcl.reconstruction(*corner, student.generator)
        image = self._chosen(student, restored, example.image)
        seen = student(image, guidance=hcl.tokens(feature, *features))
        terms |= _anchor_losses(seen, anchor, example, student.config)
        if hcl.fusion is not None:
            views = View.of(anchor), View.of(seen)._replace(logits=anchor.logits)
            terms |= hcl.calibration(*views, student.generator)
        return terms

    def _chosen(self, student: Student, restored: Tensor, image: Tensor) -> Tensor:
        if not student.config.restore:
            return image
        if self.restorer is None:
            return restored.clamp(0, 1)
        with torch.no_grad():
            own = self.restorer(image.clone())
        if getattr(own, "shape", None) != image.shape:
            raise ValueError(f"Replay(restorer=) must return a tensor of {tuple(image.shape)}.")
        return own.to(image).clamp(0, 1)

    @override
    def check(self, student: Student, run: Run, example: Example) -> Status | None:
        """The steps are kept only if, at the end, new references look no worse than they did."""
        if run.steps_left:
            return None
        held_out = list(itertools.islice(run.examples, _HELD_OUT))
        before, after = (self._error(student, x, held_out) for x in (run.start, student.state()))
        return None if after <= _TOLERATED_RISE * before + 1e-3 else "diverged"

    def _error(self, student: Student, state: State, examples: list[Example]) -> float:
        student.load(state)
        student.reseed()
        total = 0.0
        for example in examples:
            with student.shown(example):
                terms = self.losses(student, example)
            total += float(terms["stages" if "stages" in terms else "mask"])
        return total

    @override
    def adopted(self, run: Run, sample: Sample) -> State:
        """For a mild fault the steps overshoot, and the truth lies between."""
        if not sample.diagnosis.degraded:
            return sample.student.initial
        return run.state if sample.diagnosis.severe else run.taken_back(sample.student.config.blend)

    @override
    def restore(self, student: Student, sample: Sample) -> tuple[Tensor, Tensor | None]:
        if not sample.diagnosis.degraded:
            retoned = student.config.restore and sample.diagnosis.retoned
            return sample.diagnosis.toned if retoned else sample.pixels, None
        restored, guidance = super().restore(student, sample)
        return self._chosen(student, restored, sample.pixels), guidance

    @override
    def predict(
        self, student: Student, samples: Sequence[Sample], run: Run, iters: int
    ) -> list[Prediction]:
        seen = self.look(student, samples, unchanged=not samples[0].diagnosis.degraded)
        read = summarise(*(each.logits for each in seen), *(sample.bare for sample in samples))
        images = []
        for sample, views, now, bare in zip(samples, seen, read, read[len(seen) :], strict=False):
            # The bare mask of a degraded image may be the wrong one, so it only raises the doubt.
            if run.status == "adapted" and failure(now, bare):
                student.load(run.start)
                (start,) = self.look(student, [sample])
                if status := failure(now, then := summarise(start.logits)[0]):
                    views, now = start._replace(status=status), then
            images.append(Looked(sample, views, now, bare))
        return finished(images, iters, student.config, self.guide)

    @override
    def guide_status(self, config: Config) -> str:
        return refiner.guide_status(config, self.guide)

    @override
    def describe_refiner(self, config: Config) -> str:
        return refiner.describe_refiner(config, self.guide)


def replayed(
    method: Method,
    student: Student,
    call: Call,
    references: Tensor,
    faults: Sequence[Fault],
    real: bool = False,
) -> Iterator[Example]:
    """Degrade references for ever. A fourth channel, where there is one, is their true mask."""
    # On the CPU, so that every device learns from the same examples.
    dice = Generator().manual_seed(student.seed)
    for pick, kind in zip(
        shuffled(2 * len(references), dice), shuffled(len(faults), dice), strict=True
    ):
        reference = picked(references[pick // 2], student.size, student.device)
        reference = reference.flip(-1) if pick % 2 else reference
        clean, mask = reference[:, :3], reference[:, 3:] if reference.shape[1] > 3 else None
        prompted = call if mask is None else prompts.standing_in(call, student.host, mask)
        image = faults[kind](clean.clone(), dice)
        if getattr(image, "shape", None) != clean.shape:
            raise ValueError(
                f"Each of Replay(faults=) must return a tensor of {tuple(clean.shape)}."
            )
        image = image.to(clean).clamp(0, 1)
        anchor, prepared = student.anchor(clean, prompted), method.prepare(student, image)
        yield Example(image, prompted, clean, None, anchor, real, mask if real else None, prepared)


def _anchor_losses(seen: Pass, anchor: Pass, example: Example, config: Config) -> Losses:
    """See a degraded reference as the bare model sees the clean one."""
    terms = {}
    if seen.stages:
        terms["stages"] = config.stage_weight * stage_distance(seen, anchor)
    if example.mask is not None:
        terms["mask"] = config.mask_weight * structure_loss(seen.logits, example.mask)
    # A model's masks for generated scenes mislead, so there they are only a last resort.
    elif example.real or not seen.stages:
        error = F.binary_cross_entropy_with_logits(seen.logits, anchor.logits.sigmoid())
        terms["mask"] = config.mask_weight * error
    return terms
