import functools
import importlib.util
import os
from pathlib import Path

import pytest
import torch
from networks import Tiny, to_input
from torchvision.transforms.functional import to_pil_image

import camotta
from camotta.config import GUIDE
from camotta.imaging import references
from camotta.imaging.degradations import Degradation
from camotta.imaging.scenes import scene
from camotta.losses import structure_loss
from camotta.refinement import guide, refiner

SHARED = Path(__file__).parents[2] / "shared"

# Each of pytest's processes has a core of its own, which those that it starts must share.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# The package keeps the scenes of two sizes, and the tests go back and forth among more.
references._scenes = functools.cache(references._scenes.__wrapped__)


def pytest_collection_modifyitems(items):
    """An idle process takes tests from the end of another's queue. At its front, the longest ones
    stay together and share their work, and no process waits for them at the end."""
    items.sort(key=lambda item: item.path.name != "test_real_detectors.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setenv("CAMOTTA_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def scenes():
    """Pictures and masks that are not among the built-in references."""
    pictures, masks = map(torch.stack, zip(*(scene(64, 1000 + i) for i in range(8)), strict=True))
    # A red tint lets a tiny network learn the task in a moment.
    return pictures.lerp(torch.tensor([0.9, 0.2, 0.2]).view(3, 1, 1), 0.6 * masks), masks


@pytest.fixture(scope="session")
def trained_weights(scenes):
    torch.manual_seed(0)
    model = Tiny()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimiser.zero_grad()
        structure_loss(model(to_input(scenes[0])), scenes[1]).backward()
        optimiser.step()
    return model.state_dict()


@pytest.fixture
def model(trained_weights):
    model = Tiny()
    model.load_state_dict(trained_weights)
    return model.eval()


@pytest.fixture
def noisy(scenes):
    """Two noisy images as the model takes them."""
    return to_input(Degradation("noise:2")(scenes[0][:2]))


@pytest.fixture
def folder(tmp_path, scenes):
    for name, maps in zip(("Imgs", "GT"), scenes, strict=True):
        (tmp_path / name).mkdir()
        for index, picture in enumerate(maps):
            to_pil_image(picture).save(tmp_path / name / f"{index}.png")
    return tmp_path


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data and detectors in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def detectors(shared):
    spec = importlib.util.spec_from_file_location("detectors", shared / "detectors/detectors.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def shipped():
    """The SFNet that ships, whose backbone comes from the hub."""
    try:
        return camotta.SFNet.from_pretrained()
    except OSError as error:
        if "Hugging Face" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")


@pytest.fixture
def unguided(monkeypatch):
    """For tests of many calls, to which the guide's passes would add only time."""
    monkeypatch.setattr(refiner, "_is_enabled", lambda _, encoder: encoder is not None)


@pytest.fixture(scope="session")
def guide_weights():
    try:
        return guide.locate(GUIDE)
    except OSError:
        pytest.skip("needs the Hugging Face hub")
