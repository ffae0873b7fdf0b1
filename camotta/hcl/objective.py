"""HCL's own networks, and the weighted terms of Eq. 25."""

import torch
from einops import rearrange
from torch import Generator, Tensor, nn

from camotta.config import Config
from camotta.hcl.affinity import AffinityGuidance
from camotta.hcl.prototypes import VariationalFusion, View, calibration_losses
from camotta.hcl.reconstruction import reconstruct_masked, reconstruction_loss
from camotta.hosts.host import HostError
from camotta.hosts.wiring import Wiring
from camotta.imaging.restorer import WIDTHS, Reconstructor, RestorerInput


class HCL(nn.Module):
    def __init__(self, wiring: Wiring, config: Config, hrr: str = "hrr") -> None:
        super().__init__()
        self.config = config
        self.reconstructor = Reconstructor.pretrained(hrr).to(memory_format=torch.channels_last)
        self.guidance = nn.ModuleList(
            AffinityGuidance(stage.channels, WIDTHS[-1], config.affinity_width, config.top_k)
            for stage in (wiring.stages if config.affinity else ())
        )
        calibrated = wiring.feature if config.prototypes else None
        self.fusion = VariationalFusion(calibrated.channels) if calibrated else None

    def require_feature(self) -> None:
        """The bare prediction and plain training need none, so it is not asked for sooner."""
        if self.config.prototypes and self.fusion is None:
            raise HostError(
                "No feature map of four or more channels was found before the mask, and PCC needs "
                "one. Name its module with host=Host(feature=...), or do without PCC: "
                "config=Config(prototypes=False)."
            )

    def prepare(self, image: Tensor) -> RestorerInput:
        """The paper's HRR has no tone repair and no filter before it."""
        if self.config.restore:
            return self.reconstructor.prepare(image)
        return RestorerInput(image, image, image.new_zeros(len(image), 2))

    def restoration(
        self, image: Tensor, power: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """HRR's picture and `tokens`. With its `power` spectrum, the image is already toned."""
        inputs = self.prepare(image) if power is None else self.reconstructor.filtered(image, power)
        restored, feature = self.reconstructor(inputs)
        return restored.clamp(0, 1), self.tokens(feature)

    def reconstruction(
        self, inputs: RestorerInput, target: Tensor, generator: Generator
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """L_HRR, and HRR's features of the masked views."""
        if not (config := self.config).branch_weights:
            return {}, []
        views, features = reconstruct_masked(self.reconstructor, inputs, config, generator)
        return {"hrr": config.hrr_weight * reconstruction_loss(views, target, config)}, [*features]

    def tokens(self, *features: Tensor) -> Tensor | None:
        """What TAG reads: HRR's features of all views as (B, N, C)."""
        if not self.guidance:
            return None
        return torch.cat([rearrange(each, "b c h w -> b (h w) c") for each in features], dim=1)

    def forward(self, stage: int, tokens: Tensor, guidance: Tensor) -> Tensor:
        """TAG at one of the model's stages."""
        return self.guidance[stage](tokens, guidance)

    def calibration(self, original: View, rebuilt: View, generator: Generator) -> dict[str, Tensor]:
        """L_KL, L_pro and L_pro(rec)."""
        config = self.config
        losses = calibration_losses(original, rebuilt, self.fusion, config, generator)
        return {
            name: loss * (config.kl_weight if name == "kl" else config.prototype_weight)
            for name, loss in losses.items()
        }
