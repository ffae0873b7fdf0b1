"""TAG and PCC on the photo, `refine`, and the views and edges that come from the photo itself."""

import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import block
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_pil_image

import camotta
from camotta import Adapter, Config, Host, refine
from camotta.config import GUIDE
from camotta.imaging.diagnosis import Diagnosis, diagnose
from camotta.imaging.edges import along_edges
from camotta.imaging.filters import gaussian_blur, resize
from camotta.imaging.photos import to_bytes, to_pixels, to_tensor
from camotta.imaging.pictures import Picture
from camotta.imaging.scenes import scene
from camotta.imaging.windows import Window
from camotta.refinement import guide, safeguards
from camotta.refinement.calibration import compute_principal_components
from camotta.refinement.components import label_components

SIDE = 112
RULES = Config(refiner="unrestricted")
for_each_refiner = pytest.mark.parametrize("refiner", ["cod", "unrestricted"])


def as_photo(pixels):
    return Image.fromarray(to_bytes(pixels).movedim(0, -1).numpy())


def disc(x, y, radius, side=SIDE):
    rows, columns = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
    return ((columns - x) ** 2 + (rows - y) ** 2 <= radius**2).float()


def painted(*objects):
    """Grainy green ground, with a striped object of another colour under each mask."""
    dice, side = torch.Generator().manual_seed(0), len(objects[0])
    grain = gaussian_blur(torch.rand(1, 1, side, side, generator=dice), 0.7)[0]
    pixels = torch.tensor([0.2, 0.5, 0.2]).view(3, 1, 1) + grain - 0.5
    stripes = 0.7 + 0.3 * (torch.arange(side) // 3 % 2)
    for mask, colour in zip(objects, ([0.9, 0.3, 0.1], [0.2, 0.3, 0.9]), strict=False):
        pixels = pixels.lerp(torch.tensor(colour).view(3, 1, 1) * stripes, mask)
    return as_photo(pixels.clamp(0, 1))


def iou(mask, truth):
    found, truth = mask.squeeze() > 0.5, truth > 0.5
    return float((found & truth).sum() / (found | truth).sum())


@pytest.fixture(scope="module")
def rough(guide_weights):
    """A photo, its true mask, and a map that is off to one side."""
    truth = disc(50, 56, 28)
    return painted(truth), truth, gaussian_blur(disc(58, 56, 26)[None, None], 6)[0, 0].clamp(0, 1)


@for_each_refiner
def test_a_rough_map_settles_on_its_object(rough, refiner):
    photo, truth, given = rough
    assert iou(given, truth) < 0.72
    assert iou(refine(photo, given, config=Config(refiner=refiner)), truth) > 0.85
    assert iou(refine(photo, given, config=Config(guide=None, edges=False)), truth) < 0.72


def test_no_steps_give_the_map_itself(rough):
    photo, _, given = rough
    torch.testing.assert_close(refine(photo, given, 0)[0, 0], given, atol=2e-3, rtol=0)


FORMS = {
    "float64 array": lambda x: x.double().numpy(),
    "with batch axes": lambda x: x[None, None],
    "logits": lambda x: x.logit(1e-4).numpy()[None],
    "bytes": lambda x: to_bytes(x).numpy(),
    "floats to 255": lambda x: 255 * x,
    "read by OpenCV": lambda x: np.dstack([to_bytes(x).numpy()] * 3),
    "mirrored twice": lambda x: np.fliplr(np.fliplr(x.numpy()).copy()),
    "Pillow": lambda x: Image.fromarray(to_bytes(x).numpy()),
    "16 bits": lambda x: (x * 65535).round().numpy().astype(np.uint16),
    "half the size": lambda x: F.avg_pool2d(x[None], 2),
    "with a gradient": lambda x: x.clone().requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_map_reads_the_same_in_any_form(rough, form):
    photo, _, given = rough
    assert (refine(photo, FORMS[form](given), 0)[0, 0] - given).abs().max() < 0.02


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_zeros_and_ones_are_a_mask(rough, dtype):
    photo, truth, _ = rough
    assert iou(refine(photo, truth.numpy().astype(dtype), 0), truth) == 1


def test_files_lists_and_batches_give_the_same_mask(rough, tmp_path):
    photo, _, given = rough
    photo.save(tmp_path / "photo.png")
    Image.fromarray(levels := to_bytes(given).numpy()).save(tmp_path / "map.png")
    state = torch.get_rng_state()
    with torch.inference_mode():
        alone = refine(tmp_path / "photo.png", str(tmp_path / "map.png"), 5)
    assert torch.equal(torch.get_rng_state(), state)
    assert (alone.shape, alone.dtype) == ((1, 1, SIDE, SIDE), torch.float32)
    assert torch.equal(refine([photo.rotate(90), photo], [given, levels], 5)[1], alone)
    batch = refine(np.stack([photo.rotate(90), photo]), np.stack([levels, levels]), 5)
    assert torch.equal(batch[1:], alone)
    assert iou(refine(to_tensor(photo), levels, 5), alone[0, 0]) > 0.95


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.full((8, 8), torch.nan), "NaN"),
        (torch.rand(2, 8, 8), "one channel"),
        (3 * torch.linspace(0, 1, 64).view(8, 8), "fits neither"),
        (torch.zeros(40, 30), "on its side"),
        ([torch.zeros(8, 8)] * 2, "1 photos and 2 maps"),
    ],
)
def test_a_bad_map_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        refine(Image.new("RGB", (40, 30)), mask)


