"""The HCL paper's Algorithm 1, in which the test image is its own target."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from operator import methodcaller
from typing import Any, override

import torch
from torch import Generator, Tensor

from camotta.config import Config
from camotta.engine.sample import Example, Sample
from camotta.engine.student import Student
from camotta.engine.trainer import Groups, Losses, Run
from camotta.hcl.objective import HCL
from camotta.hcl.prototypes import View
from camotta.hosts.host import HostError
from camotta.hosts.wiring import Pass
from camotta.imaging.filters import resize
from camotta.imaging.pictures import Picture
from camotta.imaging.restorer import RestorerInput
from camotta.methods.base import Method, Prediction
from camotta.methods.views import average_views, closer_looks

ALL_SETTINGS = frozenset(field.name for field in fields(Config))


def algorithm_1(
    hcl: HCL,
    detect: Callable[[list[Tensor], Tensor | None], list[Pass]],
    example: Example,
    generator: Generator,
) -> tuple[Losses, Pass]:
    """Line 19's terms, and the pass that line 17 supervises. The numbers are the paper's."""
    # Stage 1: hierarchical reconstruction.
    terms, features = hcl.reconstruction(example.prepared, example.target, generator)  # 3-5, 7-8

    # Stage 2: consistency calibration.
    with torch.no_grad():
        restored, feature = hcl.reconstructor(example.prepared)  # 10
    guidance = hcl.tokens(feature, *features)  # 6, inside each pass
    if hcl.fusion is None:
        return terms, detect([example.image], guidance)[0]
    original, rebuilt = detect([example.image, restored.clamp(0, 1)], guidance)  # 12, 11
    terms |= hcl.calibration(View.of(original), View.of(rebuilt), generator)  # 13-15
    return terms, original


class WithHCL(Method):
    """What the methods that use HCL's networks have in common."""

    @override
    def networks(self, student: Student) -> HCL:
        return HCL(student.wiring, student.config, student.fitted.hrr if student.fitted else "hrr")

    @override
    def prepare(self, student: Student, image: Tensor) -> RestorerInput:
        return hcl_of(student).prepare(image)

    @override
    def steps(self, student: Student, sample: Sample, iters: int) -> int:
        if student.wiring.is_flat_graph:
            # No layer can adapt, but restoration, augmentation and refinement need none.
            if student.config.replay:
                return 0
            raise HostError(
                f"{type(self).__name__} adapts layers, and this graph module calls none. Pass "
                "torch.export.unflatten(program) instead of program.module()."
            )
        hcl_of(student).require_feature()
        return super().steps(student, sample, iters)

    def restore(self, student: Student, sample: Sample) -> tuple[Tensor, Tensor | None]:
        """The reconstruction, and what TAG reads of it."""
        hcl = hcl_of(student)
        if student.config.restore:
            return student.infer(hcl.restoration, sample.diagnosis.toned, sample.diagnosis.power)
        return student.infer(hcl.restoration, sample.pixels)

    def look(
        self, student: Student, samples: Sequence[Sample], unchanged: bool = False
    ) -> list[Prediction]:
        """Each image's mean logits over its views. An `unchanged` student is the bare model."""
        config = student.config
        images, guidance = zip(*(self.restore(student, each) for each in samples), strict=True)
        pictures = [picture_of(*each, config) for each in zip(samples, images, strict=True)]
        closer = closer_looks if config.zoom else None
        # With no repair and no TAG, the first view is the bare model's.
        pairs = zip(samples, images, guidance, strict=True)
        plain = unchanged and all(g is None and x is s.pixels for s, x, g in pairs)
        seen = [resize(sample.bare, student.size) for sample in samples if plain]
        logits = average_views(student, samples, pictures, guidance, config.flip, closer, seen)
        return list(map(Prediction, logits, images))


class Algorithm1(WithHCL):
    """The published method. It is meant for jointly trained models, and for comparison."""

    config = Config.paper()
    settings = ALL_SETTINGS - {
        "blend",
        "guide",
        "refiner",
        "edges",
        "prototype_rate",
        "replay_factor",
    }
    static = True

    @override
    def losses(self, student: Student, example: Example) -> Losses:
        return algorithm_1(hcl_of(student), student.together, example, student.generator)[0]

    @override
    def parameter_groups(self, student: Student, examples: Iterator[Example]) -> Groups:
        config = student.config
        # A new AdamW moves every weight by its full rate at once, which undoes training. So a
        # model that was trained with HCL follows HRR through TAG, and by default no other way.
        share = config.joint_rate_factor if student.fitted else 1
        rate = config.learning_rate
        return hcl_groups(student, share * rate, share * rate, config.hrr_rate_factor * rate)

    @override
    def predict(
        self, student: Student, samples: Sequence[Sample], run: Run, iters: int
    ) -> list[Prediction]:
        return self.look(student, samples)


def hcl_of(student: Any) -> HCL:
    return student.networks


def hcl_groups(
    student: Student, rate: float, tag_rate: float, hrr_rate: float, decoder: bool = True
) -> Groups:
    """The model and PCC at one rate, and TAG and HRR at theirs."""
    own = {"guidance.": tag_rate, "reconstructor.": hrr_rate}
    rest = student.select(
        lambda x: not x.startswith((*own,)) and (decoder or not student.in_decoder(x))
    )
    parts = [(student.select(methodcaller("startswith", prefix)), own[prefix]) for prefix in own]
    return [{"params": parameters, "lr": lr} for parameters, lr in [(rest, rate), *parts]]


def picture_of(sample: Sample, restored: Tensor, config: Config) -> Picture:
    """What the views are cut from."""
    if not config.restore:
        return Picture(sample.pixels, sample.image.photo, sample.pixels)
    return Picture.of(restored, sample.image.photo, sample.pixels, sample.diagnosis)
