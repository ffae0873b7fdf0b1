"""Optimizer steps are reused while the model's weights and output stay the same."""

import types

import pytest
import torch
from networks import Wrapped, student_of

from camotta import Adapter, Config, Stream, adapt
from camotta.engine.trainer import Trainer

CONFIG = Config(guide=None, precision="float32", zoom=False, flip=False)


@pytest.fixture
def image(noisy):
    return noisy[:1, :, :32, :32]


@pytest.fixture
def steps(monkeypatch):
    """A list that grows by one with each optimizer step."""
    taken, take_step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: taken.append(take_step(*args)))
    return taken


@pytest.fixture
def detector(model):
    model.loop = types.SimpleNamespace(batch_index=0, predictions=[], model=model)
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.loop, "batch_index", 1),
        lambda model: model.loop.predictions.append(torch.ones(3)),
        lambda model: setattr(model, "current_hook", "predict_step"),
        lambda model: model.train(),
    ],
    ids=["counter", "tensor log", "new attribute", "mode"],
)
def test_unread_state_does_not_repeat_the_steps(detector, image, steps, change):
    expected_mask = adapt(detector, image, 1, config=CONFIG)
    change(detector)
    assert torch.equal(adapt(detector, image, 1, config=CONFIG), expected_mask)
    assert len(steps) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.head.bias.data.add_(1e-6),
        lambda model: model.decoder[1].running_mean.add_(0.1),
        lambda model: setattr(model.decoder[1], "eps", 0.1),
    ],
    ids=["weight", "buffer", "setting"],
)
def test_changed_weights_or_output_repeat_the_steps(detector, image, steps, change):
    adapt(detector, image, 1, config=CONFIG)
    change(detector)
    adapt(detector, image, 1, config=CONFIG)
    assert len(steps) == 6


def test_setting_that_acts_on_some_images_only_is_applied(model, image, steps):
    class Gated(Wrapped):
        def forward(self, image):
            return self.inner(image) + self.offset * (image.shape[-1] == 32)

    gated = Gated(model, None)
    gated.offset, adapter = 0, Adapter(gated, config=CONFIG)
    adapter(image, 1)
    gated.offset = 2
    torch.testing.assert_close(adapter.run(image, 1).before, gated(image).sigmoid())


def test_stream_continues_its_steps_while_unread_state_changes(detector, image, steps):
    expected_mask = Adapter(detector, config=CONFIG)(image, 3)
    stream = Stream(detector, config=CONFIG, steps=3)
    steps.clear()
    for detector.loop.batch_index in range(4):
        mask = stream(image, 1)
    assert len(steps) == 9
    assert torch.equal(mask, expected_mask)


def test_steps_are_saved_after_unread_state_changed(detector, image, steps, tmp_path):
    (adapter := Adapter(detector, config=CONFIG))(image, 1)
    detector.loop.batch_index = 1
    adapter.save(tmp_path / "adapter")
    Adapter.load(tmp_path / "adapter", detector)(image, 1)
    assert len(steps) == 3


def test_predictions_in_lightnings_trainer_are_not_copied(model, image):
    model._trainer = type("Trainer", (), {"__module__": "lightning.pytorch.trainer"})()
    model._trainer.model, model._trainer.predictions = model, [torch.ones(3)]
    (adapter := Adapter(model, config=CONFIG))(image, 0)
    copy = student_of(adapter).model
    assert copy._trainer.predictions is model._trainer.predictions
    assert copy._trainer.model is copy
