import contextlib
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from networks import Wrapped, student_of

from camotta import Adapter, Config
from camotta.engine.graphs import Graphs, shared_graphs
from camotta.engine.trainer import Trainer
from camotta.isolation import capture
from camotta.methods import Replay, Tent


@pytest.fixture
def new_graphs(gpu, captures_at_once):
    import fake_cuda

    return lambda: Graphs(fake_cuda.Generator("cuda"), None)


def ones():
    return torch.ones(3, 3, device="cuda")


@pytest.mark.usefixtures("captures_at_once")
@pytest.mark.parametrize("paper", [False, True])
def test_replays_give_the_eager_masks_and_losses(model, noisy, gpu, paper):
    def run(graphed):
        if paper:
            config, method = Config.paper(learning_rate=1e-4, cuda_graphs=graphed), None
        else:
            config = Config(replay_factor=1, flip=False, zoom=False, cuda_graphs=graphed)
            method = Replay(guide=lambda view: F.avg_pool2d(view, 14))
        return Adapter(model, config=config, method=method).run(noisy, 2)

    model, noisy = model.to("cuda"), noisy[:1].to("cuda")
    eager, replayed = run(False), run(True)
    assert (eager.execution, replayed.execution) == ("eager: as configured", "CUDA graphs")
    assert str(shared_graphs(noisy.device, True)) == "CUDA graphs"
    assert gpu.counts["replays"] > gpu.counts["captures"] >= 2
    assert torch.equal(replayed.mask, eager.mask)
    torch.testing.assert_close(replayed.losses, eager.losses, rtol=0, atol=0, equal_nan=True)


def test_a_model_that_cannot_be_captured_runs_eagerly(model, noisy):
    picky, image = Wrapped(model, lambda x: x if x.max() > -1e9 else -x).to("cuda"), noisy[:1]
    graphed, eager = (
        Adapter(picky, config=Config(cuda_graphs=on), method=Tent(0.01)).run(image.to("cuda"), 2)
        for on in (True, False)
    )
    assert "reads a value back" in graphed.execution and torch.equal(graphed.mask, eager.mask)


def assign(x):
    x = x.clone()
    x[x > 0] = x.sum()
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0].sum(), "depends on the data"),
        (assign, "depends on the data"),
        (lambda x: torch.linalg.inv(x + torch.eye(3, device="cuda")), "reads a value back"),
        (lambda x: (torch.cuda.synchronize(), x)[1], "synchronize"),
        (lambda x: x + torch.tensor([0.0]).to("cuda"), "Python values"),
        (lambda x: x.cpu(), "between devices"),
    ],
)
def test_no_capture_is_tried_that_would_fail(new_graphs, gpu, function, reason):
    graphs = new_graphs()
    graphs.wrap("job", function)(ones())
    assert reason in graphs.obstacle and "capture failed" not in graphs.obstacle


def test_a_number_may_be_assigned_through_a_mask(new_graphs):
    def clear(x):
        (x := x.clone())[x > 0] = 0
        return x

    graphs = new_graphs()
    assert not graphs.wrap("job", clear)(ones()).any() and graphs.obstacle is None


def test_no_graph_replays_into_a_workspace_that_another_freed(new_graphs, gpu, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)
    kept = new_graphs()
    for size in range(1, 41):
        assert kept.wrap("job", lambda x: x @ x)(ones())[0, 0] == 3
        passing = new_graphs()
        passing.wrap("job", lambda x: x + 1)(torch.ones(size, device="cuda"))
        assert passing.obstacle is None
        del passing
    assert kept.obstacle is None and not gpu.counts["replays after its cuBLAS workspace was freed"]


def test_with_every_stream_taken_the_next_runs_eagerly(new_graphs, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)
    many = [new_graphs() for _ in range(33)]
    assert all(graphs.wrap("job", lambda x: x + 1)(ones())[0, 0] == 2 for graphs in many)
    assert many[0].obstacle is None and "streams" in many[-1].obstacle


