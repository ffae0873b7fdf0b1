"""Steps that a graph could hold, batches and the bare call."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from networks import Wrapped, snapshot, to_input

import camotta
from camotta import Adapter, Config, SFNet
from camotta.engine import precision
from camotta.engine.trainer import Trainer
from camotta.imaging.degradations import Degradation
from camotta.isolation import capture

pytestmark = pytest.mark.usefixtures("unguided")

PAPER = Config.paper(learning_rate=1e-4, cuda_graphs=True)
GRAPHED = Config(cuda_graphs=True)
both_configs = pytest.mark.parametrize("config", [GRAPHED, PAPER], ids=["default", "paper"])


@both_configs
@pytest.mark.parametrize("backbone", [None, "pvt_v2_b0"])
def test_the_step_reads_nothing_back_and_keeps_its_shapes(
    model, noisy, config, backbone, monkeypatch
):
    step, found = Trainer._update, []

    def watched(*args):
        with capture.Obstacles().watching() as obstacles:
            report = step(*args)
        found.append(obstacles)
        return report

    monkeypatch.setattr(Trainer, "_update", watched)
    Adapter(SFNet(backbone, width=8) if backbone else model, config=config)(noisy[:1], iters=2)
    assert found[1] == []


@pytest.mark.parametrize("mixes", [False, True])
def test_images_at_once_get_their_own_masks(model, scenes, monkeypatch, mixes):
    kinds = ["noise:2", "blur:2", "noise:2", "clean", "noise:2"]
    images = torch.cat([to_input(Degradation(k)(scenes[0][:1], i)) for i, k in enumerate(kinds)])
    detector, sizes = Wrapped(model, lambda x: x - x.mean() * mixes), []
    alone = Adapter(detector, config=Config(precision="float32"))(images, 2)
    monkeypatch.setattr(precision, "favours_batches", lambda _: True)
    detector.register_forward_hook(lambda _, args, __: sizes.append(len(args[0])))
    together = Adapter(detector, config=Config(precision="float32", images_at_once=4))(images, 2)
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    assert (max(sizes) > 2) != mixes


def test_images_at_once_fall_back_to_their_own_masks(model, noisy):
    alone, together = (
        Adapter(model, config=Config.paper(learning_rate=1e9, images_at_once=count)).run(noisy, 3)
        for count in (1, 2)
    )
    assert "adapted" not in together.statuses
    assert torch.equal(together.mask, alone.mask)


def test_a_loop_of_bare_calls_sees_every_change(model, noisy):
    changes = [
        lambda: model.head.weight.data.neg_(),
        lambda: setattr(model.head.bias, "data", torch.ones(1)),
        lambda: model.decoder[1].running_mean.add_(1),
        lambda: setattr(model.decoder[1], "eps", 1.0),
    ]
    for change in changes:
        for _ in range(3):
            camotta.adapt(model, noisy, iters=0)
        change()
        torch.testing.assert_close(camotta.adapt(model, noisy, iters=0), model(noisy).sigmoid())
    assert torch.equal(camotta.adapt(model, noisy, iters=2), Adapter(model)(noisy, iters=2))


def test_a_model_that_writes_its_weights_never_writes_the_callers(model, noisy):
    def shrink(layer, _):
        layer.weight.data.mul_(0.9)

    model.head.register_forward_pre_hook(shrink)
    state = snapshot(model)
    for _ in range(5):
        camotta.adapt(model, noisy, iters=0)
    assert snapshot(model) == state


def test_remembered_anchors_change_nothing(model, noisy, monkeypatch):
    random = Wrapped(model, lambda logits: logits + 0.1 * torch.randn_like(logits))
    remembering = Adapter(random)(noisy[:1], 14)
    monkeypatch.setattr("camotta.engine.student._ANCHOR_BYTES", 0)
    assert torch.equal(Adapter(random)(noisy[:1], 14), remembering)


def test_tensors_do_not_pile_up_over_calls_and_sizes(model, noisy):
    def live_bytes():
        for side in (32, 48, 64, 40):
            camotta.adapt(model, noisy[:1, :, :side, :side], iters=1)
        gc.collect()
        return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor)

    counts = [live_bytes() for _ in range(3)]
    assert counts[2] <= counts[1]


def test_waiting_for_a_stream_is_an_obstacle_to_this_thread_only():
    original = torch.cuda.Stream.synchronize
    with capture.Obstacles().watching() as obstacles, ThreadPoolExecutor(1) as other:
        method = vars(torch.cuda.Stream)["synchronize"]
        method.__get__("a stream", torch.cuda.Stream)()
        theirs = other.submit(method.__get__, "a stream", torch.cuda.Stream).result()
    assert obstacles == ["synchronize waits for the device"]
    assert theirs.__func__ is original is torch.cuda.Stream.synchronize
