"""The contract that every method keeps, and the ways to write one."""

import copy
import inspect
import threading
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from lookalikes import lookalike
from networks import Wrapped, snapshot, to_input

import camotta
from camotta import Adapter, Config, Host, Stream, adapt, methods
from camotta.engine import precision
from camotta.isolation.context import isolated
from camotta.methods import Algorithm1, Replay, Tent, entropy

pytestmark = pytest.mark.usefixtures("unguided")


class Entropy(camotta.Method):
    def losses(self, student, example):
        return {"entropy": entropy(student(example.image).logits).mean()}


class Smooth(Replay):
    def losses(self, student, example):
        roughness = student(example.image).logits.diff().abs().mean()
        return super().losses(student, example) | {"roughness": roughness}


STEPLESS = [methods.FlipAndScale(), methods.StatisticMixing()]
LEARNING = [Replay(), Algorithm1(), Entropy(), Smooth(), Tent(1e-3), methods.MEMO(1e-3)]
LEARNING += [methods.SAR(1e-3), methods.MaskedReconstruction(1e-3)]


def each_of(chosen):
    return pytest.mark.parametrize("method", chosen, ids=lambda method: type(method).__name__)


every_method = each_of(LEARNING + STEPLESS)


@every_method
def test_it_acts_on_a_copy_and_on_each_image_by_itself(model, noisy, method):
    bare, state = model(noisy).sigmoid(), snapshot(model.train())
    adapter = Adapter(model, method=method)
    result = adapter.run(noisy, 2)
    assert result.status == ("no steps" if method in STEPLESS else "adapted")
    assert (result.mask - bare).abs().max() > 1e-3
    torch.testing.assert_close(result.before, bare)
    torch.testing.assert_close(adapter(noisy, 0), bare)
    with torch.inference_mode():
        assert torch.equal(adapt(model, noisy[1].clone(), 2, method=method), result.mask[1:])
    assert snapshot(model) == state


@every_method
def test_it_sees_new_weights_and_takes_any_precision(model, noisy, method, monkeypatch):
    adapter = Adapter(model, method=method)
    old = adapter(noisy[0], 1)
    model.head.bias.data += 1
    new = adapter(noisy[0], 1)
    assert torch.equal(new, Adapter(model, method=method)(noisy[0], 1))
    assert not torch.equal(new, old)
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: True)
    fast = Adapter(model.half(), method=method).run(noisy[0].half(), 1)
    assert fast.precision == "bfloat16" and (fast.mask - new).abs().mean() < 0.02


@every_method
def test_it_follows_each_images_prompt(noisy, method):
    boxes = [[0, 0, 32, 64], [32, 0, 64, 64]]
    left, right = adapt(lookalike("sam").model, noisy, 1, method=method, box=boxes)[:, 0]
    assert left[:, :28].min() > 0.5 > left[:, 36:].max()
    assert right[:, 36:].min() > 0.5 > right[:, :28].max()


@each_of(LEARNING)
def test_a_stream_of_one_frame_adds_up_to_a_call(model, noisy, method):
    stream = Stream(model, steps=2, method=method)
    first, second, third = (stream(noisy[0], 1) for _ in range(3))
    assert torch.equal(second, adapt(model, noisy[0], 2, method=method))
    assert torch.equal(third, second) and not torch.equal(first, second)


@each_of(LEARNING)
def test_steps_that_go_wrong_leave_a_sound_mask(model, noisy, method, monkeypatch):
    def far_too_fast(*args):
        return [group | {"lr": 1e12} for group in groups(*args)]

    groups = type(method).parameter_groups
    monkeypatch.setattr(type(method), "parameter_groups", far_too_fast)
    result = Adapter(model, method=method).run(noisy[0], 2)
    assert result.status in ("collapsed", "diverged")
    unmoved = adapt(model, noisy[0], 2, config=Config(learning_rate=0))
    assert torch.equal(result.mask, unmoved if isinstance(method, Replay) else result.before) or (
        (result.mask - result.before).abs().mean() < 2e-3
    )


@each_of([Tent(1e-2), methods.MEMO(1e-2), methods.SAR(1e-2), methods.MaskedReconstruction(1e-2)])
def test_a_baseline_lowers_its_own_loss(model, noisy, method):
    (steps,) = Adapter(model, method=method).run(noisy[0], 20).losses.values()
    assert steps[0, -3:].mean() < 0.97 * steps[0, :3].mean()


def test_sar_follows_the_gradient_from_the_sharpest_point_nearby(model, noisy):
    def slope(network):
        entropies = entropy(network(noisy[:1]))
        norms = [m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)]
        parameters = [p for norm in norms for p in norm.parameters()]
        return parameters, torch.autograd.grad(entropies[entropies < 0.277].mean(), parameters)

    there, stepped = copy.deepcopy(model), copy.deepcopy(model)
    parameters, ascent = slope(there)
    for parameter, each in zip(parameters, ascent, strict=True):
        parameter.data += 0.5 * each / torch.cat(ascent).norm()
    for parameter, gradient in zip(slope(stepped)[0], slope(there)[1], strict=True):
        parameter.data -= 0.01 * gradient / (gradient.abs() + 1e-8)
    config = Config(precision="float32")
    sar, tent = (
        adapt(model, noisy[0], 1, config=config, method=methods.SAR(0.01, r)) for r in (0.5, 0)
    )
    torch.testing.assert_close(sar, stepped(noisy[:1]).sigmoid(), atol=1e-4, rtol=0)
    assert (sar - tent).abs().max() > 1e-3


