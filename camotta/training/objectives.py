"""What `train` lowers: the detector's own loss, or Eq. 25 with HCL."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from camotta.engine.sample import Example
from camotta.engine.student import Student
from camotta.hcl.objective import HCL
from camotta.hosts import outputs, prompts
from camotta.hosts.prompts import Call
from camotta.hosts.wiring import Pass
from camotta.imaging.windows import Window
from camotta.isolation.context import global_generator
from camotta.methods.algorithm1 import algorithm_1
from camotta.models.decoder import Maps
from camotta.models.sfnet import SFNet
from camotta.training.recipe import Recipe
from camotta.training.supervision import sfnet_loss, stage_losses

# uint8 pixels, their uint8 masks, and each image's own prompts.
Batch = tuple[Tensor, Tensor, Mapping[str, Tensor]]


class Objective(nn.Module):
    """Trains `model` itself. `student` says how it is wired, and how HCL starts."""

    def __init__(
        self, model: nn.Module, student: Student, call: Call, recipe: Recipe, joint: bool
    ) -> None:
        super().__init__()
        self.model, self.recipe, self.call = model, recipe, call
        self.device, self.host, self.wiring = student.device, student.host, student.wiring
        self.hcl = HCL(self.wiring, student.config).to(self.device) if joint else None
        if self.hcl:
            self.hcl.require_feature()
            self.hcl.load_state_dict(student.networks.state_dict())
        if type(model) is SFNet and self.host.forward is None:
            self.host = replace(self.host, forward=SFNet.maps)
            self.wiring = replace(self.wiring, path=(0,))

    def forward(self, batch: Batch, step: int) -> Tensor:
        pixels, masks = (
            part.to(self.device, non_blocking=True).float() / 255 for part in batch[:2]
        )
        own = {name: value.to(self.device) for name, value in batch[2].items()}
        mirrored = self.recipe.flip and prompts.is_understood(self.call, self.host)
        # Batches are shuffled, so mirroring every other one is as good as a coin for each image.
        window = Window.whole(tuple(pixels.shape[-2:]), mirrored and step % 2 == 1)
        pixels, masks = window.mirror(pixels), window.mirror(masks)
        # The pipelines that take prompts take one image at a time.
        count = len(pixels) if own else 1
        losses = []
        for index, part in enumerate(zip(pixels.chunk(count), masks.chunk(count), strict=True)):
            inputs = {**self.call.inputs, **{name: value[index] for name, value in own.items()}}
            call = prompts.moved(Call(self.call.normalisation, inputs), self.host, window)
            losses.append(self._loss(*part, call))
        return torch.stack(losses).mean()

    def _loss(self, pixels: Tensor, masks: Tensor, call: Call) -> Tensor:
        def detect(views: list[Tensor], tokens: Tensor | None) -> list[Pass]:
            guide = partial(self.hcl, guidance=tokens) if self.hcl and tokens is not None else None
            images = map(call.normalisation.apply, views)
            return [self.wiring.run(self.model, self.host, x, call.inputs, guide) for x in images]

        if self.hcl is None:
            return self._supervise(detect([pixels], None)[0], masks)
        example = Example(pixels, call, pixels, prepared=self.hcl.prepare(pixels))
        # The loop seeds this generator at each step.
        terms, seen = algorithm_1(self.hcl, detect, example, global_generator(self.device))
        return sum(terms.values(), self._supervise(seen, masks))

    def _supervise(self, seen: Pass, masks: Tensor) -> Tensor:
        if isinstance(seen.output, Maps):
            every_stage = self.hcl is not None or self.recipe.loss == "structure"
            return sfnet_loss(seen.output, masks, every_stage)
        sides = self.host.side_outputs if outputs.is_as_described(seen.output, self.host) else ()
        coarse = [outputs.follow(seen.output, outputs.as_path(side)) for side in sides]
        stages = [
            outputs.as_logits(each, self.wiring.activation, self.wiring.white) for each in coarse
        ]
        return stage_losses([seen.logits, *stages], masks)