@pytest.mark.parametrize("size", [(1, 1), (9, 300), (700, 23)])
@for_each_refiner
def test_any_shape_comes_back(guide_weights, size, refiner):
    photo = as_photo(scene(64, 1)[0]).resize(size)
    mask = refine(photo, disc(8, 8, 4, side=16), 2, config=Config(refiner=refiner))
    assert mask.shape == (1, 1, *size[::-1])
    assert mask.isfinite().all()


# Do no harm


@pytest.mark.parametrize("level", [0.0, 0.45, 1.0])
def test_a_map_of_one_class_stays_so(rough, level):
    mask = refine(rough[0], torch.full((SIDE, SIDE), level))
    assert (mask - level).abs().max() < 0.01


def test_a_faint_mark_on_bare_ground_does_not_spread(guide_weights, monkeypatch):
    ground = painted(torch.zeros(SIDE, SIDE))
    faint = 0.3 + 0.3 * gaussian_blur(disc(56, 56, 14)[None, None], 4)[0, 0]
    for config in (Config(), RULES):
        assert (refine(ground, faint, config=config) > 0.5).sum() <= (faint > 0.5).sum()
    monkeypatch.setattr(safeguards, "_BELIEVED", -1.0)
    monkeypatch.setattr(safeguards, "_DOUBTED", -2.0)
    assert (refine(ground, faint, config=RULES) > 0.5).sum() > (faint > 0.5).sum()


def test_a_result_that_floods_the_background_is_dropped(rough, monkeypatch):
    photo, _, given = rough
    monkeypatch.setattr("camotta.refinement.rules._SHIFT", 20)
    assert iou(refine(photo, given, 2, config=RULES), given) > 0.98


def test_rules_keep_small_thin_and_unlike_objects(guide_weights):
    side = 224
    body, other, speck = disc(70, 110, 45, side), disc(185, 45, 16, side), disc(190, 190, 3, side)
    leg = torch.zeros(side, side)
    leg[109:111, 110:215] = 1
    # The speck and the leg are not even painted: only the detector knows of them.
    given = (body + other + speck + leg).clamp_max(1)
    mask = refine(painted(body, other), given, config=RULES)[0, 0] > 0.5
    assert iou(mask, body + other + speck + leg) > 0.9
    for part in (body, other, speck, leg):
        assert mask[part > 0].float().mean() > 0.85


class Pointed(nn.Module):
    """Timidly marks whatever is red, and a little more boldly inside its box."""

    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(block(3, 4), block(4, 4))

    def forward(self, image, box=None):
        red = (image[:, :1] - image[:, 1:2] > 1).float() + 0 * self.stages(image)[:, :1]
        x = torch.arange(image.shape[-1])
        inside = 0 if box is None else (box[0] <= x) & (x <= box[2])
        return 3 * red + 3 * inside * red - 4


def test_the_twin_outside_a_box_is_not_marked(guide_weights, monkeypatch):
    first, twin = disc(28, 56, 20), disc(84, 56, 20)
    host = Host(size=SIDE, activation="logits", prompts={"box": "box"})
    config = Config(restore=False, precision="float32")
    adapter = Adapter(Pointed(), host, config)

    def marked():
        mask = adapter(painted(first + twin), 5, box=[4, 30, 52, 82])[0, 0] > 0.5
        return [float(mask[each > 0].float().mean()) for each in (first, twin)]

    assert marked() == pytest.approx([1, 0], abs=0.03)
    adapter.config = replace(config, refiner="unrestricted")
    assert marked() == pytest.approx([1, 0], abs=0.03)
    monkeypatch.setattr("camotta.methods.finishing.obedient", lambda refined, *_: refined)
    assert marked()[1] > 0.3


