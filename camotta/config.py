"""Every setting of the method."""

import math
import os
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin

MaskPattern = Literal["random", "round", "grid", "block"]

GUIDE = "timm/vit_small_patch14_reg4_dinov2.lvd142m"

COD_REFINER = "cod"
UNRESTRICTED_REFINER = "unrestricted"

_SHARES = ("spatial_ratio", "frequency_ratio", "cutoff", "top_k", "blend")
_POSITIVE: tuple[str, ...] = (
    "patch_size",
    "top_k",
    "affinity_width",
    "temperature",
    "images_at_once",
)
_POSITIVE += ("replay_factor",)


@dataclass(frozen=True, kw_only=True)
class Config:
    """`Config()` is what measures best on trained detectors; `Config.paper()` is Algorithm 1.

    `docs/reference.md` describes each field.
    """

    # The switches of the paper's Table IV: C1, C2, C3, TAG, PCC as a whole, C4 and C5.
    spatial: bool = True
    low_frequency: bool = True
    high_frequency: bool = True
    affinity: bool = True
    prototypes: bool = True
    confidence: bool = True
    variational: bool = True

    # Constants that the paper gives.
    mask_pattern: MaskPattern = "random"
    patch_size: int = 16
    spatial_ratio: float = 0.25
    frequency_ratio: float = 0.25
    focal_exponent: float = 1.0
    low_weight: float = 0.4
    high_weight: float = 0.6
    top_k: float = 0.7

    # Constants that it leaves open.
    cutoff: float = 0.1
    affinity_width: int = 64
    edge_weight: float = 1.0
    temperature: float = 0.1
    hrr_weight: float = 1.0
    kl_weight: float = 0.01
    prototype_weight: float = 0.01

    # Our additions.
    restore: bool = True
    replay: bool = True
    flip: bool = True
    zoom: bool = True
    replay_factor: int = 3
    blend: float = 0.4
    stage_weight: float = 1.0
    mask_weight: float = 0.2
    guide: str | os.PathLike[str] | None = GUIDE
    edges: bool = True
    refiner: str | os.PathLike[str] = COD_REFINER

    # The steps.
    parameters: Literal["norms", "all"] = "norms"
    learning_rate: float = 4e-3
    hrr_rate_factor: float = 0.01
    prototype_rate: float = 0.1
    joint_rate_factor: float = 0.0
    decay: bool = True
    precision: Literal["auto", "float32"] = "auto"

    stretch: bool = False

    # How the work is run on a GPU. Results differ by rounding only.
    cuda_graphs: bool = field(default=False, repr=False)
    images_at_once: int = field(default=1, repr=False)

    @classmethod
    def paper(cls, **changes: Any) -> "Config":
        """The published algorithm. It is meant for jointly trained models, and for comparison."""
        published = cls(
            restore=False,
            replay=False,
            flip=False,
            zoom=False,
            kl_weight=1.0,
            prototype_weight=1.0,
            parameters="all",
            learning_rate=1e-3,
            hrr_rate_factor=1.0,
            decay=False,
        )
        return replace(published, **changes)

    @property
    def branch_weights(self) -> list[float]:
        """Eq. 8's factor for each masked view that is switched on."""
        branches = [
            (self.spatial, 1.0),
            (self.low_frequency, self.low_weight),
            (self.high_frequency, self.high_weight),
        ]
        return [weight for switched_on, weight in branches if switched_on]

    def __post_init__(self) -> None:
        for name in ("guide", "refiner"):
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if name == "guide":
                valid, wanted = isinstance(value, str | None), "a folder or None"
            elif name == "refiner":
                valid = isinstance(value, str)
                wanted = f"{COD_REFINER!r}, {UNRESTRICTED_REFINER!r} or the path of a file"
            elif get_origin(setting.type) is Literal:
                valid, wanted = value in get_args(setting.type), f"one of {get_args(setting.type)}"
            elif setting.type is bool:
                valid, wanted = isinstance(value, bool), "True or False"
            else:
                most = 1 if name in _SHARES else math.inf
                valid = isinstance(value, int if setting.type is int else int | float)
                valid = valid and math.isfinite(value) and 0 <= value <= most
                valid = valid and (value > 0 or name not in _POSITIVE)
                wanted = "a whole number" if setting.type is int else "a finite number"
                wanted += " above 0" if name in _POSITIVE else " of at least 0"
                wanted += " and at most 1" if name in _SHARES else ""
            if not valid:
                raise ValueError(f"Config({name}=) must be {wanted}; got {value!r}.")
