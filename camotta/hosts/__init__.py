"""How a foreign network is called and listened to, with presets for the public detectors."""

from camotta.hosts.presets import (
    birefnet,
    camoformer,
    dgnet,
    dsam,
    dual_sam,
    feder,
    hitnet,
    mas_sam,
    pfnet,
    pranet,
    sam,
    sam_ttt,
    sfnet,
    sinet_v2,
    spider,
    zoomnext,
)

__all__ = [
    "birefnet",
    "camoformer",
    "dgnet",
    "dsam",
    "dual_sam",
    "feder",
    "hitnet",
    "mas_sam",
    "pfnet",
    "pranet",
    "sam",
    "sam_ttt",
    "sfnet",
    "sinet_v2",
    "spider",
    "zoomnext",
]
