"""The training loop. Every random choice follows from the seed and the step, so a run that was
killed resumes exactly."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset
from torch.utils.weak import WeakIdKeyDictionary
from tqdm.auto import tqdm

from camotta.engine import precision
from camotta.files import digest
from camotta.isolation.context import derive_seed, forked, reseed
from camotta.isolation.replica import device_of
from camotta.processes import Group, joined
from camotta.resuming.descriptions import Description
from camotta.resuming.ledger import Ledger
from camotta.storage.identity import Fingerprint, Identity
from camotta.training import checkpoints, loading
from camotta.training.checkpoints import Checkpoint, Progress
from camotta.training.recipe import Recipe

_SECONDS_BETWEEN_CHECKPOINTS = 300
# The checkpoint of each model's interrupted run, and how far past it that run took the model.
_INTERRUPTED = WeakIdKeyDictionary()


def _is_layer(module: nn.Module) -> bool:
    """Some hold modules of their own, as timm's BatchNormAct2d and MultiheadAttention do."""
    if not any(module.children()) or hasattr(module, "running_mean"):
        return True
    origins = {cls.__module__ for cls in type(module).__mro__}
    origins -= {nn.Module.__module__, nn.Sequential.__module__}
    return any(name.startswith(("torch.nn.modules.", "timm.layers.")) for name in origins)


def _trains(module: nn.Module) -> bool:
    """Only the layers go into training mode, and of those only the ones not wholly frozen.

    Research code returns other things, or wants a mask, once its outer modules are training.
    """
    learns = [parameter.requires_grad for parameter in module.parameters()]
    return _is_layer(module) and (any(learns) or not learns)


@contextmanager
def _in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    found = {module: module.training for module in modes}
    for module, mode in modes.items():
        module.training = mode
    try:
        yield
    finally:
        for module, mode in found.items():
            module.training = mode


