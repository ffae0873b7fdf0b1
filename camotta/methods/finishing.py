"""The end of a call on a model: TAG and PCC on the photo, for what that model saw in it."""

from collections.abc import Sequence
from typing import NamedTuple

from camotta.config import Config
from camotta.engine.sample import Sample
from camotta.hosts import prompts
from camotta.imaging.filters import resize
from camotta.imaging.pictures import Picture
from camotta.imaging.summaries import Summary
from camotta.methods.algorithm1 import picture_of
from camotta.methods.base import Prediction
from camotta.refinement.guide import Encoder
from camotta.refinement.refiner import is_learned, refined
from camotta.refinement.safeguards import obedient
from camotta.refinement.types import MAX_LOGIT, Detected, Refined

# The kinds of prompt that say which object is meant.
_POINTING = {"box", "points", "mask", "crop"}
_BARE_SHARE, _SHRINKAGE = 0.25, 0.7


class Looked(NamedTuple):
    """What the views made of a sample, and the summaries of those logits and of the bare ones."""

    sample: Sample
    seen: Prediction
    marked: Summary
    bare: Summary


def finished(
    images: Sequence[Looked], steps: int, config: Config, encoder: Encoder | None
) -> list[Prediction]:
    sound = {i: _detected(each, config) for i, each in enumerate(images) if each.marked.finite}
    results = refined([*sound.values()], steps, config, images[0].sample.student.seed, encoder)
    uses_rules = not is_learned(config, encoder)
    predictions = [each.seen for each in images]
    for (index, detected), result in zip(sound.items(), results, strict=True):
        predictions[index] = _settled(images[index], detected.picture, result, config, uses_rules)
    return predictions


def _detected(image: Looked, config: Config) -> Detected:
    sample, seen, marked, bare = image
    assert seen.reconstruction is not None
    picture = picture_of(sample, seen.reconstruction, config)
    return Detected(picture, seen.logits, marked, _share_in_doubt(sample, marked.share, bare.share))


def _settled(
    image: Looked, picture: Picture, result: Refined, config: Config, uses_rules: bool
) -> Prediction:
    """The guide's answer, weighed against the bare model's and held to the prompts."""
    (sample, seen, *_), (logits, losses, kept) = image, result
    host = sample.student.host
    # Closer looks and the guide can lead each other astray. If the photo needed no repair, the
    # bare model's answer is a sound one to hold on to.
    if (
        uses_rules
        and picture.pixels is sample.pixels
        and (config.zoom or logits is not seen.logits)
    ):
        anchor = resize(sample.bare, logits.shape[-2:]).clamp(-MAX_LOGIT, MAX_LOGIT)
        logits = logits.lerp(anchor, _BARE_SHARE)
    # An undeclared input may be such a prompt too.
    if pointed := bool(_POINTING & {*host.prompts.values()}) or sample.context is None:
        given = (prompts.as_shares(sample.call, host, k, picture.size) for k in ("box", "points"))
        logits = obedient(logits, resize(seen.logits, logits.shape[-2:]), *given)
    return seen._replace(
        logits=logits,
        losses=losses,
        kept=kept,
        # The photo's detail could lift a rejected object over the threshold, or be a fault.
        edges=picture
        if uses_rules and config.edges and not (pointed or picture.degraded)
        else None,
    )


def _share_in_doubt(sample: Sample, seen: float, bare: float) -> float:
    """A doubtful object shrinks from the size at which the bare model saw it.

    A degraded image may hide more than that, but not an object of which the model saw nothing.
    """
    if not sample.diagnosis.faults or not bare:
        return _SHRINKAGE * bare
    return max(bare, seen)
