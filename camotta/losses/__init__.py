"""Losses that can be used on their own."""

from camotta.losses.frequency import FocalFrequencyLoss
from camotta.losses.structure import structure_loss

__all__ = ["FocalFrequencyLoss", "structure_loss"]
