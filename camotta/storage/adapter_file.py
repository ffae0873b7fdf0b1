"""The adapter file: safetensors, with the settings as JSON in its header."""

import ast
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from camotta.config import Config
from camotta.files import File, parsing, read_tensors, write_tensors
from camotta.hosts import presets, prompts
from camotta.hosts.host import Host
from camotta.imaging.restorer import FIRST
from camotta.storage.fitted import Fitted
from camotta.storage.identity import Fingerprint, Identity
from camotta.storage.runs import Learned, StoredRun

FORMAT_VERSION = 4
_WRITER, _INPUT, _RUN = "Adapter.save", "input/", "run/"


@dataclass(frozen=True)
class Stored:
    host: Host
    config: Config
    seed: int
    fitted: Fitted | None
    learned: Learned | None
    stream_steps: int | None


def write(path: File, stored: Stored, model: nn.Module, method: object | None) -> None:
    fitted, host, preset = stored.fitted, stored.host, presets.complete(Host(), model)
    inputs = {} if host.inputs is preset.inputs else host.inputs
    literals, tensors = _storable(inputs, host)
    fingerprint = fitted.fingerprint if fitted else Identity(model, host).fingerprint
    header = {
        "format_version": FORMAT_VERSION,
        "model": type(model).__name__,
        "fingerprint": vars(fingerprint),
        "host": asdict(replace(host, forward=None, inputs={})),
        "inputs": literals,
        "needs_forward": host.forward not in (None, preset.forward),
        # A call that lacks a declared prompt is refused, so those need no refusal here.
        "needs_inputs": sorted(inputs.keys() - {*literals, *tensors, *host.prompts}),
        "method": method and type(method).__name__,
        "config": asdict(stored.config),
        "seed": stored.seed,
        "fit_seed": fitted.seed if fitted else stored.seed,
        "stream_steps": stored.stream_steps,
        "fit_hrr": fitted.hrr if fitted else None,
        "fit_uses_legacy_feature": bool(fitted and fitted.uses_legacy_feature),
        "runs_use_legacy_feature": bool(stored.learned and stored.learned.uses_legacy_feature),
        "runs_fingerprint": stored.learned and vars(stored.learned.fingerprint),
    }
    tensors = {_INPUT + name: tensor for name, tensor in tensors.items()}
    for name, run in stored.learned.runs.items() if stored.learned else ():
        tensors |= {f"{_RUN}{name}/{part}": tensor for part, tensor in run.items()}
    write_tensors(path, tensors | (fitted.offsets if fitted else {}), header)


def _storable(inputs: Mapping[str, Any], host: Host) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Python literals, vectors and coordinates. The rest may be photos, and the file holds none."""
    literals, tensors = {}, {}
    for name, value in inputs.items():
        if host.prompts.get(name) in ("box", "points"):
            tensors[name] = prompts.as_coordinates(value)
        elif isinstance(value, Tensor) and value.squeeze().ndim < 2:
            tensors[name] = value
        elif _is_literal(value := value.item() if isinstance(value, np.generic) else value):
            literals[name] = repr(value)
    return literals, tensors


def _is_literal(value: Any) -> bool:
    try:
        return type(ast.literal_eval(repr(value))) is type(value)
    except (ValueError, SyntaxError):
        return False


def read(path: File, model: nn.Module, host: Host | None, method: object | None) -> Stored:
    offsets, header = read_tensors(path, _WRITER, FORMAT_VERSION, needs="needs_forward")
    with parsing(path, _WRITER):
        device = next(model.parameters(), torch.empty(0)).device
        inputs = {name: ast.literal_eval(text) for name, text in header.get("inputs", {}).items()}
        for key in [key for key in offsets if key.startswith(_INPUT)]:
            inputs[key.removeprefix(_INPUT)] = offsets.pop(key).to(device)
        runs: dict[str, StoredRun] = defaultdict(dict)
        for key in [key for key in offsets if key.startswith(_RUN)]:
            _, name, part = key.split("/", 2)
            runs[name][part] = offsets.pop(key)
        learned = None
        if runs:
            is_legacy = header.get("runs_use_legacy_feature", True)
            learned = Learned(runs, Fingerprint.parse(header["runs_fingerprint"]), is_legacy)
        saved_host, config = Host(**header["host"] | {"inputs": inputs}), Config(**header["config"])
        seed, kind = int(header["seed"]), header["model"]
        fit_seed = int(header.get("fit_seed", seed))
        lacking = ["forward=..."] * header["needs_forward"]
        lacking += [f"inputs={{{name!r}: ...}}" for name in header.get("needs_inputs", ())]
        fingerprint = None
        if header["format_version"] < 3:
            # Graphs were the default then, and no choice of the user's.
            config = replace(config, cuda_graphs=False)
            difference = Identity(model).difference_from_magnitudes(header["fingerprint"])
        else:
            fingerprint = Fingerprint.parse(header["fingerprint"])

    if (needed := header.get("method")) and needed != type(method).__name__:
        raise ValueError(
            f"{path} was saved with method={needed}(), and a file holds no code. Pass it again: "
            f"Adapter.load(path, model, method={needed}())."
        )
    if host is None and lacking:
        raise ValueError(
            f"{path} was saved with Host({', '.join(lacking)}), and a file holds no code, object "
            "or picture. Pass the same Host again: Adapter.load(path, model, host=...)."
        )
    host = saved_host if host is None else host
    identity = Identity(model, presets.complete(host, model))
    if fingerprint is not None:
        difference = identity.difference(fingerprint)
    if difference:
        raise ValueError(
            f"{path} was saved for a {kind} and does not fit this {type(model).__name__}: "
            f"{difference}. Load that model's checkpoint, or fit again."
        )
    hrr, is_legacy = header.get("fit_hrr", FIRST), header.get("fit_uses_legacy_feature", True)
    fitted = (
        Fitted(offsets, fingerprint or identity.fingerprint, fit_seed, hrr, is_legacy)
        if offsets
        else None
    )
    return Stored(host, config, seed, fitted, learned, header.get("stream_steps"))
