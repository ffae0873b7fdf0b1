"""Ways of writing a model that must not change its mask, and what is not guessed about one."""

import collections
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from networks import Tiny, Wrapped, resize, snapshot, student_of
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import camotta
from camotta import Adapter, Config, Host, HostError, adapt
from camotta.hosts import probe

PLAIN = Config(precision="float32", zoom=False)


@pytest.fixture
def image(noisy):
    return noisy[:1, :, :32, :32]


class Encoding(nn.Module):
    def __init__(self, tiny, encode):
        super().__init__()
        self.stages, self.decoder, self.head = nn.Sequential(*tiny.stages), tiny.decoder, tiny.head
        self.encode = encode

    def forward(self, image):
        deep = self.encode(self.stages, image)
        return resize(self.head(self.decoder(torch.cat([deep[:, :12], deep], dim=1))), image)


def directly(stages, x):
    return stages(x)


ENCODERS = {
    "reentrant": lambda stages, x: checkpoint(stages, x, use_reentrant=True),
    "not reentrant": lambda stages, x: checkpoint(stages, x, use_reentrant=False),
    "segments": lambda stages, x: checkpoint_sequential(stages, 3, x, use_reentrant=True),
    "no_grad": torch.no_grad()(directly),
    "inference_mode": torch.inference_mode()(directly),
    "detached": lambda stages, x: stages(x).detach(),
    "data": lambda stages, x: stages(x).data,
}


@pytest.mark.parametrize(
    ("name", "heavy"),
    [*((name, False) for name in ENCODERS), ("reentrant", True), ("no_grad", True)],
)
def test_checkpointed_and_frozen_encoders_adapt_like_plain_ones(
    model, image, monkeypatch, name, heavy
):
    config = Config.paper(precision="float32") if heavy else PLAIN
    expected = Adapter(Encoding(model, directly), config=config).run(image, 2)
    monkeypatch.setattr(probe, "_MOST_KEPT_BYTES", 0 if heavy else 2**40)
    special = Encoding(model, ENCODERS[name]).train()
    state = snapshot(special)
    result = Adapter(special, config=config).run(image, 2)
    torch.testing.assert_close(result.mask, expected.mask, atol=1e-4, rtol=0)
    assert result.status == "adapted" and snapshot(special) == state


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_whole_forward_without_gradients(model, image, context):
    expected = Adapter(model, config=PLAIN)(image, 2)
    model.forward = context()(model.forward)
    assert torch.equal(Adapter(model, config=PLAIN)(image, 2), expected)


def test_recomputed_blocks_draw_the_same_numbers(model, image, monkeypatch):
    class Shaking(nn.ReLU):
        def forward(self, x):
            return x.relu() * torch.rand_like(x)

    model.stages[1][2], state = Shaking(), torch.get_rng_state()
    plain = Adapter(model, config=PLAIN)(image, 3)
    monkeypatch.setattr(probe, "_MOST_KEPT_BYTES", 0)
    adapter = Adapter(model, config=PLAIN)
    torch.testing.assert_close(adapter(image, 3), plain)
    student = student_of(adapter)
    assert any("stages.1.2".startswith(name) for name in student.wiring.heavy)
    assert torch.equal(torch.get_rng_state(), state)


@dataclasses.dataclass(slots=True)
class Output:
    mask: object
    edge: object = None


Named = collections.namedtuple("Named", "edge mask")


@pytest.mark.parametrize(
    ("finish", "output"),
    [
        (Output, None),
        (lambda y: [types.SimpleNamespace(score=y.mean(), maps={"last": Output(y)})], None),
        (lambda y: Output(y, -y), "mask"),
        (lambda y: Named(-y, y), "mask"),
    ],
)
def test_the_map_may_be_an_attribute(model, image, finish, output):
    expected = Adapter(Wrapped(model, torch.clone), config=PLAIN)(image, 1)
    assert torch.equal(
        Adapter(Wrapped(model, finish), Host(output=output), PLAIN)(image, 1), expected
    )


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer(model, image, layout):
    class Mixing(Wrapped):
        def forward(self, image):
            return torch.stack([self.mix @ rows for rows in self.inner(image)[:, 0]])

    dense, sparse = Mixing(model, None), Mixing(model, None)
    dense.register_buffer("mix", (torch.eye(32) + torch.eye(32).roll(1, 0)) / 2)
    sparse.register_buffer("mix", dense.mix.to_sparse(layout=layout))
    for iters in (2, 0, 0, 0):
        masks = (adapt(each, image, iters, config=PLAIN) for each in (sparse, dense))
        torch.testing.assert_close(*masks, atol=1e-4, rtol=0)


@pytest.mark.parametrize("photo", [False, True])
def test_a_float64_default(model, image, photo):
    mixing = Wrapped(model, lambda logits: logits @ torch.eye(32))
    given = torch.randint(256, (3, 32, 32), dtype=torch.uint8) if photo else image
    expected = Adapter(mixing, config=PLAIN).run(given, 2)
    torch.set_default_dtype(torch.float64)
    try:
        result = Adapter(mixing.double(), config=PLAIN).run(given if photo else given.double(), 2)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(result.mask, expected.mask, atol=1e-4, rtol=0)
    torch.testing.assert_close(result.before, expected.before)


