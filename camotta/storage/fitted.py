"""What `Adapter.fit` learns."""

import warnings
from dataclasses import dataclass

from torch import Tensor, nn

from camotta.hosts.host import Host
from camotta.imaging.restorer import FIRST
from camotta.storage.identity import Fingerprint, Identity


@dataclass(frozen=True)
class Fitted:
    """`offsets` are changes to the learner's parameters, so none of the model's own is kept.

    Those of TAG and PCC count from the random start that `seed` gives, and HRR's from the
    shipped weights that `hrr` names. With `uses_legacy_feature`, PCC's are for the model's
    `Wiring.legacy_feature`.
    """

    offsets: dict[str, Tensor]
    fingerprint: Fingerprint
    seed: int
    hrr: str = "hrr"
    uses_legacy_feature: bool = False

    def __post_init__(self) -> None:
        if self.hrr not in ("hrr", FIRST):
            raise ValueError(f"The fit counts from the HRR {self.hrr!r}; upgrade camotta.")

    def offsets_for(self, model: nn.Module, host: Host) -> dict[str, Tensor]:
        if difference := Identity(model, host).difference(self.fingerprint):
            message = f"The fit is not used, as the model has changed since: {difference}."
            warnings.warn(message, stacklevel=2)
            return {}
        return self.offsets
