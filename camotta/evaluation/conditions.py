"""What `evaluate` does to each photo, and whether it does so before or after resizing."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from camotta.imaging import photos
from camotta.imaging.degradations import Degradation
from camotta.imaging.filters import resize
from camotta.isolation.context import isolated, reseed

# From (1, 3, H, W) RGB in [0, 1] to the same, at any size. It gets `seed=` if it takes one.
Spoiler = Callable[..., Tensor]
Conditions = str | Sequence[str | Spoiler] | Mapping[str, str | Spoiler]
Order = Literal["before", "after"]

# A fault holds about ten float copies of a photo.
MOST_PIXELS = 25_000_000


class Condition(NamedTuple):
    name: str
    spoil: Spoiler
    before_resizing: bool

    @property
    def is_clean(self) -> bool:
        return isinstance(self.spoil, Degradation) and self.spoil.name == "clean"

    @property
    def preprocessing(self) -> str:
        return describe_preprocessing(self.is_clean, self.before_resizing)

    def photo(self, photo: Image.Image, size: tuple[int, int], seed: int) -> Tensor | Image.Image:
        """The image that the methods get: `photo` if it is unchanged, or else (3, H, W) uint8."""
        if self.is_clean and self.before_resizing:
            return photo
        clean = photos.to_tensor(photo) if self.before_resizing else photos.to_pixels(photo, size)
        with isolated(clean.device):
            reseed(clean.device, seed)
            seeded = "seed" in inspect.signature(self.spoil).parameters
            spoiled = self.spoil(clean, seed=seed) if seeded else self.spoil(clean)
        if not (
            isinstance(spoiled, Tensor)
            and spoiled.is_floating_point()
            and spoiled.shape[:-2] in ((1, 3), (1, 1))
            and spoiled.isfinite().all()
            and -0.25 < spoiled.mean() < 1.25
        ):
            raise ValueError(
                f"The condition {self.name!r} must return a float tensor in [0, 1], (1, 3, H, W)."
            )
        spoiled = spoiled.to("cpu", torch.float32).expand(1, 3, -1, -1)
        if not self.before_resizing and spoiled.shape != clean.shape:
            spoiled = resize(spoiled, size)
        return photos.to_bytes(spoiled[0].clamp(0, 1))


def describe_preprocessing(is_clean: bool, before_resizing: bool) -> str:
    """Return the text that reports store, and that table captions show."""
    if is_clean:
        return "original images" if before_resizing else "resized first"
    return f"degraded {'before' if before_resizing else 'after'} resizing"


def parse(given: Conditions, order: Order | None, clean_order: Order) -> list[Condition]:
    """Corruptions come after resizing, "clean" at `clean_order`, and the rest before.

    An `order` that differs from a condition's default is appended to its name.
    """
    if order not in (None, "before", "after"):
        raise ValueError(f"order= is 'before' or 'after' resizing; got {order!r}.")
    if not isinstance(given, Mapping):
        listed = list(
            dict.fromkeys([given] if isinstance(given, str) or callable(given) else given)
        )
        given = {_name(each): each for each in listed}
        if len(given) < len(listed):
            raise ValueError("Two conditions share a name; give them as a dict of names.")
    conditions = []
    for name, each in given.items():
        spoil = Degradation(each) if isinstance(each, str) else each
        if not callable(spoil):
            raise TypeError(f"A condition is a name or a function, not a {type(each).__name__}.")
        usual = "after" if isinstance(spoil, Degradation) and not spoil.by_camera else "before"
        usual = clean_order if spoil == Degradation("clean") else usual
        name += "" if order in (None, usual) else f" {order} resizing"
        conditions.append(Condition(name, spoil, (order or usual) == "before"))
    return conditions


def _name(condition: str | Spoiler) -> str:
    if isinstance(condition, str | Degradation):
        return getattr(condition, "name", str(condition))
    return getattr(condition, "__name__", type(condition).__name__)