def bicubic(maps):
    return F.interpolate(maps[..., ::4, ::4], scale_factor=4, mode="bicubic")


def smoothed(maps):
    return F.conv2d(maps, maps.new_ones(1, 1, 3, 3) / 9, padding=1)


# How the model ends, and the probabilities that are meant.
ENDINGS = {
    "bicubic": (lambda y: bicubic((9 * y).sigmoid()), lambda p: p.clamp(0, 1)),
    "sum": (lambda y: y.sigmoid() + (2 * y).sigmoid() + (y - 1).sigmoid(), lambda p: p / 3),
    "faint sum": (lambda y: (y / 9 - 3).sigmoid() + (y / 9 - 4).sigmoid(), lambda p: p / 2),
    "bytes": (lambda y: 255 * bicubic(y.sigmoid()), lambda p: (p / 255).clamp(0, 1)),
    "percent": (lambda y: 100 * torch.cat([-y, y], 1).softmax(1), lambda p: p[:, 1:] / 100),
    "smoothed": (lambda y: smoothed(y.sigmoid()), lambda p: p),
    "greatest": (lambda y: y.sigmoid().maximum(y.flip(-1).sigmoid()), lambda p: p),
    "complement": (lambda y: 1 - y.sigmoid(), lambda p: p),
    "gated logits": (lambda y: y * y.sigmoid() - 1, torch.sigmoid),
    "logits again": (lambda y: y.sigmoid().logit(1e-6), torch.sigmoid),
    "soft cap": (lambda y: 30 * (y / 30).tanh(), torch.sigmoid),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_probabilities_are_told_from_logits(model, image, name):
    finish, meant = ENDINGS[name]
    ending = Wrapped(model, finish)
    torch.testing.assert_close(adapt(ending, image, 0, config=PLAIN), meant(ending(image)))


@pytest.mark.parametrize(
    ("finish", "activation"),
    [
        (lambda y: bicubic((y + 5).clamp(0, 1)), None),
        (lambda y: 255 * (y + 5).clamp(0, 1), None),
        (lambda y: 255 * (y + 5).clamp(0, 1), "probabilities"),
        (torch.tanh, None),
        (F.logsigmoid, None),
    ],
)
def test_any_other_map_is_refused(model, image, finish, activation):
    with pytest.raises(HostError, match="activation="):
        adapt(Wrapped(model, finish), image, host=Host(activation=activation))


def test_a_missing_feature_is_named(image):
    narrow = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 1))
    with pytest.raises(HostError, match=r"feature=.*prototypes=False"):
        adapt(narrow.eval(), image)
    torch.testing.assert_close(adapt(narrow, image, 0), narrow(image).sigmoid())
    assert Adapter(narrow, config=Config(prototypes=False)).run(image, 1).losses


@pytest.mark.parametrize("feature", [None, "norm"])
def test_tokens_serve_as_the_feature(image, feature):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Linear(48, 8), nn.LayerNorm(8), nn.Linear(8, 1)

        def forward(self, image):
            tokens = self.embed(F.pad(F.unfold(image, 4, stride=4).mT, (0, 0, 1, 0)))
            return self.head(self.norm(tokens))[:, 1:].view(-1, 1, 8, 6)

    torch.manual_seed(0)
    adapter = Adapter(model := Tokens(), Host(feature=feature), PLAIN)
    image = image[..., :24]
    assert "prototype" in adapter.run(image, 1).losses
    student = student_of(adapter)
    seen = student.wiring.run(model, Host(), image, {})
    torch.testing.assert_close(model.head(seen.feature.movedim(1, -1)).movedim(-1, 1), seen.output)


def test_a_photos_size_is_never_guessed(model):
    photo = Image.new("RGB", (90, 70))
    with pytest.raises(HostError, match=r"90x70.*Host\(size="):
        adapt(model, photo)
    model.img_size = 32
    assert "(32, 32)" in camotta.inspect(model, photo)["input"]


@pytest.mark.parametrize(
    ("keyword", "fix"),
    [
        ("size", r"Host\(size="),
        ("output", r"Host\(output="),
        ("zoom", r"Config\(zoom="),
        ("x", "x="),
    ],
)
def test_a_misplaced_setting_points_to_its_place(model, image, keyword, fix):
    with pytest.raises(HostError, match=fix):
        adapt(model, image, **{keyword: 3})


def test_a_setting_is_not_swallowed_but_an_input_may_share_its_name(model, image):
    with pytest.raises(HostError, match=r"Host\(size="):
        adapt(Wrapped(model, lambda logits, **_: logits), image, size=224)

    class Sized(Tiny):
        def forward(self, image, size):
            return super().forward(image) + size

    sized = Sized().eval()
    torch.testing.assert_close(adapt(sized, image, 0, size=2), sized(image, 2).sigmoid())
