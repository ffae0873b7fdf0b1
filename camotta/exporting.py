"""What `Adapter.export` returns: one pass of the restorer and the adapted model."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn

from camotta.engine.precision import as_float32
from camotta.engine.sample import Sample
from camotta.engine.student import State
from camotta.hcl.objective import HCL
from camotta.isolation.replica import replicate
from camotta.methods import Method


class Exported(nn.Module):
    """From the model's (B, 3, H, W) input, at the example's size, to (B, 1, H, W) probabilities.

    It shares nothing with the adapter or the caller's model.
    """

    def __init__(self, sample: Sample, method: Method, state: State) -> None:
        super().__init__()
        student = sample.student
        self.wiring, self.call, self.description = student.wiring, sample.call, student.host
        self.host = replicate(sample.session.model, lambda x: as_float32(x).clone())
        # Made anew, since the student's run in its precision.
        self.networks = method.networks(student).to(student.device)
        self.networks.load_state_dict(student.networks.state_dict())
        self.restorer = copy.deepcopy(getattr(method, "restorer", None))
        for name, value in state.items():
            (self if name.startswith("host.") else self.networks).get_parameter(name).copy_(value)
        self.requires_grad_(False)
        # The flag is set directly, because research code overrides `train` and `eval`.
        for module in self.modules():
            module.training = False

    def forward(self, image: Tensor, **model_inputs: Any) -> Tensor:
        """Inputs that are left out are those of the example."""
        steer, convention = None, self.call.normalisation
        if isinstance(hcl := self.networks, HCL):
            pixels = convention.undo(image).clamp(0, 1)
            restored, guidance = hcl.restoration(pixels)
            if guidance is not None:
                steer = partial(hcl, guidance=guidance)
            if hcl.config.restore:
                restored = restored if self.restorer is None else self.restorer(pixels).clamp(0, 1)
                image = convention.apply(restored)
        inputs = {**self.call.inputs, **model_inputs}
        return self.wiring.run(self.host, self.description, image, inputs, steer).logits.sigmoid()
