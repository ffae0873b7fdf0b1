"""Seeded draws of sizes, dtypes, layouts and configs, and faults in the middle of a call."""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from networks import snapshot, to_input

from camotta import Adapter, Config, adapt
from camotta.imaging.degradations import Degradation

SWITCHES = [field.name for field in dataclasses.fields(Config) if field.type is bool]
LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
]


@pytest.mark.parametrize("seed", range(24))
def test_any_size_dtype_layout_and_config(model, scenes, seed):
    dice = random.Random(seed)
    size = dice.randint(8, 64), dice.randint(8, 64)
    dtype = dice.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16])
    config = Config(
        **{name: dice.random() < 0.7 for name in SWITCHES},
        mask_pattern=dice.choice(["random", "round", "grid", "block"]),
        parameters=dice.choice(["norms", "all"]),
        images_at_once=dice.randint(1, 3),
    )
    spoiled = Degradation(dice.choice(["noise:3", "blur:2"]))(scenes[0][: dice.randint(1, 2)])
    image = dice.choice(LAYOUTS)(to_input(spoiled)[..., : size[0], : size[1]].to(dtype))
    state, copy = snapshot(model.to(dtype)), image.clone()
    mask = adapt(model, image, 2, config=config)
    assert (mask.shape, mask.dtype) == ((len(image), 1, *size), torch.float32)
    assert 0 <= mask.min() <= mask.max() <= 1
    assert snapshot(model) == state and torch.equal(image, copy)
    assert (adapt(model, image[-1].contiguous(), 2, config=config) - mask[-1:]).abs().mean() < 0.02


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, ZeroDivisionError])
@pytest.mark.parametrize("at_pass", [1, 2, 9, 16])
def test_a_fault_in_any_pass_leaves_the_next_call_right(model, noisy, error, at_pass):
    expected, passes = Adapter(model)(noisy[:1], 2), iter(range(1, 999))

    def fail(*_):
        if next(passes) == at_pass:
            raise error("in the model")

    model.head.register_forward_hook(fail)
    state = snapshot(model)
    with pytest.raises(error):
        adapt(model, noisy[:1], 2)
    assert snapshot(model) == state
    assert torch.equal(adapt(model, noisy[:1], 2), expected)


def test_threads_that_share_a_model_get_their_own_masks(model, noisy):
    jobs = [(noisy[i % 2], i % 3) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        masks = list(pool.map(lambda job: adapt(model, *job), jobs))
    assert all(
        torch.equal(mask, Adapter(model)(*job)) for mask, job in zip(masks, jobs, strict=True)
    )
