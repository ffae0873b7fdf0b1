"""`inspect`: what was detected about a model, and what will adapt."""

import textwrap
from collections import defaultdict
from typing import Any

from torch import nn

from camotta.adapter import Adapter
from camotta.config import Config
from camotta.hosts.host import Host
from camotta.hosts.presets import recognise
from camotta.hosts.wiring import Tap
from camotta.imaging import photos
from camotta.isolation.context import isolated
from camotta.isolation.replica import device_of
from camotta.methods import Replay

_MOST_IN_FULL = 24


def _describe(tap: Tap) -> str:
    return f"{'input of ' * tap.entering}{tap.name or 'the model'} ({tap.channels} channels)"


def _shortened(names: list[str]) -> list[str]:
    """Names that differ in one part are joined as in a shell: `blocks.{0,1}.norm.{weight,bias}`."""
    paths = [tuple(name.split(".")) for name in names]
    for place in reversed(range(max(map(len, paths)))):
        groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for path in paths:
            groups[path[:place], path[place + 1 :], place < len(path)] += path[place : place + 1]
        paths = [(*start, *_joined(parts), *end) for (start, end, _), parts in groups.items()]
    return [".".join(path) for path in paths]


def _joined(parts: list[str]) -> list[str]:
    if len(parts) < 2:
        return parts
    counted = len(parts) > 2 and parts[0].isdecimal()
    if counted and parts == [str(int(parts[0]) + step) for step in range(len(parts))]:
        return [f"{{{parts[0]}..{parts[-1]}}}"]
    return [f"{{{','.join(parts)}}}"]


def _listed(names: list[str]) -> str:
    shown = names if len(names) <= _MOST_IN_FULL else _shortened(names)
    lines = textwrap.wrap(", ".join(shown), 88, break_long_words=False, break_on_hyphens=False)
    return f"\n{' ' * 12}".join(lines) or "none"


def inspect(
    model: nn.Module,
    image: photos.Images,
    *,
    host: Host | None = None,
    config: Config | None = None,
    **model_inputs: Any,
) -> dict[str, str]:
    """Print, and return, how `adapt` would treat the model and the (first) image.

    "parameters" names those of the model that adapt, and "fit only" those that only a fit moves.
    """
    adapter = Adapter(model, host, config)
    with isolated(device_of(model)):
        sample = next(adapter._session().samples(photos.split(image), model_inputs))
        sample.settle_normalisation()
        student, faults = sample.student, sample.diagnosis.faults

    wiring, adapted = student.wiring, student.host_parameters.values()
    mean, std, channels = sample.image.normalisation
    guessed = "" if sample.image.known else " (guessed)"
    preset = recognise(adapter.model)
    prompts = ", ".join(f"{name} ({kind})" for name, kind in adapter.host.prompts.items()) or "none"
    # Replayed steps leave the decoder alone, since nothing anchors it.
    spared = isinstance(adapter.method, Replay) and bool(wiring.stages)
    names: dict[str, list[str]] = {"parameters": [], "fit only": []}
    for name in student.host_parameters:
        later = spared and student.in_decoder(f"host.{name}")
        names["fit only" if later else "parameters"].append(name)
    findings = {
        "preset": preset[0] if preset else "none",
        "input": f"{student.size}, {channels.upper()}, mean {mean}, std {std}{guessed}",
        "output": f"output{''.join(f'[{key!r}]' for key in wiring.path)}, {wiring.activation}",
        "stages": ", ".join(map(_describe, wiring.stages)) or "none found, so TAG is off",
        "feature": _describe(wiring.feature) if wiring.feature else "none found; PCC needs one",
        "adapts": f"copies of {len(adapted)} tensors, {sum(p.numel() for p in adapted):,} values",
        **{key: ", ".join(each) or "none" for key, each in names.items()},
        "guide": adapter.method.guide_status(adapter.config),
        "refiner": adapter.method.describe_refiner(adapter.config),
        "precision": student.precision,
        "memory": f"{len(wiring.heavy) or 'no'} blocks run twice to save memory",
        "prompts": prompts if sample.context else "undeclared, so no flip, zoom or reuse of steps",
        "image": ", ".join(faults) or "clean",
    }
    shown = findings | {key: _listed(each) for key, each in names.items()}
    print("\n".join(f"{name:>10}: {finding}" for name, finding in shown.items()))
    return findings
