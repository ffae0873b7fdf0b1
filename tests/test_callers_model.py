"""However a model holds its layers, settings and state, only the copy runs, and it stays true."""

import collections
import contextlib
import dataclasses
import functools
import gc
import queue
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from networks import Tiny, Wrapped, snapshot, student_of
from torch import nn

from camotta import Adapter, Config, Host, HostError, adapt
from camotta.engine.trainer import Trainer
from camotta.hosts.normalisation import IMAGENET

pytestmark = pytest.mark.usefixtures("unguided")

QUICK = Config(precision="float32", zoom=False, flip=False)


@pytest.fixture
def image(noisy):
    return noisy[:1, :, :32, :32]


class Routed(nn.Module):
    """Reaches its only layers by way of `use(self.route, image)`."""

    def __init__(self, inner, hold, use):
        super().__init__()
        self.inner, self.route, self.use = inner, hold(inner), use

    def forward(self, image):
        return self.use(self.route, image)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    net: object

    def run(self, image):
        return self.net(image)


class Keys(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def through_a_global(net):
    scope = {"__name__": "script", "NET": net}
    exec("def inner(x): return NET(x)\ndef outer(x): return inner(x)", scope)
    return scope["outer"]


def through_a_class(net):
    return type("Holder", (), {"net": net})()


def through_a_method(net):
    class Holder:
        def run(self, image):
            return net(image)

    return Holder().run


def call(route, image):
    return route(image)


Pair = collections.namedtuple("Pair", "net spare")
ROUTES = {
    "slots": (Slotted, lambda route, x: route.run(x)),
    "helper's method": (lambda net: Slotted(net).run, call),
    "partial": (lambda net: functools.partial(Tiny.forward, self=net), lambda r, x: r(image=x)),
    "default": (lambda net: lambda x, layers=net: layers(x), call),
    "keyword default": (lambda net: lambda x, *, layers=net: layers(x), call),
    "nested": (
        lambda net: {"a": [({"b": collections.deque([net])},)]},
        lambda r, x: r["a"][0][0]["b"][0](x),
    ),
    "set": (lambda net: frozenset([net]), lambda route, x: next(iter(route))(x)),
    "key": (lambda net: {net: 1}, lambda route, x: next(iter(route))(x)),
    "named tuple": (lambda net: Pair(net, None), lambda route, x: route.net(x)),
    "attribute dict": (lambda net: Keys(net=net), lambda route, x: route.net(x)),
    "default dict": (lambda net: collections.defaultdict(lambda: net), lambda r, x: r[0](x)),
    "built-in method": (lambda net: {"net": net}.get, lambda route, x: route("net")(x)),
    "weak reference": (weakref.ref, lambda route, x: route()(x)),
    "weak proxy": (lambda net: [weakref.proxy(net)], lambda route, x: route[0](x)),
    "memoised": (lambda net: functools.cache(lambda: net), lambda route, x: route()(x)),
    "decorated": (lambda net: torch.autocast("cpu", enabled=False)(net.forward), call),
    "compiled": (lambda net: torch.compile(net.forward, backend="eager"), call),
    "global": (through_a_global, call),
    "class attribute": (through_a_class, lambda route, x: route.net(x)),
    "class's closure": (through_a_method, lambda route, x: route.__self__.run(x)),
    "class's closure, bound": (through_a_method, call),
}


@pytest.mark.parametrize("name", ROUTES)
def test_every_route_to_a_layer_leads_to_the_copy(model, image, name):
    expected = model(image).sigmoid()
    routed = Routed(model, *ROUTES[name]).train()
    state, adapter = snapshot(routed), Adapter(routed, config=QUICK)
    torch.testing.assert_close(adapter(image, 0), expected)
    student = student_of(adapter)
    assert [tap.name for tap in student.wiring.stages] == [f"inner.stages.{i}.2" for i in range(3)]
    assert snapshot(routed) == state


def queued(net):
    (line := queue.Queue()).put(net)
    return line


@pytest.mark.parametrize(
    "use",
    [
        lambda line, x: line.queue[0](x),
        lambda line, x: line.queue[0].stages[0][1].forward(x.repeat(1, 3, 1, 1)[:, :8]),
    ],
    ids=["called", "forward"],
)
def test_a_route_that_cannot_be_followed_is_refused_in_time(model, image, use):
    routed, calls = Routed(model, queued, use).train(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    state = snapshot(routed)
    with pytest.raises(HostError, match="through `self`"):
        adapt(routed, image)
    assert snapshot(routed) == state and not calls


def test_forward_may_not_reach_the_original_through_a_helper(model, image):
    helper, state = Slotted(model.train()), snapshot(model)
    with pytest.raises(HostError, match="first argument"):
        adapt(model, image, host=Host(forward=lambda _, x: helper.run(x)))
    assert snapshot(model) == state


def rename(entries):
    entries["b"] = entries.pop("a")


# What the model holds, the number that it reads from that, and a change to it.
SETTINGS = {
    "set": (lambda: {1}, sum, lambda x: x.symmetric_difference_update({1, 2})),
    "nested": (lambda: {"a": ([1],)}, lambda x: x["a"][0][0], lambda x: x["a"][0].insert(0, 2)),
    "key": (lambda: {"a": 0}, lambda x: "a" in x, rename),
    "array": (lambda: np.ones(2), lambda x: float(x[1]), lambda x: x.fill(2)),
    "tensor": (lambda: Keys(a=torch.ones(())), lambda x: x.a, lambda x: x.a.data.add_(1)),
    "slot": (lambda: Slotted(1), lambda x: x.net, lambda x: object.__setattr__(x, "net", 2)),
    "class": (lambda: through_a_class(1), lambda x: x.net, lambda x: setattr(type(x), "net", 2)),
    "global": (
        lambda: through_a_global(abs),
        lambda x: x(-1),
        lambda x: x.__globals__.update(NET=int),
    ),
    "sparse": (lambda: torch.eye(2).to_sparse(), lambda x: x.sum(), lambda x: x.mul_(2)),
}


@pytest.mark.parametrize(
    ("name", "points_back"),
    [*((name, False) for name in SETTINGS), ("nested", True), ("class", True)],
)
def test_any_changed_setting_is_noticed(model, image, name, points_back):
    make, read, change = SETTINGS[name]
    holder = types.SimpleNamespace(setting=make())
    shifted = Wrapped(model, lambda logits: logits + read(holder.setting))
    holder.model = shifted if points_back else None
    old = [adapt(shifted, image, 0, config=QUICK) for _ in range(3)][-1]
    change(holder.setting)
    new = adapt(shifted, image, 0, config=QUICK)
    assert not torch.equal(new, old)
    torch.testing.assert_close(new, shifted(image).sigmoid())


def test_a_hooks_setting_is_watched_and_its_log_is_not(model, image, monkeypatch):
    log, options = [], {"gain": 1}
    model.head.register_forward_hook(lambda _, __, y: log.append(y.shape) or y * options["gain"])
    adapter = Adapter(model, config=QUICK)
    first = adapter(image, 2)
    with monkeypatch.context() as patch:
        patch.delattr(Trainer, "step")
        log.clear()
        assert torch.equal(adapter(image, 2), first) and log
    session, options["gain"] = adapter._kept, -1
    assert torch.equal(adapter(image, 2), Adapter(model, config=QUICK)(image, 2))
    assert adapter._kept is not session


def test_a_recorder_that_keeps_its_handle_still_records(model, image):
    class Recorder:
        def note(self, _, __, output):
            self.shape = output.shape

    recorder = Recorder()
    recorder.handle = model.head.register_forward_hook(recorder.note)
    adapt(model, image, 0)
    assert recorder.shape == (1, 1, 8, 8)


class Remembering(Wrapped):
    def __init__(self, inner, remember):
        super().__init__(inner, None)
        self.remember, self.notes = remember, types.SimpleNamespace(seen={}, sums=np.zeros(1))
        self.register_buffer("peak", torch.zeros(()))
        self.dice = torch.Generator().manual_seed(0)

    def forward(self, image):
        return self.inner(image) + self.remember(self, image.detach().mean())


MEMORIES = {
    "attribute": lambda self, mean: vars(self).setdefault("first", mean),
    "nested": lambda self, mean: self.notes.seen.setdefault("first", mean),
    "class": lambda self, mean: self.cache.setdefault("first", mean),
    "array": lambda self, mean: np.add(self.notes.sums, float(mean), out=self.notes.sums).item(),
    "buffer": lambda self, mean: self.peak.add_(mean).clone(),
    "some images": lambda self, mean: self.peak.add_(mean.clamp_max(0)).clone(),
    "weight": lambda self, mean: self.inner.head.weight.data.add_(mean / 9).sum(),
    "generator": lambda self, _: torch.rand((), generator=self.dice),
    "mode": lambda self, _: self.inner.train().training,
}


@pytest.mark.parametrize("name", MEMORIES)
def test_what_a_model_remembers_does_not_reach_the_next_image(model, noisy, name):
    images = torch.cat([noisy[:1].abs() / 2, -noisy[1:].abs() / 2, noisy[:1]])[..., :32, :32]
    remembering = type("Own", (Remembering,), {"cache": {}})(model, MEMORIES[name]).eval()
    host, state = Host(mean=IMAGENET.mean, std=IMAGENET.std), snapshot(remembering)
    together = Adapter(remembering, host, QUICK).run(images, 1)
    alone = Adapter(remembering, host, QUICK).run(images[2:], 1)
    assert torch.equal(together.mask[2:], alone.mask)
    assert torch.equal(together.before[2:], alone.before)
    assert snapshot(remembering) == state
    assert not (remembering.cache or remembering.notes.seen or remembering.notes.sums.any())
    torch.testing.assert_close(alone.before, remembering(images[2:]).sigmoid())


@pytest.mark.parametrize(
    "point_back",
    [
        lambda model: setattr(model.inner.head, "owners", [{"model": model}]),
        lambda model: setattr(model, "forward", functools.partial(Wrapped.forward, model)),
        lambda model: setattr(model, "runner", Slotted(model).run),
        lambda model: model.inner.register_forward_hook(lambda *_: model.finish and None),
    ],
    ids=["parent", "partial", "helper", "hook"],
)
def test_a_model_that_points_to_itself_is_freed(image, point_back):
    model = Wrapped(Tiny(), torch.clone)
    point_back(model)
    for iters in (1, 0, 0, 0):
        adapt(model, image, iters, config=QUICK)
    alive = weakref.ref(model), weakref.ref(model.inner.head.weight)
    del model
    gc.collect()
    assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize(
    "draw",
    [
        torch.zeros_like,
        torch.randn_like,
        lambda y: nn.functional.dropout(y, 0.2),
        lambda y: torch.randperm(y.shape[-1]) / 99,
        lambda y: torch.distributions.Beta(1.0, 2.0).sample(),
    ],
    ids=["none", "like", "dropout", "permutation", "distribution"],
)
def test_another_threads_numbers_neither_repeat_nor_reach_the_mask(model, image, draw):
    drawing, theirs = Wrapped(model, lambda logits: logits + draw(logits)), []
    state = torch.manual_seed(5).get_state()
    expected = Adapter(drawing, config=QUICK)(image, 2)
    assert torch.equal(torch.get_rng_state(), state)

    def draw_elsewhere(*_):
        thread = threading.Thread(target=lambda: theirs.append(torch.rand(())))
        thread.start()
        thread.join()

    model.head.register_forward_hook(draw_elsewhere)
    assert torch.equal(Adapter(drawing, config=QUICK)(image, 2), expected)
    draw_elsewhere()
    dice = torch.Generator().manual_seed(5)
    assert theirs == [torch.rand((), generator=dice) for _ in theirs] and len(theirs) > 5


def test_a_random_model_gives_the_first_image_the_same_mask_again(model, image):
    adapter = Adapter(Wrapped(model, lambda y: y + torch.rand_like(y)), config=Config.paper())
    assert torch.equal(adapter(image, 1), adapter(image, 1))


def test_a_model_that_draws_for_some_images_only(model, image):
    class Moody(Wrapped):
        def forward(self, image):
            return self.inner(image) + (torch.rand(()) if image.min() < -3 else 0)

    dark, state = image.clone(), torch.get_rng_state()
    dark[..., 0, 0] = -4
    together = Adapter(Moody(model, None))(torch.cat([image, image, dark]), 0)
    assert torch.equal(together[2:], Adapter(Moody(model, None))(dark, 0))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("around", [contextlib.nullcontext, torch.random.fork_rng])
def test_a_model_that_seeds_itself_gets_its_own_numbers(model, image, around):
    def finish(logits):
        with around():
            torch.manual_seed(3)
            return logits + torch.randn(logits.shape)

    seeding, state = Wrapped(model, finish), torch.get_rng_state()
    mask = adapt(seeding, image, 0)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(mask, seeding(image).sigmoid())
