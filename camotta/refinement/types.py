"""The input and the output of a refiner."""

from typing import NamedTuple

from torch import Tensor

from camotta.imaging.pictures import Picture
from camotta.imaging.summaries import Summary

# Beyond this magnitude, detectors' logits differ in calibration and not in accuracy. It is also
# the largest logit of an 8-bit probability map.
MAX_LOGIT = 6
# Beyond this magnitude, a logit comes from a mask or a prompt that the model has applied.
FORCED_LOGIT = 15


class Detected(NamedTuple):
    """A picture's (1, 1, h, w) logits, their summary, and the share of the picture that their
    object may cover if there is doubt that it is one."""

    picture: Picture
    logits: Tensor
    marked: Summary
    share: float


class Refined(NamedTuple):
    """If the work was not `kept`, the logits are those that came."""

    logits: Tensor
    losses: dict[str, Tensor]
    kept: Tensor | None = None