@dataclass
class Loop:
    """Lowers `objective(batch, step)` over a data set.

    Args:
        describe: What else the run depends on; a checkpoint that differs in it is refused. Its
            field "model" is the identity of the model that is trained.
        validate: Returns scores to record after each epoch.
        workers: How many processes or threads load the data.
        outputs: The files that the caller writes once the run has ended.
        replace_weights: Whether to resume even into a model that this run has never seen.
    """

    objective: nn.Module
    dataset: Dataset[Any]
    recipe: Recipe
    seed: int = 0
    checkpoint: Path | None = None
    describe: Callable[[], Description] = dict
    validate: Callable[[Group], dict[str, float]] = lambda _: {}
    workers: int = 0
    progress: bool = True
    outputs: Sequence[Path] = ()
    replace_weights: bool = False

    def __post_init__(self) -> None:
        self.device = device_of(self.objective)
        self.count = len(self.dataset)  # type: ignore[arg-type]
        self.steps_per_epoch = self.count // self.recipe.batch_size
        self.steps = self.recipe.epochs * self.steps_per_epoch
        if not self.steps:
            raise ValueError(
                f"{self.count} images do not fill a batch; lower Recipe(batch_size=), now "
                f"{self.recipe.batch_size}."
            )
        self.parameters = [p for p in self.objective.parameters() if p.requires_grad]
        if not self.parameters:
            raise ValueError("Every parameter is frozen; call model.requires_grad_() first.")
        self.optimiser = torch.optim.AdamW(
            self.parameters, weight_decay=self.recipe.weight_decay, fused=True
        )
        self._modes = {module: _trains(module) for module in self.objective.modules()}
        layout = [(k, v.shape) for k, v in self.objective.state_dict().items()]
        self.settings: Description = asdict(self.recipe) | {"seed": self.seed, "images": self.count}
        self.settings["model layout"] = digest([repr(layout).encode()])
        self._ledger, self._described = Ledger(), self.describe() if self.checkpoint else {}

    def run(self) -> list[dict[str, float]]:
        """Train to the end, and return each epoch's mean loss and scores."""
        with joined(self.device) as group, forked(self.device), torch.enable_grad():
            if self.recipe.batch_size % group.size:
                raise ValueError(f"Recipe(batch_size=) must divide among {group.size} processes.")
            reached = self._resume(group)
            model = self.objective
            if group.size > 1:
                model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            hidden = None if self.progress and group.leads else True
            saved_at = time.monotonic()
            bar = tqdm(desc="train", total=self.steps, initial=reached.step, disable=hidden)
            with bar, self._remembered_if_interrupted():
                for batch in self._batches(reached.step, group):
                    reached = self._step(model, batch, reached, group)
                    ended = reached.step % self.steps_per_epoch == 0
                    if ended:
                        reached = self._end_epoch(reached, group)
                        bar.set_postfix(reached.history[-1])
                    if ended or time.monotonic() > saved_at + _SECONDS_BETWEEN_CHECKPOINTS:
                        self._save(reached, group)
                        saved_at = time.monotonic()
                    bar.update()
        self.optimiser.zero_grad()
        return reached.history

    def _batches(self, first_step: int, group: Group) -> Iterator[Any]:
        def indices() -> Iterator[list[int]]:
            for epoch in range(first_step // self.steps_per_epoch, self.recipe.epochs):
                generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
                batches = torch.randperm(self.count, generator=generator, device="cpu").split(size)
                done = max(first_step - epoch * self.steps_per_epoch, 0)
                for batch in batches[done : self.steps_per_epoch]:
                    yield list(group.share(batch.tolist()))

        size, pinned = self.recipe.batch_size, self.device.type == "cuda"
        return loading.batches(self.dataset, indices(), self.workers, pinned)

    def _step(self, model: nn.Module, batch: Any, reached: Progress, group: Group) -> Progress:
        recipe, step = self.recipe, reached.step
        reseed(self.device, derive_seed(self.seed, step, group.rank))
        rate = recipe.learning_rate * (1 - step / self.steps) ** recipe.decay_power
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.zero_grad()
        mixed = recipe.precision == "auto" and precision.has_bfloat16(self.device)
        with _in_modes(self._modes):
            with torch.autocast(self.device.type, torch.bfloat16, mixed):
                loss = model(batch, step)
            loss.backward()
        if not nn.utils.clip_grad_norm_(self.parameters, recipe.clip_norm or torch.inf).isfinite():
            raise RuntimeError(
                f"The gradient is not finite at step {step}. Lower Recipe(learning_rate=), or set "
                "Recipe(precision='float32')."
            )
        self.optimiser.step()
        return Progress(step + 1, reached.loss_sum + loss.item(), reached.history)

    def _end_epoch(self, reached: Progress, group: Group) -> Progress:
        loss = sum(group.gather(reached.loss_sum)) / (group.size * self.steps_per_epoch)
        row = {"epoch": len(reached.history) + 1, "loss": loss, **self.validate(group)}
        return Progress(reached.step, 0.0, [*reached.history, row])

    def _save(self, reached: Progress, group: Group) -> None:
        if self.checkpoint and group.leads:
            now = self.describe()
            self._ledger.excuse_changes({"run": self._described}, {"run": now})
            fingerprint = now["model"].fingerprint if "model" in now else None
            checkpoints.write(
                self.checkpoint, self.objective, self.optimiser, reached, self._ledger, fingerprint
            )

    @contextmanager
    def _remembered_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt):
            if self.checkpoint and (identity := self.describe().get("model")):
                _INTERRUPTED[identity.model] = self.checkpoint.resolve(), identity.fingerprint
            raise

    def _resume(self, group: Group) -> Progress:
        """Only the leader reads, since other machines may not see its disk."""
        found = self._claim(self.checkpoint) if self.checkpoint and group.leads else None
        if (reached := group.broadcast(found.progress if found else None)) is None:
            return Progress(0, 0.0, [])
        own = found.tensors if found else {}
        # One at a time, as whatever NCCL sends must fit on the GPU.
        names = group.broadcast(list(own))
        tensors: dict[str, Any] = {name: group.broadcast(own.get(name)) for name in names}
        checkpoints.restore(tensors, self.objective, self.optimiser)
        return reached

    def _claim(self, path: Path) -> Checkpoint | None:
        found = checkpoints.read(path) if os.path.lexists(path) else None
        wanted, outputs = self.settings | self._described, self.outputs
        if found is not None:
            self._ledger, identity = found.ledger, wanted.pop("model", None)
            # A run that has ended wrote these itself, and leaves them as they are.
            outputs = () if found.progress.step >= self.steps else outputs
        self._ledger.claim(path.parent, {"run": wanted}, ["run"] if found else [], outputs)
        if found is not None and identity:
            # Format 1 did not record the start.
            start = self._ledger.parts["run"].get("model") or vars(identity.fingerprint)
            self._ledger.parts["run"]["model"] = start
            if not self.replace_weights:
                _refuse_other_model(identity, Fingerprint.parse(start), found, path)
        path.parent.mkdir(parents=True, exist_ok=True)
        return found


def _refuse_other_model(
    identity: Identity, start: Fingerprint, found: Checkpoint, path: Path
) -> None:
    """Resuming overwrites the weights, so they must be this run's own: as they were at its start,
    at the checkpoint, or where it was interrupted."""
    run, interrupted = _INTERRUPTED.get(identity.model, (None, None))
    later = filter(None, [found.fingerprint, interrupted if run == path.resolve() else None])
    difference = identity.difference(start, same_call=True)
    if difference and all(identity.difference(each, same_call=True) for each in later):
        raise ValueError(
            f"{path} belongs to a run that started from another model: {difference}. Choose "
            "another output folder. If this is that run's model with a new random start, pass "
            "replace_weights=True, and it will get the checkpoint's weights."
        )
