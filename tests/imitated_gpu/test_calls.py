import pytest
import torch
import torch.nn.functional as F
from networks import Pooling, to_input
from torchvision.transforms.functional import to_pil_image

import camotta
from camotta import Adapter, Config, Host, SFNet
from camotta.engine.graphs import shared_graphs
from camotta.hosts.kernels import sound_gradients
from camotta.imaging.degradations import Degradation
from camotta.imaging.scenes import scene
from camotta.isolation.determinism import deterministic
from camotta.isolation.snapshot import Snapshot
from camotta.methods import Replay


def guided():
    """A guide of colours spares the imitation a transformer."""
    return Replay(guide=lambda view: F.avg_pool2d(torch.cat([view, view**2], 1), 14))


def test_a_gpu_gives_the_cpus_mask(model, noisy):
    config = Config(replay_factor=1, precision="float32", variational=False)
    expected = Adapter(model, config=config, method=guided())(noisy[:1], 1)
    mask = Adapter(model.to("cuda"), config=config, method=guided())(noisy[:1].to("cuda"), 1)
    assert mask.is_cuda and (mask.cpu() - expected).abs().mean() < 1e-3


@pytest.mark.usefixtures("captures_at_once")
@pytest.mark.parametrize("condition", ["clean", "noise:1"])
def test_a_warm_call_waits_six_times_and_a_batch_shares_four(model, scenes, gpu, condition):
    pictures = Degradation(condition)(scenes[0][:1])
    config = Config(replay_factor=1, images_at_once=2, cuda_graphs=True)
    adapter, waits = Adapter(model.to("cuda"), Host(size=64), config, method=guided()), []
    tensors, photo = to_input(pictures).to("cuda"), to_pil_image(pictures[0]).resize((90, 70))
    for images in (photo, tensors, tensors.expand(2, -1, -1, -1)):
        assert "photo_kl" in adapter.run(images, 1).losses
        gpu.counts.clear()
        adapter(images, 1)
        waits.append(gpu.counts["syncs"])
    assert waits[0] <= 5 and waits[1] <= 6 and waits[2] <= waits[1] + 2


class PooledColorEncoder:
    """Has the interface of `Guide`, and spares the mocked GPU a transformer."""

    def extract_levels(self, images):
        colors = F.avg_pool2d(images, 14).flatten(2).mT[:, :, None]
        frequencies = torch.arange(4 * 128, device=images.device).view(4, 128).repeat(1, 3) / 50
        return (colors.repeat_interleave(128, dim=3) * frequencies).sin()


@pytest.mark.usefixtures("captures_at_once")
def test_learned_refiner_matches_the_cpu_and_adds_no_synchronization(
    model, scenes, gpu, monkeypatch
):
    encoder = PooledColorEncoder()
    monkeypatch.setattr("camotta.refinement.guide.locate", lambda _: None)
    monkeypatch.setattr("camotta.refinement.guide.load", lambda *_: encoder)
    photo = to_pil_image(scenes[0][1]).resize((90, 70))
    config = Config(precision="float32", variational=False, cuda_graphs=True, replay_factor=1)
    expected = Adapter(model, Host(size=64), config).run(photo, 1)
    adapter = Adapter(model.to("cuda"), Host(size=64), config)
    with torch.device("cuda"):
        result = adapter.run(photo, 1)
    assert "photo_prototype" in result.losses and result.refiner.startswith("cod")
    assert (result.mask.cpu() - expected.mask).abs().mean() < 1e-3
    gpu.counts.clear()
    mask = adapter(photo, 1)
    assert gpu.counts["syncs"] <= 5
    assert torch.equal(mask, result.mask)
    assert shared_graphs(result.mask.device, True).obstacle is None


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_few_operations_notice_any_changed_weight(gpu, layout):
    model = SFNet("pvt_v2_b0", width=8).to(memory_format=layout).to("cuda")
    tensors = list(model.state_dict().values())
    tensors[3].view(-1)[0] = torch.nan
    snapshot = Snapshot(model)
    gpu.counts.clear()
    assert snapshot.matches(model)
    assert len(tensors) > 500 and gpu.counts["launches"] <= 50 and gpu.counts["syncs"] == 1
    for tensor in (tensors[0], tensors[-1], next(x for x in tensors if x.dtype == torch.long)):
        saved = tensor.clone()
        tensor.data[(-1,) * tensor.ndim] += 1
        assert not snapshot.matches(model)
        tensor.copy_(saved)


def settings():
    cudnn = torch.backends.cudnn
    ordered = torch.are_deterministic_algorithms_enabled()
    return ordered, cudnn.deterministic, cudnn.benchmark


@pytest.mark.usefixtures("unguided")
@pytest.mark.parametrize("config", [Config(replay_factor=1), Config.paper(learning_rate=1e-4)])
def test_backward_passes_are_right_and_in_a_fixed_order(model, noisy, gpu, monkeypatch, config):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = {}

    def note(op, args, _):
        if "backward" in op.name():
            plain = "avg_pool" not in op.name() or args[1].is_contiguous()
            seen.setdefault(op.overloadpacket.__name__, set()).add((plain, *settings()))

    gpu.hook, host = note, Pooling(model).to(memory_format=torch.channels_last).to("cuda")
    camotta.adapt(host, noisy[:1].to("cuda"), 1, config=config)
    assert seen["avg_pool2d_backward"] == {(True, True, True, False)}
    assert seen["convolution_backward"] == seen["avg_pool2d_backward"]
    assert not [name for name in seen if "upsample" in name]
    assert settings() == (False, False, True)


def test_the_settings_come_back_after_an_error_and_from_the_last_to_leave():
    device, before = torch.device("cuda", 0), settings()
    with pytest.raises(KeyboardInterrupt), deterministic(device):
        with deterministic(device):
            pass
        assert settings()[0] and torch.is_deterministic_algorithms_warn_only_enabled()
        raise KeyboardInterrupt
    assert settings() == before


@pytest.mark.parametrize(
    "options",
    [
        {"size": (13, 30)},
        {"size": 4, "align_corners": True},
        {"scale_factor": 1.7},
        {"scale_factor": (0.6, 2), "recompute_scale_factor": True},
    ],
)
def test_deterministic_resizing_is_bilinear(options):
    maps = torch.rand(2, 3, 7, 9, generator=torch.Generator().manual_seed(0))
    ours = maps.to("cuda")
    with deterministic(ours.device), sound_gradients(ours.device):
        resized = F.interpolate(ours, mode="bilinear", **options)
    torch.testing.assert_close(resized.cpu(), F.interpolate(maps, mode="bilinear", **options))


def test_a_default_device_of_cuda_is_borne(model, scenes):
    photo, spoil = to_pil_image(scenes[0][0]), Degradation("glare:1+motion:1+haze:1+impulse:3")
    adapter = Adapter(model.to("cuda"), Host(size=32), Config(replay_factor=1), method=guided())
    expected = scene(32, 0)[0], spoil(scenes[0][:1])
    with torch.device("cuda"):
        assert all(map(torch.equal, (scene(32, 0)[0], spoil(scenes[0][:1])), expected))
        assert "stages" in adapter.run(to_pil_image(expected[1][0]), 1).losses
        assert adapter.fit([photo], steps=1).fitted
        assert camotta.refine(photo, scenes[1][0], config=Config(guide=None), device="cuda").is_cuda