def test_the_collector_destroys_no_graph_during_a_capture(new_graphs, gpu):
    cycle = [new_graphs()]
    cycle[0].wrap("job", lambda x: x + 1)(ones())
    cycle.append(cycle)
    holder = [cycle]
    del cycle

    def litter(x):
        if torch.cuda.is_current_stream_capturing():
            holder.clear()
            if gc.isenabled():
                gc.collect()
        return x + 1

    new_graphs().wrap("job", litter)(ones())
    assert gc.isenabled() and not holder and not gpu.counts["graphs destroyed during a capture"]


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_a_failed_capture_resets_the_stream_and_frees_the_older_graphs(
    new_graphs, gpu, monkeypatch, error
):
    graphs, current = new_graphs(), ["the caller's"]
    graphs.wrap("older", lambda x: x + 1)(ones())

    @contextlib.contextmanager
    def stream(other):
        before, current[0] = current[0], other
        try:
            yield
        finally:
            current[0] = before

    def graph(_, stream, **__):
        current[0] = stream
        raise error("it failed")

    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    alive = len(gpu.graphs)
    assert graphs.wrap("newer", lambda x: x + 2)(ones())[0, 0] == 3
    assert "it failed" in graphs.obstacle and current == ["the caller's"]
    assert len(gpu.graphs) == alive - 1


@pytest.mark.parametrize("share", [0, 0.95])
def test_a_replay_that_misses_some_of_the_update_is_not_trusted(model, noisy, monkeypatch, share):
    model, image, record = model.to("cuda"), noisy[:1].to("cuda"), capture.record

    trainers, enter = [], Trainer.__enter__
    monkeypatch.setattr(Trainer, "__enter__", lambda self: trainers.append(self) or enter(self))

    def faulty(run, generator):
        replay, outputs = record(run, generator)
        weights = trainers[0]._parameters

        def short():
            before = [x.clone() for x in weights]
            replay()
            torch._foreach_lerp_(weights, before, 1 - share)

        return short, outputs

    monkeypatch.setattr(capture, "record", faulty)
    graphed, eager = (
        Adapter(model, config=Config(cuda_graphs=on), method=Tent(1e-3)).run(image, 2)
        for on in (True, False)
    )
    assert "differs" in graphed.execution and torch.equal(graphed.mask, eager.mask)


def test_only_what_recurs_is_captured_and_many_sizes_soon_stop_pushing_each_other_out(
    new_graphs, gpu, monkeypatch
):
    monkeypatch.setattr("camotta.engine.graphs._EAGER_RUNS", 2)
    graphs, captures = new_graphs(), []
    for _ in range(30):
        for size in range(1, 21):
            assert graphs.call(torch.neg, torch.ones(size, device="cuda")).sum() == -size
        captures.append(gpu.counts["captures"])
    assert captures[1] == 0 and 12 <= captures[2] <= captures[-1] < 20


def test_the_once_only_steps_give_their_memory_back(model, noisy, gpu):
    adapter = Adapter(
        model.to("cuda"), config=Config(replay_factor=1, guide=None, cuda_graphs=True)
    )
    adapter(noisy[:1].to("cuda"), 2)
    assert gpu.counts["replays"] >= 2 and not student_of(adapter).graphs._graphs.values


def test_a_subclass_that_counts_its_steps_is_not_replayed(model, noisy):
    class Scheduled(Tent):
        taken = 0

        def losses(self, student, example):
            self.taken += 1
            return super().losses(student, example) | {
                "step": example.image.new_full((), self.taken)
            }

    result = Adapter(model.to("cuda"), config=Config(cuda_graphs=True), method=Scheduled()).run(
        noisy[:1].to("cuda"), 3
    )
    assert result.losses["step"].tolist() == [[1, 2, 3]]


def test_a_graph_keeps_the_tensors_that_a_models_cache_drops(new_graphs):
    graphs, cache = new_graphs(), [ones()]
    graphs.wrap("job", lambda x: x + cache[0])(ones())
    assert (graph := next(iter(graphs._graphs.values.values())))
    assert cache[0].untyped_storage()._cdata in [each._cdata for each in graph.borrowed]
    assert len(graph.borrowed) == 2


@pytest.mark.parametrize("daemon", [False, True])
def test_no_capture_while_another_thread_may_use_the_gpu(new_graphs, gpu, daemon):
    graphs, started, done = new_graphs(), threading.Event(), threading.Event()
    (other := threading.Thread(target=lambda: (started.set(), done.wait()), daemon=daemon)).start()
    started.wait()
    try:
        graphs.call(torch.neg, ones())
    finally:
        done.set()
        other.join()
    assert "another thread" in str(graphs) and not gpu.counts["captures"]
    graphs.call(torch.neg, ones())
    assert str(graphs) == "CUDA graphs" and gpu.counts["captures"] == 1
