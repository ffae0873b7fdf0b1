"""With no such GPU at hand, these check that the operators which fail there are never called."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms.functional import to_pil_image

from camotta import Adapter, Host
from camotta.hosts.interception import OperatorMode
from camotta.imaging.degradations import Degradation
from camotta.imaging.filters import area_means
from camotta.methods import MaskedReconstruction, Replay


@pytest.mark.parametrize(("old", "new"), [((352, 384), (56, 56)), ((9, 30), (24, 7))])
def test_area_means_are_adaptive_pooling(old, new):
    maps = torch.rand(2, 3, *old, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(area_means(maps, new), F.adaptive_avg_pool2d(maps, new))


def test_no_call_pools_adaptively(model, scenes):
    called = set()

    class Noting(OperatorMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            called.add(op.name())
            return result

    guided = Replay(guide=lambda view: F.avg_pool2d(view, 14))
    with Noting():
        photo = to_pil_image(Degradation("noise:2")(scenes[0][:1])[0])
        assert "photo_kl" in Adapter(model, Host(size=72), method=guided).run(photo, 1).losses
        Adapter(model, Host(size=72), method=MaskedReconstruction())(photo, 1)
    assert not [x for x in called if any(y in x for y in ("adaptive", "eigh"))]
