"""What is learned, and from what. Nothing here knows how a step is run."""

from camotta.engine.sample import Example, Sample
from camotta.engine.student import Student
from camotta.engine.trainer import Run
from camotta.hcl.prototypes import entropy
from camotta.methods.algorithm1 import Algorithm1
from camotta.methods.base import Method, Prediction
from camotta.methods.baselines import (
    MEMO,
    SAR,
    FlipAndScale,
    MaskedReconstruction,
    StatisticMixing,
    Tent,
)
from camotta.methods.replay import Replay

__all__ = [
    "MEMO",
    "SAR",
    "Algorithm1",
    "Example",
    "FlipAndScale",
    "MaskedReconstruction",
    "Method",
    "Prediction",
    "Replay",
    "Run",
    "Sample",
    "StatisticMixing",
    "Student",
    "Tent",
    "entropy",
]
