"""Runs that are killed, and runs that are shared among processes."""

import contextlib
import json
import signal
import subprocess
import sys
from unittest.mock import Mock, patch

import jobs
import pytest
import torch
from safetensors.torch import load_file

import camotta
from camotta import processes
from camotta.training.loop import Loop


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Sums are only repeatable at one number of threads."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def killed(*arguments):
    run = subprocess.run([sys.executable, jobs.__file__, *arguments], check=False)
    assert run.returncode == -signal.SIGKILL


def outputs(root):
    records = json.loads((root / "scores/report.json").read_text())["records"]
    masks = {path.name: path.read_bytes() for path in (root / "masks").glob("*.png")}
    assert len(masks) == 8
    return masks, [record | {"seconds": 0} for record in records]


def test_training_that_is_killed_mid_epoch_resumes_to_the_same_weights(folder):
    jobs.run("joint", folder, folder / "whole")
    killed("joint", folder, folder / "broken", "4")
    assert [path.name for path in (folder / "broken").glob("[!.]*")] == ["checkpoint.safetensors"]
    jobs.run("joint", folder, folder / "broken")
    for name in ("model.safetensors", "adapter.safetensors"):
        whole, resumed = (load_file(folder / run / name) for run in ("whole", "broken"))
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    histories = {(folder / run / "history.json").read_text() for run in ("whole", "broken")}
    assert len(histories) == 1


def test_folders_that_are_killed_resume(folder):
    jobs.run("folders", folder, folder / "whole")
    killed("folders", folder, folder / "broken", "6")
    done = {path: path.stat().st_mtime_ns for path in (folder / "broken/masks").glob("*.png")}
    assert 0 < len(done) < 8
    killed("folders", folder, folder / "broken", "20")
    jobs.run("folders", folder, folder / "broken")
    assert outputs(folder / "broken") == outputs(folder / "whole")
    assert all(path.stat().st_mtime_ns == written for path, written in done.items())


def train_for_one_epoch(data, output):
    save = Loop._save

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    with patch.object(Loop, "_save", save_and_stop), pytest.raises(KeyboardInterrupt):
        camotta.train(jobs.without_batch_statistics(), data, output, recipe=jobs.RECIPE)


def test_two_gloo_processes_agree_with_one(folder):
    one, two = folder / "one", folder / "two"
    jobs.run("everything", folder, one)
    train_for_one_epoch(folder, two / "resumed-0")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", jobs.__file__, "everything", folder, two]
    subprocess.run(command, check=True, timeout=300)
    assert outputs(two) == outputs(one)
    assert (two / "scores/records-1.jsonl").exists()
    for name in ("train", "resumed-0"):
        weights = [load_file(run / name / "model.safetensors") for run in (one, two)]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    last = [json.loads((run / "train/history.json").read_text())[-1] for run in (one, two)]
    assert last[1] == pytest.approx(last[0], abs=1e-3)


@pytest.fixture
def dist(monkeypatch):
    """Stands in for `torch.distributed` in the first of two processes, with NCCL built in."""
    dist = Mock(**{"get_rank.return_value": 0, "get_world_size.return_value": 2})
    dist.is_initialized = lambda: dist.init_process_group.called
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(processes, "dist", dist)
    monkeypatch.setattr(processes, "atexit", Mock())
    monkeypatch.setattr(processes, "_failed", False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.delattr(sys, "last_value", raising=False)
    return dist


@pytest.mark.parametrize(
    ("device", "has_nccl", "backend"),
    [("cuda", True, "nccl"), ("cuda", False, "gloo"), ("cpu", True, "gloo")],
    ids=["Linux", "Windows", "no GPU"],
)
def test_the_backend_is_one_that_this_torch_has(dist, device, has_nccl, backend):
    dist.is_nccl_available.return_value = has_nccl
    with processes.joined(torch.device(device)):
        assert dist.init_process_group.call_args.args == (backend,)


@pytest.mark.parametrize("fault", [None, "caught", "after the call"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_failed_process_exits_without_waiting_in_nccl(dist, device, fault, monkeypatch):
    with contextlib.suppress(OSError), processes.joined(torch.device(device)):
        if fault == "caught":
            raise OSError
    if fault == "after the call":
        monkeypatch.setattr(sys, "last_value", OSError(), raising=False)
    leave, *args = processes.atexit.register.call_args.args
    leave(*args)
    assert dist.destroy_process_group.called == (device == "cpu" or fault is None)


def test_resuming_broadcasts_one_tensor_at_a_time(dist, tmp_path, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE")
    model, path = jobs.without_batch_statistics(), tmp_path / "checkpoint"
    model.forward = lambda *_: sum(p.square().sum() for p in model.parameters())
    loop = Loop(model, range(4), jobs.RECIPE, checkpoint=path, progress=False)
    loop.run()
    assert loop._resume(processes.Group(0, 2)).step == loop.steps
    sent = [call.args[0][0] for call in dist.broadcast_object_list.call_args_list]
    assert sum(map(torch.is_tensor, sent)) == len(load_file(path))
    assert not dist.all_gather_object.called
