"""The last feature is the final head's input, whatever runs after that head."""

import pytest
import torch
from networks import Tiny, block, resize, student_of
from released_models import CONFIG, HOST, SideHeadDetector
from torch import nn

from camotta import Adapter, Config, Host


class DeeplySupervised(Tiny):
    def __init__(self, run_side_head):
        super().__init__()
        self.run_side_head, self.refinement = run_side_head, block(10, 10)
        self.side_head = nn.Conv2d(10, 1, 1)
        self.deep_side_head = nn.Sequential(nn.Dropout(), block(10, 6), nn.Conv2d(6, 1, 1))

    def forward(self, image):
        coarse = self.decode(image)
        logits = self.head(self.refinement(coarse))
        return resize(logits, image), self.run_side_head(self, coarse)


@pytest.mark.parametrize(
    "run_side_head",
    [
        lambda model, coarse: model.side_head(coarse),
        lambda model, coarse: model.deep_side_head(coarse),
        lambda model, coarse: model.head(coarse),
    ],
    ids=["convolution", "starts with an identity", "shared with the final head"],
)
def test_feature_is_the_final_heads_input(noisy, run_side_head):
    model = DeeplySupervised(run_side_head).eval()
    adapter = Adapter(model, Host(output=0), Config(guide=None, precision="float32"))
    adapter(noisy[:1], 0)
    student = student_of(adapter)
    feature = student.frozen(student.call.normalisation.undo(noisy[:1]), student.call).feature
    torch.testing.assert_close(feature, model.refinement(model.decode(noisy[:1])))


def test_new_adapter_file_keeps_the_final_heads_input(scenes, noisy, tmp_path, unguided):
    adapter = Adapter(SideHeadDetector(), HOST, CONFIG)
    adapter.fit(list((255 * scenes[0][:2]).byte()), steps=1).save(tmp_path / "adapter")
    loaded = Adapter.load(tmp_path / "adapter", SideHeadDetector())
    loaded(noisy[:1], 0)
    assert student_of(loaded).wiring.feature.name == "head"
