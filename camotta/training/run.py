"""`train`: a model and labelled photos in, a trained model out."""

import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from camotta.adapter import Adapter
from camotta.config import Config
from camotta.engine.session import Session, Setup
from camotta.engine.student import State
from camotta.evaluation.structure_measure import s_measure
from camotta.files import write_atomically, write_tensors
from camotta.hosts import prompts
from camotta.hosts.host import Host
from camotta.hosts.preparation import declared_size
from camotta.imaging import folders
from camotta.isolation.context import forked, isolated
from camotta.isolation.replica import device_of
from camotta.models.sfnet import FILE_NAME, SFNet
from camotta.processes import Group, joined
from camotta.result import as_saved
from camotta.resuming import descriptions, format1
from camotta.resuming.lock import lock_output_directory
from camotta.storage.fitted import Fitted
from camotta.storage.identity import Identity
from camotta.training import checkpoints
from camotta.training.data import Labelled, readable
from camotta.training.loop import Loop
from camotta.training.objectives import Objective
from camotta.training.recipe import Recipe

Data = folders.Folder | Sequence[Any]
_PAPERS_SIDE = 512
_WEIGHTS, _ADAPTER, _HISTORY = "model.safetensors", "adapter.safetensors", "history.json"


@dataclass(frozen=True)
class Training:
    """`history` has each epoch's loss and scores; `adapter` holds HCL, if it was trained too.
    `failures` says what was wrong with each unreadable file, which was left out."""

    history: list[dict[str, float]]
    adapter: Adapter
    failures: dict[str, str] = field(default_factory=dict)


def train(
    model: nn.Module,
    data: Data,
    output: folders.Folder | None = None,
    *,
    recipe: Recipe | None = None,
    hcl: Config | None = None,
    validation: Data | None = None,
    host: Host | None = None,
    seed: int = 0,
    workers: int | None = None,
    progress: bool = True,
    replace_weights: bool = False,
    **model_inputs: Any,
) -> Training:
    """Train `model` in place, on the device that it is on. Frozen parameters stay frozen.

    Args:
        model: Any detector that `adapt` takes.
        data: A folder holding `Imgs` and `GT`, or a sequence of (image, mask) pairs.
        output: A folder for the results, and for the checkpoint from which a run resumes.
        recipe: Size, epochs and rates. The default is the SFNet paper's.
        hcl: Train jointly with HCL under these settings, as a rule `Config.paper()`.
        validation: More such data, scored after each epoch.
        workers: How many batches are decoded at once, beside the training. The default is a few on
            a GPU, and none on a CPU.
        replace_weights: Resume even if the run in `output` started from other weights than the
            model holds, as after a new random start. The model's are then lost.
        model_inputs: Passed to the model with every image.
    """
    recipe, adapter = recipe or Recipe(), Adapter(model, host, hcl, seed)
    model, device = adapter.model, device_of(model)
    side = recipe.size or _PAPERS_SIDE
    size = (None if recipe.size else declared_size(model, adapter.host)) or (side, side)
    host = adapter.host = replace(adapter.host, size=size)
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters()):
        raise ValueError("Half-precision weights lose small updates; call model.float() first.")
    entries, extra = _entries(data), _entries(validation) if validation else []
    folder = None if output is None else Path(output)
    # Joined throughout, since the others wait for a process that fails at any point.
    with joined(device) as group, lock_output_directory(folder, "train", group):
        with forked(device):
            dataset, digest, failures = readable(Labelled(entries, size, host, model_inputs), group)
            held_out, scored_on, more = readable(Labelled(extra, size, host, model_inputs), group)

        checkpoint = folder and folder / "checkpoint.safetensors"
        is_legacy = group.broadcast(
            hcl is not None and group.leads and checkpoints.uses_legacy_feature(checkpoint)
        )
        with isolated(device):
            convention, inputs = dataset.load(0)[2]
            call = prompts.Call(convention, tree_map_only(Tensor, lambda x: x.to(device), inputs))
            setup = Setup(host, adapter.config, seed, adapter.method, uses_legacy_feature=is_legacy)
            student = Session(model, setup).student(size, call)
            objective = Objective(model, student, call, recipe, joint=hcl is not None)
            start = {name: p.detach().clone() for name, p in _hcl_parameters(objective).items()}
            del student

        def update_adapter() -> None:
            offsets = {
                name: p.detach() - start[name] for name, p in _hcl_parameters(objective).items()
            }
            adapter.fitted = (
                Fitted(
                    offsets, Identity(model, host).fingerprint, seed, uses_legacy_feature=is_legacy
                )
                if offsets
                else None
            )

        def validate(group: Group) -> dict[str, float]:
            if not validation:
                return {}
            update_adapter()
            return _validate(adapter, held_out, group)

        def describe() -> descriptions.Description:
            frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
            settings: dict[str, Any] = {"hcl": hcl, "data": digest, "frozen parameters": frozen}
            settings |= {checkpoints.LEGACY_FEATURE_KEY: is_legacy}
            settings |= {"validation": scored_on} if validation else {}
            checks = format1.training_checks(hcl, host, entries, model_inputs)
            return (
                descriptions.of_values(settings)
                | descriptions.of_model(model, host, model_inputs)
                | checks
            )

        names = [FILE_NAME if isinstance(model, SFNet) else _WEIGHTS, _HISTORY]
        names += [_ADAPTER] if start else []
        if workers is None:
            workers = 0 if device.type == "cpu" else min(8, os.cpu_count() or 1)
        loop = Loop(
            objective,
            dataset,
            recipe,
            seed,
            checkpoint,
            describe,
            validate,
            workers,
            progress,
            outputs=[folder / name for name in names] if folder else [],
            replace_weights=replace_weights,
        )
        history = loop.run()
        update_adapter()
        if isinstance(model, SFNet):
            model.camotta_host, model.camotta_fit = replace(model.camotta_host, size=size), None
        if folder and group.leads:
            _save(adapter, history, [path for path in loop.outputs if not os.path.lexists(path)])
    return Training(history, adapter, failures | more)


def _entries(data: Data) -> Sequence[Any]:
    entries = folders.labelled(data) if isinstance(data, str | os.PathLike) else data
    if not len(entries):
        raise ValueError("train needs at least one image with its mask.")
    return entries


def _hcl_parameters(objective: Objective) -> State:
    named = objective.hcl.named_parameters() if objective.hcl else ()
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def _validate(adapter: Adapter, held_out: Labelled, group: Group) -> dict[str, float]:
    """The mean S-measure with no test-time step. Jointly trained TAG still acts."""
    still = Adapter(adapter.model, adapter.host, replace(adapter.config, learning_rate=0))
    still.fitted, scores = adapter.fitted, []
    for index in group.share(range(len(held_out))):
        photo, truth, given = held_out.open(index)
        predicted = still(photo, iters=int(still.fitted is not None), **given)
        scores.append(s_measure(as_saved(predicted, truth.size[::-1]) / 255, np.asarray(truth) > 0))
    return {"s_measure": statistics.fmean(s for share in group.gather(scores) for s in share)}


def _save(adapter: Adapter, history: list[dict[str, float]], paths: list[Path]) -> None:
    for path in paths:
        if path.name == _HISTORY:
            write_atomically(path, json.dumps(history, indent=1).encode())
        elif path.name == _ADAPTER:
            adapter.save(path)
        elif isinstance(adapter.model, SFNet):
            adapter.model.save_pretrained(path.parent)
        else:
            write_tensors(path, adapter.model.state_dict(), {})