def test_losses_is_few_frames_deep(model, noisy):
    stacks = []

    class Watched(Entropy):
        def losses(self, student, example):
            stacks.append(
                [x.function for x in inspect.stack(0) if camotta.__path__[0] in x.filename]
            )
            return super().losses(student, example)

    adapt(model, noisy[0], 1, method=Watched())
    assert stacks[0][-1] == "adapt" and len(stacks[0]) <= 7


def test_a_term_is_added_to_hcls_objective(model, noisy):
    plain, smooth = (Adapter(model, method=m).run(noisy[0], 2) for m in (Replay(), Smooth()))
    assert smooth.losses.keys() == {*plain.losses, "roughness"}
    assert not torch.equal(plain.mask, smooth.mask)


def test_a_changed_attribute_is_seen_and_a_counter_is_not(model, noisy):
    @dataclass
    class Counting(Tent):
        calls: int = 0

        def key(self, sample):
            return "all"

        def losses(self, student, example):
            self.calls += 1
            return super().losses(student, example)

    adapter = Adapter(model, method=(method := Counting(1e-3)))
    first = adapter(noisy[0], 2)
    assert torch.equal(adapter(noisy[0], 2), first) and method.calls == 2
    method.rate = 1e-2
    assert not torch.equal(adapter(noisy[0], 2), first)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (lambda logits: logits.mean(), "dict of scalar"),
        (lambda logits: {"map": logits}, "dict of scalar"),
        (lambda logits: {"cut": logits.mean().detach()}, "gradient"),
    ],
)
def test_a_wrong_loss_is_explained(model, noisy, losses, message):
    class Wrong(camotta.Method):
        def losses(self, student, example):
            return losses(student(example.image).logits)

    with pytest.raises((TypeError, ValueError), match=message):
        adapt(model, noisy, method=Wrong())
    with pytest.raises(TypeError, match="method must be a Method"):
        adapt(model, noisy, method=Wrong)


def test_a_setting_that_does_nothing_says_so(model):
    with pytest.warns(UserWarning, match=r"Config\(flip=, top_k=\) does nothing under Entropy"):
        Adapter(model, config=Config(top_k=0.5, flip=False, learning_rate=1), method=Entropy())
    with pytest.warns(UserWarning, match="edges=.* Algorithm1"):
        Adapter(model, config=Config.paper(edges=False))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Adapter(model, config=Config.paper(top_k=0.5))
        Adapter(model, config=Config(), method=Tent())


def test_the_restorer_and_the_guide_can_be_replaced(model, noisy, scenes):
    def colours(view):
        return F.avg_pool2d(view, 8)

    clean = scenes[0][:1]
    result = Adapter(model, method=Replay(restorer=lambda _: clean, guide=colours)).run(noisy[0], 1)
    torch.testing.assert_close(result.reconstruction, clean)
    assert result.guide == "colours" and "photo_prototype" in result.losses
    for part in ("restorer", "guide"):
        with pytest.raises(ValueError, match=f"{part}.* must return"):
            adapt(model, noisy[0], 1, method=Replay(**{part: torch.flatten}))


def test_a_method_is_fitted_saved_and_evaluated(model, noisy, scenes, folder):
    fitted = Adapter(model, method=Entropy()).fit(to_input(scenes[0]), steps=3)
    assert not torch.equal(fitted(noisy, 1), adapt(model, noisy, 1, method=Entropy()))
    fitted.save(path := folder / "adapter")
    with pytest.raises(ValueError, match=r"method=Entropy\(\)"):
        Adapter.load(path, model)
    assert torch.equal(Adapter.load(path, model, method=Entropy())(noisy, 1), fitted(noisy, 1))

    options = {"iters": 1, "host": Host(size=64), "metrics": ["mae"], "output": folder / "out"}
    first = camotta.evaluate(model, folder, "clean", method=Entropy(), **options)
    again = camotta.evaluate(model, folder, "clean", methods={"camotta": Entropy()}, **options)
    assert again.records == first.records
    with pytest.raises(ValueError, match="another"):
        camotta.evaluate(model, folder, "clean", method=Tent(), **options)


def test_calls_on_two_devices_do_not_take_turns(model, noisy):
    random = Wrapped(model, lambda logits: logits + torch.randn_like(logits))
    expected, masks = Adapter(random)(noisy[0], 1), []
    other = threading.Thread(target=lambda: masks.append(Adapter(random)(noisy[0], 1)))
    state = torch.get_rng_state()
    with isolated(torch.device("cpu", 1)):
        other.start()
        while other.is_alive() and not masks:
            torch.manual_seed(5), torch.rand(3), other.join(0.05)
    assert torch.equal(masks[0], expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.random.default_generator is torch.default_generator
