"""Learn from the user's own photos, under degradations of every strength."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from PIL import Image
from torch import Generator, Tensor

from camotta.engine.sample import Example, Sample
from camotta.engine.session import Session
from camotta.engine.student import Student
from camotta.hosts import prompts
from camotta.hosts.host import HostError
from camotta.hosts.normalisation import Normalisation
from camotta.hosts.preparation import Prepared, prepare
from camotta.imaging.faults import FAULTS
from camotta.imaging.photos import Photo
from camotta.isolation.context import reseed
from camotta.methods import Method
from camotta.methods.replay import replayed
from camotta.training.entries import shared_normalisations
from camotta.training.references import Opened, load_references, opened


def fitting_examples(
    session: Session,
    method: Method,
    images: Any,
    masks: Any,
    steps: int,
    progress: bool,
    inputs: Mapping[str, Any],
) -> tuple[Student, Iterator[Example]]:
    host = session.host
    # A loader's shuffling and a data set's augmentations draw from the global generator.
    reseed(session.device, session.seed)
    dice = Generator().manual_seed(session.seed)
    pairs = opened(images, masks, steps, dice, progress)
    asked: list[Opened] = []
    shared = _shared_normalisation(session, pairs, asked, inputs)

    def load(image: Photo) -> Prepared:
        prepared = _prepared(session, image)
        return (
            replace(prepared, normalisation=shared) if shared and not prepared.known else prepared
        )

    references, first = load_references(chain(asked, pairs), load, steps)
    if prompts.aligned(host):
        if references.shape[1] < 4:
            raise HostError("This model takes prompts, which fit draws from masks: pass masks=.")
        truth = Image.fromarray(references[0, 3].numpy())
        inputs = prompts.with_truth(host, inputs, truth, first.size)
    call = prompts.call_for(first, host, inputs)
    student = session.student(references.shape[-2:], call)
    faults = getattr(method, "faults", FAULTS)
    return student, replayed(method, student, call, references, faults, real=True)


def _prepared(session: Session, image: Photo) -> Prepared:
    """A data set gives its tensors on the CPU, wherever the model is."""
    placed = image.to(session.device) if isinstance(image, Tensor) else image
    return prepare(placed, session.model, session.host, session.device)


def _shared_normalisation(
    session: Session, pairs: Iterator[Opened], asked: list[Opened], inputs: Mapping[str, Any]
) -> Normalisation | None:
    """That of float tensors. What it takes from `pairs` it adds to `asked`."""

    def images() -> Iterator[Photo]:
        for pair in pairs:
            asked.append(pair)
            yield pair[0]

    shared = shared_normalisations(images(), session.host, session.device)
    # A prompted model cannot be asked, as its prompts come later, from the masks.
    if len(shared) < 2 or prompts.aligned(session.host):
        return shared[0] if shared else None
    prepared = replace(_prepared(session, asked[-1][0]), normalisation=shared[0], guesses=shared)
    sample = Sample.of(session, prepared, inputs)
    sample.settle_normalisation()
    return sample.image.normalisation
