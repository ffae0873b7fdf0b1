"""Optimizer steps for a large float tensor run at a reduced size. These tests lower the limits."""

import pytest
import torch
from networks import Wrapped

from camotta import Adapter, Config, Stream, adapt
from camotta.engine import session
from camotta.engine.trainer import Trainer

CONFIG = Config(guide=None, precision="float32")


@pytest.fixture
def step_sizes(monkeypatch):
    sizes, take_step = [], Trainer.step

    def record_size(trainer, losses, example, static):
        sizes.append(tuple(example.image.shape[-2:]))
        take_step(trainer, losses, example, static)

    monkeypatch.setattr(Trainer, "step", record_size)
    monkeypatch.setattr(session, "_MAX_UNREDUCED_PIXELS", 2000)
    monkeypatch.setattr(session, "_REDUCED_STEP_SIZE", (32, 32))
    return sizes


@pytest.mark.parametrize("adapter_class", [Adapter, Stream])
def test_steps_run_at_the_reduced_size_and_change_the_mask(model, noisy, step_sizes, adapter_class):
    result = adapter_class(model, config=CONFIG).run(noisy[:1], 1)
    assert step_sizes == [(32, 32)] * 3
    assert result.mask.shape == (1, 1, 64, 64) and result.status == "adapted"
    without_steps = adapt(model, noisy[:1], 1, config=Config(guide=None, learning_rate=0))
    assert not torch.allclose(result.mask, without_steps, atol=1e-4)


def test_model_with_a_fixed_size_takes_its_steps_at_that_size(model, noisy, step_sizes):
    adapt(Wrapped(model, lambda logits: logits + torch.zeros(64, 64)), noisy[:1], 1, config=CONFIG)
    assert step_sizes == [(64, 64)] * 3


def test_steps_on_the_image_itself_raise_over_the_cpu_limit(model, noisy, step_sizes, monkeypatch):
    monkeypatch.setattr("camotta.adapter._MAX_CPU_STEP_PIXELS", 2000)
    with pytest.raises(ValueError, match="Algorithm1 would take optimizer steps at 64x64"):
        adapt(model, noisy[:1], 1, config=Config.paper())
    assert adapt(model, noisy[:1], 1, config=CONFIG).isfinite().all()
