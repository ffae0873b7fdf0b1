"""Whole folders: score, and measure what adaptation gains beside simpler methods."""

from camotta.evaluation.baselines import FlipAndScale, MaskedReconstruction, StatisticMixing, Tent
from camotta.evaluation.merging import merge
from camotta.evaluation.report import Report
from camotta.evaluation.run import evaluate
from camotta.evaluation.scores import score_folder
from camotta.imaging.degradations import Degradation
from camotta.imaging.scenes import scene

__all__ = [
    "Degradation",
    "FlipAndScale",
    "MaskedReconstruction",
    "Report",
    "StatisticMixing",
    "Tent",
    "evaluate",
    "merge",
    "scene",
    "score_folder",
]
