"""Tests on an imitated GPU, which has real numbers and CUDA's rules, and counts launches and waits.

It changes torch for good, so `test_imitated_gpu.py` runs these in a process of their own.
"""

import gc
import os
import sys

import pytest

collect_ignore_glob = [] if os.environ.get("CAMOTTA_IMITATED_GPU") else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def imitation(shared):
    """It comes first, as autograd counts the devices only once."""
    sys.path.insert(0, str(shared / "cases"))
    import fake_cuda

    with fake_cuda.pretend() as gpu:
        yield gpu


@pytest.fixture(autouse=True)
def gpu(imitation):
    from camotta.engine.graphs import shared_graphs

    shared_graphs.cache_clear()
    gc.collect()
    for counter in (imitation.counts, imitation.syncs, imitation.ops):
        counter.clear()
    yield imitation
    imitation.hook = None


@pytest.fixture
def captures_at_once(monkeypatch):
    monkeypatch.setattr("camotta.engine.graphs._EAGER_RUNS", 0)
