"""What only a real GPU can show. `benchmarks/gpu_report.py` runs these."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from networks import Pooling, Wrapped, needs_cuda, snapshot, student_of, to_input

import camotta
from camotta import Adapter, Config
from camotta.engine.graphs import shared_graphs
from camotta.hosts.kernels import sound_gradients
from camotta.imaging.degradations import Degradation
from camotta.methods import MEMO, SAR, MaskedReconstruction, Replay, Tent

pytestmark = needs_cuda


def paper(**more):
    return Config.paper(learning_rate=1e-4, **more)


@pytest.mark.parametrize("settings", [Config, paper])
def test_graph_replay_agrees_with_eager_execution(model, noisy, settings):
    model, noisy = model.cuda(), noisy.cuda()
    replayed, eager = (
        Adapter(model, config=settings(cuda_graphs=on)).run(noisy, iters=5) for on in (True, False)
    )
    assert replayed.execution == "CUDA graphs"
    assert (replayed.mask - eager.mask).abs().mean() < 2e-3
    torch.testing.assert_close(replayed.losses, eager.losses, rtol=0.05, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("condition", ["clean", "noise:1"])
def test_a_mask_keeps_its_bits_once_graphs_take_over(model, scenes, condition):
    images = to_input(Degradation(condition)(scenes[0][:2])).cuda()
    method = Replay(guide=lambda x: F.avg_pool2d(x, 14))
    adapter, graphs = (
        Adapter(model.cuda(), config=Config(cuda_graphs=True), method=method),
        shared_graphs(images.device, True),
    )
    first, *later = (adapter.run(images) for _ in range(4))
    assert graphs.obstacle is None and graphs._graphs.values
    assert later[-1].execution == "CUDA graphs" and student_of(adapter).graphs._graphs.values
    assert all(torch.equal(each.mask, first.mask) for each in later)
    assert torch.equal(later[-1].before, first.before)


@pytest.mark.parametrize("work", [lambda: torch.rand(9, device="cuda"), torch.cuda.synchronize])
def test_another_thread_goes_on_using_the_gpu(model, noisy, work):
    done = threading.Event()

    def repeat():
        while not done.wait(0.001):
            work()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(repeat)
        try:
            assert (
                Adapter(model.cuda(), config=paper(cuda_graphs=True)).run(noisy.cuda(), 3).status
                == "adapted"
            )
        finally:
            done.set()
        other.result()


@pytest.mark.parametrize("method", [Tent, MEMO, SAR, MaskedReconstruction])
def test_a_baselines_steps_replay(model, noisy, method):
    model, noisy = model.cuda(), noisy.cuda()
    replayed, eager = (
        Adapter(model, config=replace(method.config, cuda_graphs=on), method=method(1e-3)).run(
            noisy, 4
        )
        for on in (True, False)
    )
    assert replayed.execution == "CUDA graphs"
    torch.testing.assert_close(replayed.mask, eager.mask)


def test_a_graph_outlives_forty_others(model, noisy):
    model, noisy, config = model.cuda(), noisy[:1].cuda(), paper(cuda_graphs=True)
    first = Adapter(model, config=config)
    expected = first(noisy, 2)
    for _ in range(40):
        Adapter(model, config=config)(noisy, 1)
    gc.collect()
    torch.cuda.empty_cache()
    result = first.run(noisy, 2)
    assert result.execution == "CUDA graphs"
    torch.testing.assert_close(result.mask, expected)


def test_a_model_that_waits_for_its_stream_is_not_captured(model, noisy):
    def wait(logits):
        torch.cuda.current_stream().synchronize()
        return logits

    stream, waiting = torch.cuda.current_stream(), Wrapped(model, wait).cuda()
    result = Adapter(waiting, config=paper(cuda_graphs=True)).run(noisy.cuda(), 2)
    assert "synchronize" in result.execution and torch.cuda.current_stream() == stream
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize("settings", [Config, paper])
def test_two_runs_give_the_same_bits(model, noisy, settings):
    model = Pooling(model).cuda()
    state = snapshot(model)
    first, second = (Adapter(model, config=settings())(noisy.cuda(), 10) for _ in range(2))
    assert torch.equal(first, second) and snapshot(model) == state


def test_a_gpu_gives_the_cpus_mask(model, noisy):
    config, model = Config(precision="float32"), Pooling(model)
    expected = camotta.adapt(model, noisy, 5, config=config)
    mask = camotta.adapt(copy.deepcopy(model).cuda(), noisy.cuda(), 5, config=config)
    assert (mask.cpu() - expected).abs().mean() < 0.01


def test_padded_pooling_has_the_cpus_gradient():
    def gradient(maps):
        maps = maps.contiguous(memory_format=torch.channels_last).requires_grad_()
        with sound_gradients(maps.device):
            return torch.autograd.grad(F.avg_pool2d(maps, 3, 2, 1).square().sum(), maps)[0].cpu()

    maps = torch.rand(1, 8, 12, 12, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(gradient(maps.cuda()), gradient(maps))
