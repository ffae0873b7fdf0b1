"""Test-time adaptation for camouflaged object detectors."""

from camotta import hosts, losses, methods
from camotta.adapter import Adapter, Stream, adapt
from camotta.config import Config
from camotta.evaluation import evaluate
from camotta.hosts.host import Host, HostError
from camotta.inspection import inspect
from camotta.methods import Method
from camotta.models.sfnet import SFNet
from camotta.prediction import predict
from camotta.refining import refine
from camotta.result import Result
from camotta.training.recipe import Recipe
from camotta.training.run import train

__all__ = [
    "Adapter",
    "Config",
    "Host",
    "HostError",
    "Method",
    "Recipe",
    "Result",
    "SFNet",
    "Stream",
    "adapt",
    "evaluate",
    "hosts",
    "inspect",
    "losses",
    "methods",
    "predict",
    "refine",
    "train",
]
