"""An `Adapter` that has been used works in `DataLoader` workers."""

import multiprocessing
import pickle
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from camotta import Adapter, Config
from camotta.engine.trainer import Trainer

CONFIG = Config(guide=None, precision="float32")
TIMEOUT_SECONDS = 300


class MaskDataset(Dataset):
    """Its item is the mask, and the number of optimizer steps that it took."""

    def __init__(self, adapter, image, iters):
        self.adapter, self.image, self.iters = adapter, image, iters

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with mock.patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
            return self.adapter(self.image, self.iters), step.call_count


def load_in_worker(dataset, start_method):
    if start_method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {start_method}")
    options = {"multiprocessing_context": start_method, "timeout": TIMEOUT_SECONDS}
    return next(iter(DataLoader(dataset, None, num_workers=1, **options)))


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_worker_reuses_the_parents_steps(model, noisy, start_method):
    # More tensors than forkserver can pass file descriptors for, as in any large detector.
    model.unused = nn.ParameterList(torch.zeros(1) for _ in range(300))
    adapter = Adapter(model, config=CONFIG)
    expected_mask = adapter(noisy[:1], 1)
    mask, step_count = load_in_worker(MaskDataset(adapter, noisy[:1], 1), start_method)
    torch.testing.assert_close(mask, expected_mask, atol=1e-4, rtol=0)
    assert step_count == 0


def test_pickling_leaves_the_original_usable(model, noisy, monkeypatch):
    adapter = Adapter(model, config=CONFIG)
    expected_mask = adapter(noisy[:1], 1)
    restored = pickle.loads(pickle.dumps(adapter))
    monkeypatch.delattr(Trainer, "step")
    assert torch.equal(restored(noisy[:1], 1), expected_mask)
    assert torch.equal(adapter(noisy[:1], 1), expected_mask)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_fork_during_another_threads_call_does_not_deadlock(model, noisy):
    expected_mask = Adapter(model, config=CONFIG)(noisy[:1], 1)
    entered, released = threading.Event(), threading.Event()

    def pause_in_background_thread(*_):
        if threading.current_thread().name == "background" and torch.is_grad_enabled():
            entered.set()
            released.wait(TIMEOUT_SECONDS)

    model.head.register_forward_hook(pause_in_background_thread)
    (adapter := Adapter(model, config=CONFIG))(noisy[:1], 0)
    thread = threading.Thread(target=adapter, args=(noisy[:1], 1), name="background")
    thread.start()
    try:
        assert entered.wait(TIMEOUT_SECONDS)
        mask, step_count = load_in_worker(MaskDataset(adapter, noisy[:1], 1), "fork")
    finally:
        released.set()
        thread.join()
    torch.testing.assert_close(mask, expected_mask, atol=1e-4, rtol=0)
    assert step_count == 3
