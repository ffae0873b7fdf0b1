"""What the steps learned, in an adapter file, in the cache and in an exported module."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from lookalikes import BOX, lookalike
from networks import Wrapped, snapshot, to_input

from camotta import Adapter, Config, Host, Stream, adapt
from camotta.engine.trainer import Trainer
from camotta.evaluation import Degradation
from camotta.methods import Replay, Tent
from camotta.storage import runs

pytestmark = pytest.mark.usefixtures("unguided")


@pytest.fixture
def steps(monkeypatch):
    """Grows by one with each step."""
    taken, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: taken.append(1) or step(*args))
    return taken


def test_a_saved_adapter_takes_no_step_again(model, noisy, steps, tmp_path):
    adapter, path = Adapter(model), tmp_path / "adapter"
    first = adapter.run(noisy, 2)
    adapter.save(path)
    Adapter.load(path, model).save(path)
    steps.clear()
    again = Adapter.load(path, model).run(noisy, 2)
    assert torch.equal(again.mask, first.mask) and not steps
    torch.testing.assert_close(again.losses, first.losses)


def test_a_saved_stream_is_as_far_as_it_was(model, noisy, steps, tmp_path):
    expected = (stream := Stream(model, steps=2))(noisy, 1)[1:]
    stream.save(tmp_path / "stream")
    steps.clear()
    assert torch.equal(Stream.load(tmp_path / "stream", model)(noisy[1], 1), expected) and not steps


@pytest.mark.parametrize("change", ["weights", "config", "seed"])
def test_loaded_steps_are_dropped_with_what_they_were_for(model, noisy, tmp_path, change):
    (adapter := Adapter(model))(noisy, 1)
    adapter.save(tmp_path / "adapter")
    loaded = Adapter.load(tmp_path / "adapter", model)
    model.stages[0][0].weight.data *= 1 + (change == "weights")
    loaded.config = replace(loaded.config, stage_weight=1 - (change == "config"))
    loaded.seed += change == "seed"
    assert torch.equal(loaded(noisy, 1), Adapter(model, None, loaded.config, loaded.seed)(noisy, 1))


def test_the_cache_is_for_those_who_ask(model, noisy, steps, cache_folder, caplog):
    expected = adapt(model, noisy, 1)
    assert not cache_folder.exists()
    assert torch.equal(Adapter(model, cache=True)(noisy, 1), expected)
    steps.clear()
    with caplog.at_level(logging.INFO, "camotta"):
        assert torch.equal(Adapter(model, cache=cache_folder)(noisy, 1), expected)
    Adapter(model, config=Config(flip=False), cache=True)(noisy, 1)
    assert not steps and str(cache_folder) in caplog.text


def test_the_cache_knows_a_changed_model_and_never_a_custom_method(model, noisy, cache_folder):
    Adapter(model, method=Replay(restorer=torch.clone), cache=True)(noisy, 1)
    assert not cache_folder.exists()
    Adapter(model, cache=True)(noisy, 1)
    model.stages[0].register_forward_hook(lambda _, __, y: y.flip(1))
    assert torch.equal(Adapter(model, cache=True)(noisy, 1), Adapter(model)(noisy, 1))


def test_a_damaged_or_unwritable_cache_changes_nothing(model, noisy, cache_folder, caplog):
    expected = Adapter(model, cache=True)(noisy, 1)
    (path,) = cache_folder.iterdir()
    path.write_bytes((whole := path.read_bytes())[:-9])
    assert torch.equal(Adapter(model, cache=True)(noisy, 1), expected)
    assert len(path.read_bytes()) == len(whole)
    assert torch.equal(Adapter(model, cache=path / "below a file")(noisy, 1), expected)
    assert "could not be cached" in caplog.text


def test_the_cache_is_bounded_under_concurrent_use(model, cache_folder, monkeypatch):
    def use(number):
        store = runs.RunStore(model, Host(size=32), "", cache_folder)
        store.put(number % 6, "cpu", {"x": torch.full((20_000,), number % 6.0)})
        found = store.get((number + 1) % 6, "cpu")
        assert found is None or (found["x"] == (number + 1) % 6).all()

    monkeypatch.setattr(runs, "_MOST_BYTES", 300_000)
    cache_folder.mkdir()
    (theirs := cache_folder / "run-notes.safetensors").write_bytes(bytes(400_000))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(24)))
    assert len(list(cache_folder.iterdir())) == 3 + theirs.exists() == 4


def test_the_exported_module_is_the_call_without_views_and_guide(model, noisy, scenes):
    plain = Config(flip=False, zoom=False, edges=False, blend=0, precision="float32")
    adapter, state = Adapter(model, config=plain), snapshot(model)
    module = adapter.export(to_input(scenes[0][:1]), 3)
    torch.testing.assert_close(module(noisy), expected := adapter(noisy, 3), atol=1e-4, rtol=0)
    assert (
        expected - adapt(model, noisy, config=replace(plain, learning_rate=0))
    ).abs().max() > 0.01
    for parameter in module.parameters():
        parameter.data.zero_()
    assert snapshot(model) == state and torch.equal(adapter(noisy, 3), expected)


def test_the_exported_module_passes_torch_export_and_onnx(model, noisy, scenes):
    module = Adapter(Wrapped(model, torch.sigmoid)).export(noisy[:1], 1)
    program = torch.export.export(module, (noisy[:1],))
    onnx = torch.onnx.export(program, verbose=False)
    # A flat image takes the other side of every rule in the tone repair.
    for image in (noisy[1:], to_input(Degradation("turbid:3")(scenes[0][:1]))):
        torch.testing.assert_close(program.module()(image), module(image))
        torch.testing.assert_close(onnx(image)[0], module(image), atol=2e-3, rtol=0)


def test_prompts_stay_inputs_of_the_exported_module(noisy):
    module = Adapter(lookalike("sam").model).export(noisy[0], 1, box=BOX)
    assert module(noisy[:1])[..., 48:].max() < 0.5
    assert module(noisy[:1], box=torch.tensor([[40.0, 0, 64, 64]]))[..., 48:].min() > 0.5


def test_steps_on_one_image_are_not_exported(model, noisy):
    module = Adapter(model, method=Tent(0.1)).export(noisy[0])
    torch.testing.assert_close(module(noisy), model(noisy).sigmoid())
