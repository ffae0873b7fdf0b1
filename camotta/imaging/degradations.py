"""Conditions by name: the corruptions of benchmarks, and the faults of cameras."""

from dataclasses import dataclass

from torch import Generator, Tensor

from camotta.imaging import camera, corruptions


@dataclass(frozen=True)
class Degradation:
    """A condition by name: `"clean"`, `"noise:3"`, or a mixture such as `"shake:2+dusk:1"`.

    Camera faults come first, in physical order; corruptions follow in the order given.
    """

    name: str

    def __post_init__(self) -> None:
        self._stages()

    def __call__(self, images: Tensor, seed: int = 0) -> Tensor:
        """Spoil (B, 3, H, W) images in [0, 1], and round the result to 8 bits."""
        generator, stages = Generator().manual_seed(seed), self._stages()
        if self.by_camera:
            images = camera.photograph(images, dict(stages), generator)
        for kind, severity in (stage for stage in stages if stage[0] in corruptions.KINDS):
            apply, strengths = corruptions.KINDS[kind]
            images = apply(images, strengths[severity - 1], generator).clamp(0, 1)
        return corruptions.quantise(images)

    @property
    def by_camera(self) -> bool:
        return any(kind in camera.KINDS for kind, _ in self._stages())

    def _stages(self) -> list[tuple[str, int]]:
        parts = [] if self.name == "clean" else [p.partition(":") for p in self.name.split("+")]
        kinds = [*corruptions.KINDS, *camera.KINDS]
        if any(kind not in kinds or level not in set("12345") for kind, _, level in parts):
            raise ValueError(
                f"Unknown condition {self.name!r}. Write 'clean' or KIND:SEVERITY, joined by '+', "
                f"with a severity from 1 to 5 and a kind among {', '.join(kinds)}."
            )
        return [(kind, int(level)) for kind, _, level in parts]
