"""How to get the final map from the detectors whose plain `forward` does not return it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from camotta.hosts.host import HostError
from camotta.hosts.normalisation import Normalisation
from camotta.imaging.filters import area_means

# CamoFormer, MAS-SAM and Dual-SAM share these figures, though only the first takes BGR.
DUTS = Normalisation(
    tuple(value / 255 for value in (124.55, 118.90, 102.94)),
    tuple(value / 255 for value in (56.77, 55.97, 57.50)),
)

# By a weight of the backbone, which outlives the layers of a copy that is made anew for each pass.
_PROMPT_FEATURES = WeakIdKeyDictionary()


def _one_box(box: Tensor) -> Tensor:
    if box.numel() != 4:
        raise HostError(f"box= takes one box for each image; got shape {tuple(box.shape)}.")
    return box.reshape(1, 1, 4)


def _sam_decode(model: Any, embedding: Tensor, sparse: Tensor, dense: Tensor) -> Tensor:
    positions = model.prompt_encoder.get_dense_pe()
    return model.mask_decoder(embedding, positions, sparse, dense, multimask_output=False)[0]


def dsam(model: Any, image: Tensor, depth: Tensor, box: Tensor) -> Tensor:
    depth = F.interpolate(depth, image.shape[-2:], mode="bilinear").expand_as(image)
    appearance, geometry = model.image_encoder(image), model.image_encoder(depth.to(image.dtype))
    sparse, dense = model.prompt_encoder(None, _one_box(box), None)
    corrected, pyramid = model.BC(model.pvt(image)[3])
    detail = model.DWT(torch.cat([pyramid, corrected], dim=1))
    dense, sparse = model.ME(dense, detail, sparse)
    logits = _sam_decode(model, appearance, sparse, dense)
    return 0.9 * logits + 0.1 * model.loop_finer(logits, geometry, geometry)


def sam_ttt(model: Any, image: Tensor, box: Tensor, boundary: Tensor) -> Tensor:
    embedding = model.image_encoder(image)
    boundary = area_means(boundary, [4 * side for side in embedding.shape[-2:]])
    sparse, dense = model.prompt_encoder(None, _one_box(box), None)
    _, outline = model.prompt_encoder(None, None, boundary.to(image.dtype))
    detail = model.DWT(embedding)
    first, second = (model.ME(outline, dense, detail, sparse, route=route) for route in (1, 2))
    dense, sparse = model.routefuse(*first, *second)
    return _sam_decode(model, embedding, sparse, dense)


def sam(model: Any, image: Tensor, box: Tensor) -> Tensor:
    boxes = _one_box(box).to(image.dtype)
    return model(pixel_values=image, input_boxes=boxes, multimask_output=False).pred_masks[:, 0]


def mas_sam(model: Any, image: Tensor) -> Tensor:
    return model(image, True, image.shape[-1])


def dual_sam(model: Any, image: Tensor) -> Tensor:
    """Adds the copy whose gamma takes the mean grey to one half, and lets neighbours vote."""
    # The power has no gradient at 0, so black is set aside.
    pixels = DUTS.undo(image).clamp(1e-4, 1)
    red, green, blue = pixels.detach().mean((2, 3), keepdim=True).split(1, dim=1)
    grey = (0.299 * red + 0.587 * green + 0.114 * blue).clamp_max(0.999)
    evened = DUTS.apply(pixels ** (-1 / grey.log2()) * (pixels > 1e-4))
    links = model(image, evened, True, image.shape[-1], 1)[0][0].float().sigmoid()
    # (Right, down), as the published test moves them; it takes every two-pixel link as -1.
    shifts = ((0, -1), (0, 1), (-1, 0), (1, 0), (-1, 0), (-1, 0), (0, -1), (0, -1))
    answers = [F.pad(links[:, 7 - i], (x, -x, y, -y)) for i, (x, y) in enumerate(shifts)]
    return (links * torch.stack(answers, dim=1)).amax(1, keepdim=True)


def hitnet(model: Any, image: Tensor) -> Tensor:
    refinements, last = model(image)
    return refinements[-1] + last


def zoomnext(model: Any, image: Tensor) -> Tensor:
    sides = {"image_s": 192, "image_m": 384, "image_l": 576}
    return model({key: F.interpolate(image, side, mode="bilinear") for key, side in sides.items()})


def spider(
    model: Any, image: Tensor, filter_list: Any, mask_list: Any, task: int | None = None
) -> Tensor:
    tasks, masks = ([x] if isinstance(x, Tensor) else x for x in (filter_list, mask_list))
    if task not in range(len(tasks)) and (task is not None or len(tasks) > 1):
        raise HostError(f"Spider got prompts for {len(tasks)} tasks; choose one with task=INDEX.")
    prompts = [tasks[task or 0].to(image.dtype)], [masks[task or 0].to(image.dtype)]
    # Its fused attention exists only on CUDA.
    model.cross_atten3.attn.use_sdpa = image.is_cuda

    # The twin backbone is frozen, and 64 prompt images cost 64 passes: run it once.
    twin, weight = model.bkbone_prompt, next(model.bkbone_prompt.parameters())
    known = _PROMPT_FEATURES.get(weight)
    if known is None or not torch.equal(known[0], prompts[0][0]):
        with torch.no_grad():
            known = _PROMPT_FEATURES[weight] = prompts[0][0].clone(), twin(prompts[0][0])[-1]
    twin.forward = lambda _: (None, None, None, known[1])
    try:
        if type(model).__name__ != "Spider_fast_prompt_infer":
            return model(image, *prompts)
        kernels = model(None, *prompts, True, None, "swin")
        return model(image, None, None, False, kernels, "swin")
    finally:
        del twin.forward
