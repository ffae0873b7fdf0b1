"""Baselines that come bound to their model, each an `Adapter` with one of `camotta.methods`."""

from torch import nn

from camotta import methods
from camotta.adapter import Adapter
from camotta.hosts.host import Host


def FlipAndScale(model: nn.Module, host: Host | None = None) -> Adapter:
    return Adapter(model, host, method=methods.FlipAndScale())


def StatisticMixing(model: nn.Module, host: Host | None = None, share: float = 0.1) -> Adapter:
    return Adapter(model, host, method=methods.StatisticMixing(share))


def Tent(model: nn.Module, host: Host | None = None, rate: float = 1e-5) -> Adapter:
    return Adapter(model, host, method=methods.Tent(rate))


def MaskedReconstruction(model: nn.Module, host: Host | None = None, rate: float = 1e-4) -> Adapter:
    return Adapter(model, host, method=methods.MaskedReconstruction(rate))
