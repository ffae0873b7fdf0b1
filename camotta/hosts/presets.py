"""Ready `Host` values for public detectors, and how each is recognised."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from torch import nn

from camotta.hosts import pipelines
from camotta.hosts.host import Host
from camotta.hosts.normalisation import IMAGENET
from camotta.hosts.pipelines import DUTS

_SAM = Host(size=1024, mean=IMAGENET.mean, std=IMAGENET.std, activation="logits")
_MARINE = Host(size=512, mean=DUTS.mean, std=DUTS.std)


def _given(**inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if value is not None}


def _coarse_to_fine(size: int, final: int, count: int | None = None) -> Host:
    return Host(size, output=final, side_outputs=range(final), output_count=count or final + 1)


def camoformer() -> Host:
    return replace(_coarse_to_fine(384, 4), mean=DUTS.mean, std=DUTS.std, channels="bgr")


def spider(filter_list: Any = None, mask_list: Any = None, task: int | None = None) -> Host:
    """Prompt images and their masks, as Spider takes them: a batch, or a list of one per task."""
    return Host(
        size=384,
        forward=pipelines.spider,
        activation="logits",
        feature="output3",
        prompts={"filter_list": "fixed", "mask_list": "fixed"},
        inputs=_given(filter_list=filter_list, mask_list=mask_list, task=task),
    )


def dsam(depth: Any = None, box: Any = None) -> Host:
    """DSAM's preparation crops `depth` to the box, so it is mirrored but never cropped again."""
    return replace(
        _SAM,
        forward=pipelines.dsam,
        feature="mask_decoder.output_upscaling",
        prompts={"depth": "crop", "box": "box"},
        inputs=_given(depth=depth, box=box),
    )


def sam_ttt(box: Any = None, boundary: Any = None) -> Host:
    return replace(
        _SAM,
        forward=pipelines.sam_ttt,
        feature="mask_decoder.output_upscaling",
        prompts={"box": "box", "boundary": "mask"},
        inputs=_given(box=box, boundary=boundary),
    )


def sam(box: Any = None) -> Host:
    """The `SamModel` of Hugging Face's transformers."""
    return replace(_SAM, forward=pipelines.sam, prompts={"box": "box"}, inputs=_given(box=box))


def mas_sam() -> Host:
    feature = "sam.mask_decoder.desam.fu4"
    return replace(_MARINE, forward=pipelines.mas_sam, activation="logits", feature=feature)


def dual_sam() -> Host:
    marine = replace(_MARINE, feature="desam.fu4")
    return replace(marine, forward=pipelines.dual_sam, activation="probabilities")


def sinet_v2() -> Host:
    return _coarse_to_fine(352, 3)


def pranet() -> Host:
    return _coarse_to_fine(352, 3)


def pfnet() -> Host:
    return _coarse_to_fine(416, 3)


def feder() -> Host:
    return _coarse_to_fine(384, 4, count=9)


def dgnet() -> Host:
    return _coarse_to_fine(352, 0, count=2)


def hitnet() -> Host:
    return Host(704, forward=pipelines.hitnet, activation="logits")


def zoomnext() -> Host:
    """Photos come at the largest of its three scales. The model normalises them itself."""
    return Host(576, mean=0, std=1, forward=pipelines.zoomnext, activation="logits")


def birefnet() -> Host:
    return Host(1024)


def sfnet(size: int = 512) -> Host:
    return Host(size, IMAGENET.mean, IMAGENET.std, activation="logits")


# A model is recognised by its class's name together with these children.
_SIGNATURES: dict[Callable[[], Host], tuple[str, str]] = {
    camoformer: ("CamoFormer", "encoder.patch_embed4 decoder.predtrans1 decoder.predtrans5"),
    spider: ("Spider_(Swin|ConvNeXt|fast_prompt_infer)", "bkbone bkbone_prompt cross_atten3"),
    dsam: ("Sam", "image_encoder pvt BC DWT ME loop_finer"),
    sam_ttt: ("Sam", "image_encoder DWT ME routefuse"),
    sam: ("SamModel", "vision_encoder prompt_encoder mask_decoder"),
    mas_sam: ("LoRA_Sam", "adapter sam.mask_decoder.desam.fu4"),
    dual_sam: ("LoRA_Sam", "adapter1 adapter2 global_adapter desam"),
    sinet_v2: ("Network", "resnet rfb2_1 NCD RS3 RS4 RS5"),
    pranet: ("PraNet", "resnet agg1 ra2_conv4 ra4_conv5"),
    pfnet: ("PFNet", "positioning focus1 focus2 focus3"),
    feder: ("Network", "shared_encoder GCM3 GPM REM11 LL_down"),
    dgnet: ("DGNet", "context_encoder texture_encoder git ncd"),
    hitnet: ("Hitnet", "backbone out_SAM out_CFM"),
    zoomnext: (r"(RN50|PvtV2B\d|EffB\d)_ZoomNeXt", "encoder siu_5 normalizer.mean predictor"),
    birefnet: ("BiRefNet", "bb decoder.conv_out1"),
}


def _has(model: Any, path: str) -> bool:
    for name in path.split("."):
        model = getattr(model, name, None)
    return model is not None


def recognise(model: nn.Module) -> tuple[str, Host] | None:
    """The name and value of the preset that the model carries or is known by."""
    if isinstance(carried := getattr(model, "camotta_host", None), Host):
        return "the model's own", carried
    for preset, (name, parts) in _SIGNATURES.items():
        if re.fullmatch(name, type(model).__name__) and all(_has(model, p) for p in parts.split()):
            return preset.__name__, preset()
    return None


def complete(host: Host, model: nn.Module) -> Host:
    """Fill in what `host` leaves out from the model's preset, if it has one."""
    if (found := recognise(model)) is None:
        return host
    blank = Host()
    given = {f.name for f in fields(Host) if getattr(host, f.name) != getattr(blank, f.name)}
    if host.mean is not None or host.channels == "bgr":
        given |= {"mean", "std", "channels"}
    if host.output is not None:
        given |= {"output_count", "side_outputs"}
    if host.forward is not None:
        given |= {"output", "output_count", "side_outputs", "activation", "prompts"}
    return replace(found[1], **{name: getattr(host, name) for name in given})
