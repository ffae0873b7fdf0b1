"""The eight promises of docs/reference.md."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
from networks import Wrapped, needs_cuda, snapshot, to_input
from test_hosts import build

import camotta
from camotta import Adapter, Config, Host, HostError, adapt
from camotta.engine import precision
from camotta.engine.trainer import Trainer
from camotta.imaging.degradations import Degradation

both_configs = pytest.mark.parametrize("config", [Config(), Config.paper()], ids=["ours", "paper"])


@both_configs
def test_1_nothing_of_the_callers_changes(model, noisy, config):
    model.train().stages[0].eval().requires_grad_(False)
    model(noisy).sum().backward()
    model.head.register_forward_hook(lambda *_: None)
    image = noisy.clone().requires_grad_()
    state = snapshot(model)
    result = Adapter(model, config=config).run(image, iters=3)
    assert result.status == "adapted"
    assert snapshot(model) == state
    assert torch.equal(image, noisy)
    assert image.grad is None


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("fatal_call", [1, 4, 15])
def test_1_an_interrupted_call_leaves_no_trace(model, noisy, failure, fatal_call):
    calls = iter(range(1, 1000))

    def finish(logits):
        if next(calls) == fatal_call:
            raise failure
        return logits

    fragile = Wrapped(model, finish).train()
    state, adapter = snapshot(fragile), Adapter(fragile)
    with pytest.raises(failure):
        adapter(noisy, iters=3)
    assert snapshot(fragile) == state
    assert torch.equal(adapter(noisy, iters=3), adapt(fragile, noisy, iters=3))


def test_1_a_forward_that_writes_in_place_reaches_only_copies(model, noisy):
    class Unruly(Wrapped):
        def forward(self, image):
            self.inner.head.bias.data.add_(1e-3)
            self.last_size = image.shape
            return self.inner(image.mul_(1.01))

    unruly, image = Unruly(model, None), noisy.clone()
    state = snapshot(unruly)
    adapt(unruly, image, iters=2)
    assert snapshot(unruly) == state
    assert torch.equal(image, noisy)


@both_configs
def test_2_no_steps_is_the_bare_model(model, noisy, config):
    expected = model(noisy).sigmoid()
    torch.testing.assert_close(adapt(model, noisy, iters=0, config=config), expected)
    torch.testing.assert_close(Adapter(model, config=config).run(noisy, iters=2).before, expected)


@both_configs
def test_3_history_and_neighbours_do_not_matter(model, noisy, scenes, config):
    alone = Adapter(model, config=config)(noisy[1:], iters=3)
    used = Adapter(model, config=config)
    used(to_input(Degradation("blur:2")(scenes[0][2:4])), iters=3)
    used(noisy[:1, :, :40, :56], iters=2)
    torch.manual_seed(99)
    assert torch.equal(used(noisy, iters=3)[1:], alone)
    assert torch.equal(used(noisy[1:], iters=3), alone)
    assert not torch.equal(Adapter(model, config=config, seed=1)(noisy[1:], iters=3), alone)


def test_3_threads_may_share_a_model(model, noisy):
    expected, masks = Adapter(model)(noisy, iters=2), {}
    threads = [
        threading.Thread(target=lambda i=i: masks.update({i: adapt(model, noisy[i], iters=2)}))
        for i in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(torch.cat([masks[0], masks[1]]), expected)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@both_configs
def test_4_any_context(model, noisy, context, config):
    expected = Adapter(model, config=config)(noisy[:1], iters=2)
    with context():
        frozen = type(model)().requires_grad_(False)
        frozen.load_state_dict(model.state_dict())
        assert torch.equal(adapt(frozen, noisy[:1].clone(), iters=2, config=config), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_4_any_precision(model, noisy, dtype):
    expected = Adapter(model)(noisy, iters=3)
    result = Adapter(model.to(dtype)).run(noisy.to(dtype), iters=3)
    assert result.status == "adapted"
    assert (result.mask - expected).abs().mean() < 0.02
    torch.testing.assert_close(result.before, model(noisy.to(dtype)).float().sigmoid())


def test_5_the_last_step_counts(model, noisy):
    result = Adapter(model, config=Config.paper()).run(noisy[:1], iters=1)
    unmoved = adapt(model, noisy[:1], iters=1, config=Config.paper(learning_rate=0))
    assert (result.mask - unmoved).abs().max() > 1e-3


def test_5_diverged_steps_are_dropped(model, noisy):
    result = Adapter(model, config=Config(learning_rate=1e6, prototype_rate=0)).run(noisy, iters=4)
    assert result.status == "diverged"
    assert torch.equal(result.mask, adapt(model, noisy, config=Config(learning_rate=0)))


@pytest.mark.parametrize(("harm", "status"), [(-1e3, "collapsed"), (torch.nan, "diverged")])
@pytest.mark.parametrize("iters", [2, 5])
def test_5_the_last_sound_mask_is_returned(model, noisy, monkeypatch, harm, status, iters):
    config = Config.paper(learning_rate=1e-4)
    after_one_step = Adapter(model, config=config)(noisy[:1], iters=1)
    step = Trainer.step

    def ruin_second_step(trainer, *args):
        step(trainer, *args)
        if len(trainer._run.history) == 2:
            trainer._student.model.head.bias.add_(harm)

    monkeypatch.setattr(Trainer, "step", ruin_second_step)
    result = Adapter(model, config=config).run(noisy[:1], iters=iters)
    assert result.status == status
    assert (result.mask - after_one_step).abs().mean() < 2e-3


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.head.weight.data.neg_(),
        lambda m: m.decoder[1].running_mean.add_(1),
        lambda m: setattr(m.decoder[1], "eps", 1.0),
        lambda m: setattr(m, "head", torch.nn.Conv2d(10, 1, 1)),
        lambda m: m.head.register_forward_hook(lambda _, __, output: output + 1),
    ],
)
def test_6_the_next_call_sees_a_change(model, noisy, change):
    old = adapt(model, noisy, iters=2)
    change(model)
    new = adapt(model, noisy, iters=2)
    assert not torch.equal(new, old)
    assert torch.equal(new, Adapter(model)(noisy, iters=2))


def test_6_unregistered_tensors_count_too(model, noisy):
    shift = torch.zeros(())
    shifted = Wrapped(model, lambda logits: logits + shift)
    adapt(shifted, noisy, iters=0)
    shift += 2
    torch.testing.assert_close(adapt(shifted, noisy, iters=0), shifted(noisy).sigmoid())


def test_6_a_loop_reuses_its_steps_but_lets_the_model_go(model, noisy, monkeypatch):
    own = Wrapped(model, torch.clone)
    first = adapt(own, noisy, iters=2)
    monkeypatch.delattr(Trainer, "step")
    assert torch.equal(adapt(own, noisy, iters=2), first)
    alive = weakref.ref(own)
    del own
    gc.collect()
    assert alive() is None


def test_7_an_open_choice_names_its_keyword(model, noisy):
    twins = Wrapped(model, lambda logits: (logits, -logits))
    with pytest.raises(HostError, match=r"(?s)Host\(output=.*output=0.*output=1"):
        adapt(twins, noisy)
    chosen = adapt(twins, noisy, iters=0, host=Host(output=1))
    torch.testing.assert_close(chosen, (-model(noisy)).sigmoid())

    with pytest.raises(HostError, match="activation="):
        adapt(Wrapped(model, lambda logits: logits.clamp(0, 1)), noisy)
    with pytest.raises(HostError, match=r"mean=.*std="):
        adapt(model, 50 * noisy)
    with pytest.raises(HostError, match=r"feature=.*'decodr'.*decoder"):
        adapt(model, noisy, host=Host(feature="decodr"))


def test_8_the_fast_path_agrees_with_the_plain_one(model, noisy, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: True)
    fast = Adapter(model).run(noisy, iters=5)
    plain = Adapter(model, config=Config(precision="float32")).run(noisy, iters=5)
    assert (fast.precision, plain.precision) == ("bfloat16", "float32, as configured")
    assert (fast.mask - plain.mask).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda x: x + 0.01 * float(x.detach().numpy().mean()), "fails in bfloat16"),
        (lambda x: (x + 5000) - 5000, "changes in bfloat16"),
    ],
)
def test_8_leaving_the_fast_path_is_visible(model, noisy, monkeypatch, finish, reason):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: True)
    picky = Wrapped(model, torch.clone)
    picky.inner.head.register_forward_hook(lambda _, __, output: finish(output))
    result = Adapter(picky).run(noisy, iters=2)
    assert reason in result.precision
    assert result.status == "adapted"


def test_8_an_encoder_can_be_fast_under_a_picky_decoder(noisy, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: True)
    picky = build("pvt")
    picky.head.register_forward_hook(lambda _, __, output: (output + 5000) - 5000)
    fast, plain = (
        Adapter(picky, config=Config(precision=p, guide=None)).run(noisy, 2)
        for p in ("auto", "float32")
    )
    assert fast.precision.startswith("bfloat16 in encoder only")
    assert (fast.mask - plain.mask).abs().mean() < 0.01


@needs_cuda
@both_configs
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.autocast("cuda")])
def test_gpu_agrees_with_cpu_and_changes_nothing(model, noisy, config, context):
    expected = camotta.adapt(model, noisy, iters=3, config=config)
    state, rng = snapshot(model.cuda()), torch.cuda.get_rng_state()
    with context():
        mask = camotta.adapt(model, noisy.cuda(), iters=3, config=config)
    assert (mask.cpu() - expected).abs().mean() < 0.02
    assert snapshot(model) == state
    assert torch.equal(torch.cuda.get_rng_state(), rng)
