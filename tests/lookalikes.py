"""Small networks that are named, called and shaped like the public detectors, with their quirks.

Each entry of `LOOKALIKES` builds one, with its model inputs and with its own way from a normalised
image to probabilities. Their names are chosen to fit the presets; `published.py` has the real ones.
"""

import math
from collections import OrderedDict
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from networks import Tiny, block, resize
from torch import nn

BOX = torch.tensor([[8.0, 12.0, 40.0, 50.0]])
# Dual-SAM's, for RGB levels from 0 to 255.
MEAN, STD = torch.tensor([[124.55, 118.90, 102.94], [56.77, 55.97, 57.50]]).view(2, 3, 1, 1)


class Entry(NamedTuple):
    model: nn.Module
    own: object
    inputs: dict


def head():
    return nn.Conv2d(10, 1, 1)


def named(name, forward, parts):
    """A `Tiny` of that class name, with a head at each dotted path in `parts`."""
    model = type(name, (Tiny,), {"forward": forward})()
    for path in parts.split():
        *parents, leaf = path.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        module.add_module(leaf, head())
    return model


def maps(model, image, count):
    """That many maps of one shape, all different."""
    logits = resize(model.head(model.decode(image)), image)
    return [logits * (1 + index) - index for index in range(count)]


def several(name, parts, count, final, finish=lambda model, logits: logits):
    def forward(model, image):
        return tuple(finish(model, each) for each in maps(model, image, count))

    model = named(name, forward, parts)
    return Entry(model, lambda x: maps(model, x, count)[final].sigmoid(), {})


def pfnet():
    def finish(model, logits):
        return logits if model.training else logits.sigmoid()

    return several("PFNet", "positioning focus1 focus2 focus3", 4, 3, finish)


def hitnet():
    def forward(model, image):
        return maps(model, image, 4), resize(model.out_SAM(model.decode(image)), image)

    model = named("Hitnet", forward, "backbone out_SAM out_CFM")
    return Entry(model, lambda x: (model(x)[0][3] + model(x)[1]).sigmoid(), {})


def birefnet():
    def forward(model, image):
        feature = model.decode(image)
        half = model.decode(F.interpolate(image, scale_factor=0.5))
        logits = [resize(model.decoder.conv_out1(feature + resize(half, feature)), image)]
        return [[logits], None] if model.training else logits

    model = named("BiRefNet", forward, "bb")
    model.decoder = nn.Sequential(model.decoder)
    model.decoder.conv_out1 = head()
    model.decoder.forward = model.decoder[0].forward
    return Entry(model, lambda x: model(x)[-1].sigmoid(), {})


def zoomnext():
    def forward(model, data):
        assert not model.training, "training needs data['mask']"
        large, middle, small = (model.decode(data[f"image_{k}"] - 0.45) for k in "lms")
        return model.predictor(middle + resize(large, middle) + resize(small, middle))

    def own(x):
        sides = {"image_s": 192, "image_m": 384, "image_l": 576}
        data = {key: F.interpolate(x, side, mode="bilinear") for key, side in sides.items()}
        return resize(model(data), x).sigmoid()

    model = named("PvtV2B2_ZoomNeXt", forward, "encoder siu_5 normalizer.mean predictor")
    return Entry(model, own, {})


def spider():
    def forward(model, image, filter_list, mask_list):
        assert not model.cross_atten3.attn.use_sdpa or image.is_cuda, "no such kernel on a CPU"
        feature, channels = model.output3(model.decode(image)), []
        for prompts, masks in zip(filter_list, mask_list, strict=True):
            with torch.no_grad():
                seen = model.bkbone_prompt(prompts)[3]
            kernel = (seen * resize(masks, seen)).mean((0, 2, 3)).view(1, -1, 1, 1)
            channels.append(resize(F.conv2d(feature, kernel - kernel.mean()), image))
        return torch.cat(channels, dim=1)

    class Twin(Tiny):
        def forward(self, image):
            return [self.decode(image)] * 4

    def own(x):
        model.cross_atten3.attn.use_sdpa = False
        logits = model(x, inputs["filter_list"], inputs["mask_list"])
        model.cross_atten3.attn.use_sdpa = True
        return logits[:, 1:].sigmoid()

    model = named("Spider_Swin", forward, "bkbone cross_atten3.attn")
    model.bkbone_prompt, model.output3 = Twin(), block(10, 10)
    model.cross_atten3.attn.use_sdpa = True
    inputs = {"filter_list": [*torch.randn(2, 2, 3, 64, 64)], "task": 1}
    inputs["mask_list"] = [*torch.rand(2, 2, 1, 64, 64).round()]
    return Entry(model, own, inputs)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Encoder(Tiny):
    forward = Tiny.decode


class PromptEncoder(nn.Module):
    def forward(self, points, boxes, masks):
        dense = torch.zeros(1, 1, 16, 16) if masks is None else F.avg_pool2d(masks, 4)
        return boxes, dense

    def get_dense_pe(self):
        return torch.arange(16) * 4 + 2


class MaskDecoder(nn.Module):
    """Finds the object only inside the box."""

    def __init__(self):
        super().__init__()
        self.output_upscaling, self.head = block(10, 10), head()

    def forward(self, embedding, places, boxes, dense, multimask_output):
        left, top, right, bottom = boxes.flatten()
        inside = ((places > top) & (places < bottom))[:, None] & (places > left) & (places < right)
        return self.head(self.output_upscaling(embedding + dense)) + 12 * inside - 6, None


