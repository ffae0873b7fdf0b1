"""The last look at a method's predictions: each gets its status, and an unsound one is replaced."""

from collections.abc import Sequence

import torch

from camotta.engine.sample import Sample, require_finite
from camotta.engine.trainer import Run
from camotta.imaging.summaries import summarise
from camotta.methods.base import Method, Prediction, failure


def checked(
    method: Method, run: Run, samples: Sequence[Sample], predictions: Sequence[Prediction]
) -> list[Prediction]:
    """For the images that share that run."""
    pairs, facts = list(zip(samples, predictions, strict=True)), []
    for sample, seen in pairs:
        finite = [logits.isfinite().all() for logits in (sample.bare, seen.logits)]
        facts += [*finite, finite[1] if seen.kept is None else seen.kept]
    read = torch.stack(facts).view(-1, 3).tolist()
    return [_checked(method, run, *pair, *own) for pair, own in zip(pairs, read, strict=True)]


def _checked(
    method: Method,
    run: Run,
    sample: Sample,
    seen: Prediction,
    bare_is_finite: bool,
    finite: bool,
    kept: bool,
) -> Prediction:
    require_finite(bare_is_finite)
    losses = {**run.losses, **(seen.losses if kept else {})}
    status = seen.status or ("adapted" if losses else run.status)
    if run.status in ("collapsed", "diverged"):
        status = run.status
    # Steps on the image itself have left a mask at each step, of which the last sound one is known.
    if run.history and method.key(sample) is None:
        status = (status == "adapted" and failure(*summarise(seen.logits, sample.bare))) or status
        if status != "adapted":
            logits = sample.bare if run.fallback is None else run.fallback
            return seen._replace(logits=logits, status=status, losses=losses)
    if not finite:
        return Prediction(sample.bare, losses=losses, status="diverged")
    return seen._replace(status=status, losses=losses)
