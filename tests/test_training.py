import multiprocessing
import threading
from dataclasses import replace

import pytest
import torch
from lookalikes import lookalike
from networks import Tiny, needs_cuda

from camotta import Adapter, Config, Host, Recipe, SFNet, train
from camotta.models.weights import load_checkpoint
from camotta.training import objectives

QUICK = Recipe(size=64, epochs=2, batch_size=4, learning_rate=1e-2)
LONGER = Recipe(size=64, epochs=16, batch_size=4, learning_rate=1e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("hcl", [None, Config.paper()], ids=["alone", "joint"])
@pytest.mark.parametrize(
    "build", [Tiny, lambda: SFNet("test_resnet", width=8)], ids=["own", "sfnet"]
)
def test_training_lowers_the_loss(folder, build, hcl, device):
    torch.manual_seed(0)
    # With SFNet, the pretrained restoration network diverges at LONGER's learning rate.
    recipe = replace(LONGER, learning_rate=2e-3) if hcl and build is not Tiny else LONGER
    history = train(build().to(device), folder, recipe=recipe, hcl=hcl).history
    assert [row["epoch"] for row in history] == list(range(1, 17))
    assert history[-1]["loss"] < 0.9 * history[0]["loss"]


def test_validation_rises_and_the_result_loads(folder):
    torch.manual_seed(0)
    model = Tiny()
    history = train(model, folder, folder / "out", recipe=LONGER, validation=folder).history
    assert history[-1]["s_measure"] > history[0]["s_measure"] + 0.05
    load_checkpoint(fresh := Tiny(), folder / "out/model.safetensors")
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())


def test_a_joint_run_gives_an_adapter_for_the_papers_config(folder, noisy):
    model = SFNet("test_vit", size=96, width=8, attention=False, boundary=False)
    trained = train(model, folder, folder / "out", recipe=QUICK, hcl=Config.paper(), seed=5).adapter
    loaded = Adapter.load(folder / "out/adapter.safetensors", SFNet.from_pretrained(folder / "out"))
    assert (loaded.config, loaded.model.camotta_host.size) == (Config.paper(), (64, 64))
    moved = {name.split(".")[0] for name, offset in loaded.fitted.offsets.items() if offset.any()}
    assert moved == {"reconstructor", "guidance", "fusion"}
    assert torch.equal(loaded(noisy, 2), trained(noisy, 2))


def test_frozen_layers_modes_and_the_generator_are_left(model, folder):
    model.stages[0].requires_grad_(False)
    frozen = {name: tensor.clone() for name, tensor in model.stages[0].state_dict().items()}
    statistics, dice = model.decoder[1].running_mean.clone(), torch.get_rng_state()
    train(model, folder, recipe=QUICK)
    torch.testing.assert_close(model.stages[0].state_dict(), frozen)
    assert not torch.equal(model.decoder[1].running_mean, statistics)
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), dice)


@pytest.mark.parametrize(
    ("name", "count"), [("pfnet", 4), ("feder", 5), ("dgnet", 1), ("birefnet", 1)]
)
def test_every_mask_is_supervised_and_no_edge_map(folder, name, count, monkeypatch):
    counts, losses = set(), objectives.stage_losses
    monkeypatch.setattr(objectives, "stage_losses", lambda x, y: counts.add(len(x)) or losses(x, y))
    train(lookalike(name).model, folder, recipe=QUICK)
    assert counts == {count}


def test_each_photo_brings_its_own_depth(folder):
    model = lookalike("dsam").model
    paths = [(folder / f"Imgs/{i}.png", folder / f"GT/{i}.png") for i in range(4)]
    history = train(model, [(*pair, {"depth": pair[0]}) for pair in paths], recipe=LONGER).history
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.fixture(params=sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
def start_method(request):
    found = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield request.param
    multiprocessing.set_start_method(found, force=True)


def test_workers_need_nothing_pickled_and_change_no_bit(folder, start_method):
    class Pairs:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            assert threading.get_ident() == caller
            return folder / f"Imgs/{index}.png", folder / f"GT/{index}.png", {"box": boxes[index]}

    def weights(workers):
        torch.manual_seed(0)
        train(model := Tiny(), Pairs(), recipe=QUICK, host=host, workers=workers, gain=lambda x: x)
        return model.state_dict()

    caller, boxes = threading.get_ident(), [(i, 0, 40 + i, 64) for i in range(8)]
    host = Host(
        forward=lambda model, x, box, gain: gain(model(x)) + box.mean() / 64, prompts={"box": "box"}
    )
    torch.testing.assert_close(weights(2), weights(0), rtol=0, atol=0)


def test_another_runs_folder_is_refused(model, folder):
    train(model, folder, folder / "out", recipe=QUICK)
    with pytest.raises(ValueError, match="another epochs"):
        train(model, folder, folder / "out", recipe=LONGER)
    with pytest.raises(ValueError, match="another model"):
        train(torch.nn.Conv2d(3, 1, 1), folder, folder / "out", recipe=QUICK)
    (folder / "out/checkpoint.safetensors").write_bytes(b"broken")
    with pytest.raises(ValueError, match="damaged"):
        train(model, folder, folder / "out", recipe=QUICK)
    (folder / "out/checkpoint.safetensors").unlink()
    with pytest.raises(FileExistsError, match="overwritten"):
        train(model, folder, folder / "out", recipe=QUICK)


def test_bad_settings(model, folder):
    with pytest.raises(ValueError, match="epochs"):
        Recipe(epochs=0)
    with pytest.raises(ValueError, match="do not fill a batch"):
        train(model, folder, recipe=Recipe(batch_size=9), host=Host(size=64))
    with pytest.raises(ValueError, match="frozen"):
        train(model.requires_grad_(False), folder, recipe=QUICK)


def test_a_jointly_trained_model_follows_hrr_and_is_not_ruined(model, folder, noisy):
    joint = train(model, folder, recipe=QUICK, hcl=Config.paper(), progress=False).adapter

    def mask(**settings):
        adapter = Adapter(joint.model, joint.host, Config.paper(**settings))
        adapter.fitted = joint.fitted
        return adapter(noisy, 8)

    still = mask(learning_rate=0)
    default, literal = ((each - still).abs().mean() for each in (mask(), mask(joint_rate_factor=1)))
    assert 0 < default < literal / 3
