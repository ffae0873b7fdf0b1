"""Random draws on an Apple GPU, with CPU generators and tensors standing in for its own."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from camotta.isolation import draws
from camotta.isolation.context import forked, isolated, reseed

MPS = torch.device("mps", 0)


class OnApple(torch.Tensor):
    """Says that it is on the GPU. What names no generator draws from that device's global one."""

    device = MPS
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (64,))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda _: torch.ones(64), (args, kwargs or {}))
        if kwargs.get("generator") is not None:
            return op(*args, **kwargs)
        theirs = torch.mps._get_default_mps_generator()
        torch.default_generator.set_state(theirs.get_state())
        result = op(*args, **kwargs)
        theirs.set_state(torch.default_generator.get_state())
        return result


@pytest.fixture
def theirs(monkeypatch):
    theirs, ours = torch.Generator().manual_seed(1), torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: theirs)
    monkeypatch.setattr(torch.mps, "manual_seed", theirs.manual_seed)
    monkeypatch.setattr(draws, "_gpu_generator", {MPS: ours}.get)
    return theirs


@pytest.mark.parametrize(
    "draw",
    [torch.bernoulli, torch.rand_like, lambda x: torch.native_dropout(x, 0.5, True)[0]],
    ids=["with a generator", "by an overload", "fused"],
)
def test_draws_neither_depend_on_nor_move_the_callers_generator(theirs, draw):
    results = []
    for seed in (1, 2):
        state = theirs.manual_seed(seed).get_state()
        with isolated(MPS):
            start = draws.own_generator(MPS).get_state()
            results.append(draw(OnApple()))
            assert not torch.equal(draws.own_generator(MPS).get_state(), start)
        assert torch.equal(theirs.get_state(), state)
    assert torch.equal(*results)


def test_a_model_that_seeds_torch_seeds_only_its_own_draws(theirs):
    with isolated(MPS):
        torch.manual_seed(7)
        assert draws.own_generator(MPS).initial_seed() == 7
    assert theirs.initial_seed() == 1


def test_training_seeds_the_gpus_generator_and_restores_it(theirs):
    with forked(MPS):
        reseed(MPS, 7)
        assert theirs.initial_seed() == 7
    assert theirs.initial_seed() == 1
