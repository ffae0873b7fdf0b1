"""Bad input names its cause and its fix, and leaves the model as it was."""

import numpy as np
import pytest
import torch
from networks import Wrapped, snapshot

from camotta import Config, Host, HostError, adapt

IMAGE = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"image": IMAGE.permute(0, 2, 3, 1)}, ValueError, r"shape \(32, 32, 3\).*permute"),
        ({"image": IMAGE[:, :1]}, ValueError, "repeat a grey channel"),
        ({"image": IMAGE[0, 0]}, ValueError, r"\(B, 3, H, W\)"),
        ({"image": IMAGE[:0]}, ValueError, "no image"),
        ({"image": IMAGE[..., :2]}, ValueError, "at least 8 pixels"),
        ({"image": IMAGE.long()}, TypeError, "dtype torch.int64.*uint8"),
        ({"image": np.zeros((32, 32, 3))}, TypeError, "dtype float64.*uint8"),
        ({"image": np.zeros((3, 32, 32), np.uint8)}, ValueError, r"\(H, W, 3\)"),
        ({"image": None}, TypeError, "not a NoneType"),
        ({"image": "absent.jpg"}, FileNotFoundError, "absent.jpg"),
        ({"image": IMAGE.to("meta")}, ValueError, r"device meta.*image\.to\('cpu'\)"),
        ({"image": IMAGE.where(IMAGE > 0.01, torch.nan)}, ValueError, "NaN.*nan_to_num"),
        ({"iters": -1}, ValueError, "iters must be 0 or more"),
        ({"iters": 2.5}, TypeError, "iters must be a whole number"),
        ({"config": {"top_k": 1}}, TypeError, "config must be a Config"),
        ({"host": Host(output=3)}, HostError, "output=3.*matches nothing"),
        ({"host": Host(stages=["stage"])}, HostError, "stages=.*nearest"),
    ],
)
def test_bad_arguments(model, arguments, error, words):
    state = snapshot(model.train())
    with pytest.raises(error, match=words):
        adapt(model, **{"image": IMAGE, **arguments})
    assert snapshot(model) == state


@pytest.mark.parametrize(
    ("finish", "words"),
    [
        (lambda x: x.mean((2, 3)), r"no mask.*Host\(forward=.*\(1, 1\)"),
        (lambda x: x.repeat(1, 21, 1, 1), r"no mask.*\(1, 21, 32, 32\)"),
        (lambda x: None, "no mask.*NoneType"),
        (lambda x: torch.from_numpy(x.detach().numpy()), r"no gradient.*Host\(forward="),
        (lambda x: (x > 0).float(), "no gradient"),
        (lambda x: x * torch.nan, "NaN.*weights"),
    ],
)
def test_bad_models(model, finish, words):
    broken = Wrapped(model, finish).train()
    state = snapshot(broken)
    with pytest.raises(HostError, match=words):
        adapt(broken, IMAGE)
    assert snapshot(broken) == state


def test_forward_may_not_reach_around_the_copy(model):
    for forward in (lambda _, image: model(image), model.decode):
        with pytest.raises(HostError, match="first argument"):
            adapt(model, IMAGE, host=Host(forward=forward))


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (Config, {"top_k": 0}),
        (Config, {"spatial_ratio": 1.5}),
        (Config, {"learning_rate": float("nan")}),
        (Config, {"patch_size": 1.5}),
        (Config, {"mask_pattern": "stripes"}),
        (Config, {"affinity": "no"}),
        (Host, {"mean": (0.5, 0.5, 0.5)}),
        (Host, {"mean": (124, 119, 103), "std": (57, 56, 58)}),
        (Host, {"std": 0, "mean": 0}),
        (Host, {"size": 0}),
        (Host, {"activation": "sigmoid"}),
    ],
)
def test_bad_settings(make, fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        make(**fields)
