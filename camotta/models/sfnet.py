"""SFNet, and how it is saved and loaded."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from camotta.files import File, digest, parsing, read_tensors, write_tensors
from camotta.hosts import presets
from camotta.hosts.host import Host
from camotta.imaging.restorer import FIRST
from camotta.models.backbone import Backbone, PyramidNeck
from camotta.models.decoder import Decoder, Maps, resize
from camotta.models.weights import load_strictly
from camotta.storage.fitted import Fitted
from camotta.storage.identity import Fingerprint, Identity

FILE_NAME = "sfnet.safetensors"
FORMAT_VERSION = 2
_SHIPPED_BEFORE = "sfnet-1"
_WRITER = "SFNet.save_pretrained"
# It takes any size, and a small probe keeps loading quick.
_PROBED = Host(size=64)


class SFNet(nn.Module):
    """Maps ImageNet-normalised (B, 3, H, W) images of any size to (B, 1, H, W) logits.

    Args:
        backbone: A timm name: a PVTv2, ResNet or Res2Net, or a plain ViT.
        pretrained: Whether to download the backbone's weights. The rest starts at random.
        size: The side to which photos are resized.
        width: The decoder's channels.
        attention: MSDA.
        boundary: DDBS and AGBG. With both switches off, this is the HCL paper's base model.
        revision: The commit, tag or branch on the hub from which the backbone is downloaded.

    Attributes:
        camotta_host: Its preprocessing.
        camotta_fit: What `Adapter.fit` learned for these weights, if anything. `adapt` uses it.

    Example:
        >>> SFNet("resnet18")(torch.zeros(2, 3, 64, 96)).shape
        torch.Size([2, 1, 64, 96])
    """

    def __init__(
        self,
        backbone: str = "pvt_v2_b2",
        pretrained: bool = False,
        size: int = 512,
        width: int = 64,
        attention: bool = True,
        boundary: bool = True,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        if width < 4:
            raise ValueError(f"width must be at least 4; got {width}.")
        self.camotta_host = presets.sfnet(size)
        self.camotta_fit: Fitted | None = None
        self.settings: dict[str, Any] = {"backbone": backbone, "size": size, "width": width}
        self.settings |= {"attention": attention, "boundary": boundary}
        self.backbone = Backbone(backbone, pretrained, size, revision)
        self.neck = PyramidNeck(self.backbone.channels) if self.backbone.patch else None
        self.decoder = Decoder((self.neck or self.backbone).channels, width, attention, boundary)
        self._hub_digest = self._backbone_digest() if pretrained else None

    def forward(self, image: Tensor) -> Tensor:
        return resize(self.maps(image).final, image)

    def maps(self, image: Tensor) -> Maps:
        """Everything that training supervises."""
        return self.decode(self.backbone(image))

    def decode(self, features: list[Tensor]) -> Maps:
        return self.decoder(self.neck(features) if self.neck else features)

    def _backbone_digest(self) -> str:
        return digest(self.backbone.state_dict().values())

    def save_pretrained(self, folder: File) -> None:
        """Write the settings, weights and fit. A backbone that is still the hub's is left out."""
        from_hub = self._hub_digest is not None and self._hub_digest == self._backbone_digest()
        tensors = {
            f"weights/{name}": tensor
            for name, tensor in self.state_dict().items()
            if not (from_hub and name.startswith("backbone."))
        }
        fit = self.camotta_fit
        offsets = fit.offsets_for(self, self.camotta_host) if fit else {}
        tensors |= {f"fit/{name}": offset for name, offset in offsets.items()}
        header = {
            "format_version": FORMAT_VERSION,
            "sfnet": self.settings,
            # Training at another size changes this, but not what the backbone was built for.
            "photo_size": self.camotta_host.size,
            "hub_backbone": vars(Identity(self.backbone, _PROBED).fingerprint)
            if from_hub
            else None,
            "hub_revision": self.backbone.revision if from_hub else None,
            "fit_seed": fit.seed if fit else 0,
            "fit_hrr": fit.hrr if fit else None,
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_tensors(Path(folder) / FILE_NAME, tensors, header)

    @classmethod
    def from_pretrained(cls, source: File | None = None) -> "SFNet":
        """Load a folder, file or hub id that `save_pretrained` wrote, ready to predict.

        With no `source`, this is the model that ships with camotta, and with "sfnet-1" the one that
        shipped with 0.2. They were trained on CAMO and COD10K, so they are for non-commercial
        research only; see `camotta/weights/README.md`.
        """
        path = _locate(source)
        tensors, header = read_tensors(path, _WRITER, FORMAT_VERSION, needs="sfnet")
        weights, offsets = (
            {key.removeprefix(part): x for key, x in tensors.items() if key.startswith(part)}
            for part in ("weights/", "fit/")
        )
        with parsing(path, _WRITER):
            hub, fit_seed = header["hub_backbone"], int(header["fit_seed"])
            revision = header.get("hub_revision")
            model = cls(**header["sfnet"], pretrained=hub is not None, revision=revision)
            model.camotta_host = replace(model.camotta_host, size=header["photo_size"])
            difference = hub and _other_backbone(model.backbone, hub, header["format_version"])
        if difference:
            raise ValueError(
                f"The backbone from the hub is not the one that {path} was trained on: "
                f"{difference}. Delete it from the hub's cache, and try again."
            )
        if hub is not None:
            weights |= model.backbone.state_dict(prefix="backbone.")
        load_strictly(model, weights, path)
        if offsets:
            model.camotta_fit = Fitted(
                offsets,
                Identity(model, _PROBED).fingerprint,
                fit_seed,
                header.get("fit_hrr", FIRST),
            )
        return model.eval()


def _other_backbone(backbone: Backbone, stored: dict[str, Any], format_version: int) -> str | None:
    if format_version == 1:
        return Identity(backbone).difference_from_magnitudes(stored)
    return Identity(backbone).difference(Fingerprint.parse(stored))


def _locate(source: File | None) -> Path:
    """What the user has on disk comes before a shipped model or a hub id of the same name."""
    shipped = Path(str(files("camotta") / "weights"))
    given = shipped if source is None else Path(source)
    path = given if given.suffix == ".safetensors" and not given.is_dir() else given / FILE_NAME
    if path.is_file():
        return path
    if source == _SHIPPED_BEFORE:
        return shipped / f"{source}.safetensors"
    if given.exists() or path == given or not isinstance(source, str):
        raise FileNotFoundError(
            f"There is no {path}. Give a folder or file that SFNet.save_pretrained wrote."
        )
    import huggingface_hub
    from huggingface_hub.utils import httpx

    try:
        return Path(huggingface_hub.hf_hub_download(source, FILE_NAME))
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise OSError(
            f"{source!r} is no folder, and the Hugging Face hub gave no {FILE_NAME} under that id. "
            f"Check the name and the network. The cause: {error}"
        ) from error
