"""Photos and tensors as people really have them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import to_input
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from camotta import Adapter, Config, Host, adapt
from camotta.hosts import normalisation
from camotta.hosts.prompts import Call
from camotta.imaging import photos
from camotta.imaging.degradations import Degradation
from camotta.imaging.pictures import Picture
from camotta.imaging.restorer import Reconstructor
from camotta.imaging.scenes import scene
from camotta.methods.views import average_views, closer_looks

HOST = Host(size=64)


@pytest.fixture
def photo(scenes):
    return to_pil_image(scenes[0][0]).resize((90, 70))


def test_every_form_of_a_photo_gives_one_mask_at_its_size(model, photo, tmp_path):
    photo.save(tmp_path / "misnamed.jpg", "PNG")
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    photo.convert("CMYK").save(tmp_path / "print.tif")
    array = np.array(photo)
    forms = [
        *(tmp_path / "turned.png", tmp_path / "print.tif", str(tmp_path / "misnamed.jpg")),
        *(photo.convert("RGBA"), array, array[None], torch.from_numpy(array).permute(2, 0, 1)),
    ]
    expected = adapt(model, photo, iters=1, host=HOST)
    assert expected.shape == (1, 1, 70, 90)
    for form in forms:
        assert torch.equal(adapt(model, form, iters=1, host=HOST), expected)


def test_grey_palette_and_16_bit(photo, tmp_path):
    grey, palette = photo.convert("L"), photo.quantize()
    Image.fromarray(np.array(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    palette.save(tmp_path / "palette.png")
    for form in (tmp_path / "deep.png", np.array(grey)):
        assert np.array_equal(photos.open_photo(form), grey.convert("RGB"))
    assert np.array_equal(photos.open_photo(tmp_path / "palette.png"), palette.convert("RGB"))


def test_a_list_of_mixed_sizes(model, photo, noisy):
    masks = adapt(model, [photo, noisy[0, :, :33, :47]], iters=1, host=HOST)
    assert [mask.shape for mask in masks] == [(1, 1, 70, 90), (1, 1, 33, 47)]


def test_truncated_and_huge_files_are_refused(model, photo, tmp_path):
    photo.save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"cut\.jpg.*truncated"):
        adapt(model, path)
    with pytest.raises(ValueError, match="150 megapixels"):
        adapt(model, Image.new("1", (13000, 12000)))
    with pytest.raises(ValueError, match=r"4200x3001 is over the limit of 12\.6 megapixels.*uint8"):
        adapt(model, torch.zeros(1).expand(2, 3, 3001, 4200))
    assert adapt(model, torch.rand(1, 3, 1080, 1920), 0).shape == (1, 1, 1080, 1920)


@pytest.mark.parametrize("name", ["IMAGENET", "UNIT", "SIGNED", "BYTES"])
@pytest.mark.parametrize("condition", ["clean", "noise:3", "contrast:5"])
def test_the_normalisation_is_told_from_the_tensor(scenes, name, condition):
    convention = getattr(normalisation, name)
    tensor = convention.apply(Degradation(condition)(scenes[0][:1]))
    assert normalisation.for_tensor(tensor, Host()) == convention


def test_a_faint_normalised_image_inside_the_unit_range(scenes):
    tensor = to_input((scenes[0][:1] * 25 + 135).round() / 255)
    assert 0 < tensor.min() < tensor.max() < 1
    assert normalisation.for_tensor(tensor, Host()) == normalisation.IMAGENET


@pytest.mark.parametrize("condition", ["noise:3", "blur:3", "blur:2+noise:1"])
def test_hrr_undoes_some_of_a_corruption(condition):
    clean, network = scene(224, 5000)[0][None], Reconstructor.pretrained()
    spoiled = Degradation(condition)(clean)
    rebuilt = network(network.prepare(spoiled))[0]
    # Tone repair may add contrast, which a correlation ignores.
    before, after = (torch.cat([x, clean]).flatten(1).corrcoef()[0, 1] for x in (spoiled, rebuilt))
    assert after > before


@pytest.mark.parametrize("batched", [False, True])
def test_views_line_up(batched):
    image = torch.zeros(1, 3, 60, 90)
    image[..., 5:20, 60:85] = 1

    student = SimpleNamespace(host=Host(), logits=lambda views, *_: [x[:, :1] - 0.5 for x in views])
    student.batches_views = batched
    sample = SimpleNamespace(context=(), call=Call(normalisation.UNIT, {}))
    (logits,) = average_views(student, [sample], [Picture(image)], [None], True, closer_looks)
    assert torch.equal(logits > 0, image[:, :1] > 0)


@pytest.mark.parametrize("value", [0, 128, 255])
@pytest.mark.parametrize("size", [(8, 8), (45, 131)])
def test_flat_images_stay_flat(model, value, size):
    result = Adapter(model).run(to_input(torch.full((1, 3, *size), value / 255)), iters=2)
    assert result.reconstruction.std() < 0.01
    assert "hrr" not in result.losses
    assert result.mask.mean() < result.before.mean() + 0.05


@pytest.mark.parametrize("bias", [-100, 100])
def test_empty_and_full_masks_stay_so(model, noisy, bias):
    model.head.bias.data += bias
    result = Adapter(model).run(noisy, iters=3)
    assert result.status == "adapted"
    torch.testing.assert_close(result.mask, torch.full_like(result.mask, bias > 0))


def test_result_of_a_mixed_batch(model, noisy):
    result = Adapter(model).run(torch.cat([noisy[:1], torch.zeros_like(noisy[:1])]), iters=2)
    assert result.statuses == ("adapted", "no steps")
    assert result.losses["stages"].isnan().tolist() == [[False] * 6, [True] * 6]
    assert len(result.plot().axes) == 10
    truths = torch.zeros(2, 30, 30)
    truths[0, 5:20, 5:20] = 1
    plain, first, second = result.plot().axes[1], *result.plot(truths).axes[1::6]
    assert [len(axes.collections) for axes in (plain, first, second)] == [2, 3, 0]
    with pytest.raises(ValueError, match="1 true masks for 2"):
        result.plot(truths[0])


@pytest.mark.parametrize("most", [90 * 70, 90 * 70 - 1])
def test_a_result_keeps_its_maps_unless_they_are_huge(model, photo, monkeypatch, most):
    monkeypatch.setattr("camotta.result._MOST_KEPT_PIXELS", most)
    adapter, batch = Adapter(model, HOST), np.stack([photo, np.array(photo)[::-1]])
    result, bare = adapter.run(batch, 1), adapter(batch, 0)
    model.head.bias.data += 5
    adapter.run(batch[::-1], 1)
    assert torch.equal(result.before, bare)
    seen = torch.cat([photos.to_pixels(Image.fromarray(each), (64, 64)) for each in batch])
    torch.testing.assert_close(result.image, F.interpolate(seen, (70, 90), mode="bilinear"))
    assert result.reconstruction.shape[1:] == (3, 70, 90) and result.confidence.shape == bare.shape
    assert (result.image is result.image) == (most == 90 * 70)


def test_only_the_colour_maps_of_a_result_have_a_lower_limit(model, photo, monkeypatch):
    monkeypatch.setattr("camotta.result.MAX_COLOUR_PIXELS", 90 * 70 - 1)
    result = Adapter(model, HOST).run(photo, 0)
    assert torch.equal(result.before, result.mask)
    with pytest.raises(ValueError, match=r"90x70 is over the limit.*Result\.reconstruction"):
        _ = result.reconstruction


def test_stretching_is_opt_in(model, noisy):
    mask = adapt(model, noisy, iters=0, config=Config(stretch=True))
    assert mask.amin((1, 2, 3)).tolist() == [0, 0]
    assert mask.amax((1, 2, 3)).tolist() == [1, 1]