def test_prompts_keep_their_objects_and_their_points():
    left, right = (4 * disc(x, 56, 12)[None, None] for x in (28, 84))
    for given, refined in ((left, left + right), (left + right, left)):
        assert torch.equal(safeguards.obedient(refined - 2, given - 2, [], []) > 0, given > 0)
    wider = 4 * disc(28, 56, 20)[None, None] - 2
    rim, centre = (torch.tensor([[x, 56]]) / SIDE for x in (44, 28))
    assert torch.equal(safeguards.obedient(wider, left - 2, [], [centre]), wider)
    assert torch.equal(safeguards.obedient(wider, left - 2, [], [centre, rim]), left - 2)


def test_no_view_adds_an_object_to_an_empty_frame():
    class Lopsided(Pointed):
        def forward(self, image):
            return super().forward(image) + 9 * (torch.arange(SIDE) > 56) * (image[:, :1] > 1)

    adapter = Adapter(Lopsided(), Host(size=SIDE, activation="logits"), Config(restore=False))
    photo = painted(disc(28, 56, 20))
    assert adapter(photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 0).max() > 0.9
    assert adapter(photo, 1).max() < 0.5


def spiral(side):
    found = np.zeros((side, side), bool)
    for ring in range(0, side // 2 - 2, 2):
        last = side - 1 - ring
        found[ring, max(ring - 2, 0) : last + 1] = found[ring:last, last] = True
        found[last, ring : last + 1] = found[ring + 2 : last, ring] = True
    return found


@pytest.mark.parametrize("seed", [*range(5), None])
def test_objects_are_told_apart_as_scipy_does(seed):
    from scipy import ndimage

    # At this density the objects are mazes that only just reach across.
    found = spiral(192) if seed is None else np.random.default_rng(seed).random((192, 181)) < 0.41
    expected, count = ndimage.label(found, np.ones((3, 3)))
    labels = label_components(torch.tensor(found).float()[None, None])[0, 0].numpy()
    assert (
        len(np.unique(labels)) == len({*zip(labels.flat, expected.flat, strict=True)}) == count + 1
    )


# The photo's own pixels


def test_a_closer_look_shows_what_shrinking_lost_and_keeps_the_repair():
    stripes = 0.4 + 0.1 * (torch.arange(256) // 2 % 2) + 0.1 * (torch.arange(256) > 200)
    photo = as_photo(stripes.expand(3, 256, 256))
    shrunk, window = to_pixels(photo, (64, 64)), Window((64, 64), slice(8, 24), slice(8, 24))
    picture = Picture(3 * shrunk - 1, photo, shrunk)
    expected = 3 * to_tensor(photo)[..., 32:96, 32:96] - 1
    torch.testing.assert_close(picture.view(window), expected, atol=0.01, rtol=0)
    noisy = Diagnosis(shrunk, ("noise",), False, False, None)
    assert Picture.of(*picture[:3], noisy).view(window).std() < 0.01


def test_info_bar_does_not_change_the_contrast_gain_of_a_crop():
    def get_crop(has_bar):
        pixels = 0.12 * scene(256, 5)[0]
        if has_bar:
            pixels[:, 232:] = 1
        shrunk = to_pixels(photo := as_photo(pixels), (64, 64))
        diagnosis = diagnose(shrunk)
        picture = Picture.of(diagnosis.toned, photo, shrunk, diagnosis._replace(faults=()))
        return picture.view(Window((64, 64), slice(8, 24), slice(8, 24)))

    expected_detail, detail = (float(get_crop(x).diff().abs().mean()) for x in (False, True))
    assert detail == pytest.approx(expected_detail, rel=0.15)


def test_the_outline_moves_to_the_photos_edge_in_strips(monkeypatch):
    truth = disc(250, 200, 120, side=500)[:400]
    photo = as_photo((0.3 + 0.4 * truth).expand(3, -1, -1))
    shrunk = to_pixels(photo, (160, 160))
    coarse = 8 * gaussian_blur(resize(truth[None, None], (160, 160)), 3) - 4
    plain = (resize(coarse, truth.shape).sigmoid() - truth).abs().mean()
    drawn = along_edges(coarse, Picture(shrunk, photo, shrunk))
    assert (drawn.sigmoid() - truth).abs().mean() < 0.85 * plain
    monkeypatch.setattr("camotta.imaging.memory._STRIP", 5000)
    torch.testing.assert_close(along_edges(coarse, Picture(shrunk, photo, shrunk)), drawn)


# The guide


def test_a_clean_photo_takes_its_steps(guide_weights, model, scenes):
    photo = as_photo(scenes[0][1])
    result = Adapter(model).run(photo, 7)
    assert (result.status, result.guide) == ("adapted", GUIDE)
    assert result.losses["photo_prototype"].shape == (1, 7)
    fit = result.losses["photo_prototype"] + result.losses["photo_prototype_rec"]
    assert fit[0, -1] < fit[0, 0]
    assert Adapter(model, config=Config(learning_rate=0)).run(photo).status == "no steps"


@pytest.mark.parametrize(
    "switch", ["affinity", "prototypes", "confidence", "variational", "edges", "prototype_rate"]
)
@for_each_refiner
def test_every_switch_reaches_the_map(rough, switch, refiner):
    (photo, _, given), config = rough, Config(restore=False, refiner=refiner)
    changed = refine(photo, given, 5, config=replace(config, **{switch: False}))
    difference = (changed - refine(photo, given, 5, config=config)).abs().max()
    # The learned refiner places the boundary itself.
    assert difference == 0 if (switch, refiner) == ("edges", "cod") else difference > 1e-4


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no network")

    guide._download.cache_clear()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    yield
    guide._download.cache_clear()


def test_failed_download_raises_an_error_that_names_the_alternatives(offline, model, folder):
    adapter, photo = Adapter(model), folder / "Imgs/0.png"
    calls = [
        lambda: adapter(photo, 2),
        lambda: refine(photo, folder / "GT/0.png", 2),
        lambda: camotta.predict(adapter, photo, folder / "out", 2),
        lambda: camotta.evaluate(model, folder, ["clean"], iters=2),
    ]
    for call in calls:
        with pytest.raises(OSError, match=r"no network.*guide=DIRECTORY.*guide=None"):
            call()
    assert not list(folder.glob("out/*.png"))
    assert adapter.run(photo, 0).status == "bare"
    assert Adapter(model, config=Config(guide=None)).run(photo, 2).refiner == "none"


def test_predict_does_not_need_the_guide_without_steps(offline, model, folder):
    assert len(camotta.predict(Adapter(model), folder / "Imgs", folder / "out", 0).masks) == 8


def test_a_folder_stands_in_for_the_hub(rough, guide_weights, tmp_path, request):
    photo, _, given = rough
    expected, config = refine(photo, given, 2), Config(guide=tmp_path)
    request.getfixturevalue("offline")
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        refine(photo, given, config=config)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(ValueError, match="damaged"):
        refine(photo, given, config=config)
    shutil.copyfile(guide_weights, tmp_path / "model.safetensors")
    assert torch.equal(refine(photo, given, 2, config=config), expected)


@pytest.mark.parametrize("rank", [5, 384])
def test_the_components_hold_as_much_as_the_leading_eigenvectors(rank):
    dice = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(384, rank, generator=dice)).Q
    weights = torch.randn(1600, rank, generator=dice) / torch.arange(1, rank + 1).sqrt()
    features = F.normalize(weights @ basis.T, dim=1)
    best = torch.linalg.svdvals(features)[:31].square().sum()
    assert 0.99 < compute_principal_components(features).square().sum() / best < 1.001


@pytest.mark.parametrize(
    ("refiner", "variational"), [("cod", True), ("unrestricted", True), ("unrestricted", False)]
)
def test_photos_that_share_the_guide_and_pcc_get_their_own_masks(
    model, scenes, guide_weights, monkeypatch, refiner, variational
):
    photos = [to_pil_image(picture) for picture in scenes[0][:6]]
    photos[1] = photos[1].resize((90, 70))
    config = Config(precision="float32", variational=variational, replay_factor=1, images_at_once=6)
    adapter = Adapter(model, Host(size=64), replace(config, refiner=refiner))
    method_name = "extract_levels" if refiner == "cod" else "__call__"
    sizes, run = [], getattr(guide.Guide, method_name)
    alone = adapter.run(photos, 3)
    monkeypatch.setattr("camotta.engine.precision.favours_batches", lambda _: True)
    monkeypatch.setattr(guide.Guide, method_name, lambda s, x: sizes.append(len(x)) or run(s, x))
    for ours, theirs in zip(adapter.run(photos, 3), alone, strict=True):
        torch.testing.assert_close(ours.losses, theirs.losses, atol=1e-3, rtol=0)
        assert (ours.mask - theirs.mask).abs().mean() < 1e-3
    assert max(sizes) > 1 and sum(sizes) == 2 * len(photos)