class Sam(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_encoder, self.DWT = Encoder(), Function(lambda x: x.mean(1, keepdim=True))
        self.prompt_encoder, self.mask_decoder = PromptEncoder(), MaskDecoder()

    def forward(self, batched_input, multimask_output):
        raise AssertionError("this forward is not the model's pipeline")

    def decode(self, embedding, dense):
        places = self.prompt_encoder.get_dense_pe()
        return self.mask_decoder(embedding, places, BOX, dense, False)[0]


def dsam():
    model, depth = Sam(), torch.randn(1, 3, 64, 64)
    model.pvt = nn.Sequential(block(3, 4, 4), Function(lambda x: [x] * 4))
    model.BC = Function(lambda x: (x, 2 * x))
    model.ME = Function(lambda dense, detail, sparse: (dense + detail, sparse))
    model.loop_finer = Function(lambda logits, a, b: logits * (a + b).mean(1, keepdim=True))

    def own(x):
        logits = model.decode(model.image_encoder(x), 1.5 * model.pvt(x)[3].mean(1, keepdim=True))
        finer = 2 * logits * model.image_encoder(depth).mean(1, keepdim=True)
        return resize(0.9 * logits + 0.1 * finer, x).sigmoid()

    return Entry(model, own, {"depth": depth, "box": BOX})


def sam_ttt():
    model, boundary = Sam(), torch.rand(1, 1, 64, 64)
    model.ME = Function(lambda edge, dense, detail, box, route: (edge + route * detail, box))
    model.routefuse = Function(lambda a, box, b, _: (a - 2 * b, box))

    def own(x):
        embedding = model.image_encoder(x)
        dense = -F.avg_pool2d(boundary, 4) - 3 * embedding.mean(1, keepdim=True)
        return resize(model.decode(embedding, dense), x).sigmoid()

    return Entry(model, own, {"box": BOX, "boundary": boundary})


def sam():
    class SamModel(Sam):
        def forward(self, pixel_values, input_boxes, multimask_output):
            embedding, places = self.vision_encoder(pixel_values), torch.arange(16) * 4 + 2
            logits, _ = self.mask_decoder(embedding, places, input_boxes, 0, multimask_output)
            return SimpleNamespace(pred_masks=logits[:, None])

    model = SamModel()
    model.vision_encoder = model._modules.pop("image_encoder")
    return Entry(model, lambda x: resize(model(x, BOX, 0).pred_masks[0], x).sigmoid(), {"box": BOX})


def mas_sam():
    def forward(model, image, multimask_output, image_size):
        feature = model.sam.mask_decoder.desam.fu4(model.decode(image))
        return F.interpolate(model.adapter(feature), image_size, mode="bilinear")

    model = named("LoRA_Sam", forward, "sam.mask_decoder.desam.fu4").requires_grad_(False)
    model.adapter, model.sam.mask_decoder.desam.fu4 = nn.Conv2d(10, 2, 1), block(10, 10)
    return Entry(model, lambda x: model(x, 1, 64).softmax(1)[:, 1:], {})


def gamma_copy(levels):
    """What Dual-SAM's gamma.py makes of each photo, before it rounds to 8 bits."""
    grey = torch.einsum("bchw,c->bhw", levels, torch.tensor([0.299, 0.587, 0.114]))
    powers = [math.log(0.5, each.mean().item() / 255) for each in grey]
    return 255 * torch.stack([(x / 255) ** power for x, power in zip(levels, powers, strict=True)])


def dual_sam():
    def forward(model, image, gamma_image, multimask_output, image_size, fake_index):
        feature = model.decode(image) + 4 * model.decode(gamma_image)
        return [[resize(model.desam(feature), image)] * 4] * 2

    def own(x):
        levels = (x * STD + MEAN).round().clamp(0, 255)
        links = model(x, (gamma_copy(levels) - MEAN) / STD, 1, 64, 1)[0][0].sigmoid()[0]
        down, right = torch.eye(65)[:-1, 1:], torch.eye(65)[1:, :-1]
        moves = {"up": lambda m: down.T @ m, "down": lambda m: down @ m}
        moves |= {"left": lambda m: m @ right.T, "right": lambda m: m @ right}
        order = ["up", "down", "left", "right", "left", "left", "up", "up"]
        votes = [links[i] * moves[way](links[7 - i]) for i, way in enumerate(order)]
        return torch.stack(votes).amax(0)[None, None]

    model = named("LoRA_Sam", forward, "adapter1 adapter2 global_adapter")
    model.desam = nn.Sequential(OrderedDict(fu4=nn.Conv2d(10, 6, 1), pre4=nn.Conv2d(6, 8, 1)))
    return Entry(model, own, {})


def camoformer():
    def forward(model, image, shape=None):
        return tuple(maps(model, image, 5))

    model = named("CamoFormer", forward, "encoder.patch_embed4")
    model.decoder.predtrans1 = model.decoder.predtrans5 = nn.Identity()
    return Entry(model, lambda x: model(x)[4].sigmoid(), {})


LOOKALIKES = {
    "camoformer": camoformer,
    "spider": spider,
    "dsam": dsam,
    "sam_ttt": sam_ttt,
    "sam": sam,
    "mas_sam": mas_sam,
    "dual_sam": dual_sam,
    "sinet_v2": lambda: several("Network", "resnet rfb2_1 NCD RS3 RS4 RS5", 4, 3),
    "pranet": lambda: several("PraNet", "resnet agg1 ra2_conv4 ra4_conv5", 4, 3),
    "pfnet": pfnet,
    "feder": lambda: several("Network", "shared_encoder GCM3 GPM REM11 LL_down", 9, 4),
    "dgnet": lambda: several("DGNet", "context_encoder texture_encoder git ncd", 2, 0),
    "hitnet": hitnet,
    "zoomnext": zoomnext,
    "birefnet": birefnet,
}


def lookalike(name):
    torch.manual_seed(0)
    entry = LOOKALIKES[name]()
    entry.model.eval()
    return entry
