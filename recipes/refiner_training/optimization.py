"""The training loop, with Muon for weight matrices and AdamW for the other parameters."""

import io
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from tqdm import tqdm

from camotta.files import write_atomically
from camotta.isolation.context import derive_seed
from refiner_training.examples import ExampleDataset, TrainingExample
from refiner_training.objective import RefinerObjective

_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.1
_WARMUP_STEPS = 30
# The learning rate is constant, and falls linearly to 0 over this last fraction of the steps.
_DECAY_FRACTION = 0.5
_EMA_DECAY = 0.99
_CHECKPOINT_INTERVAL = 100


class Float32Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024), with updates scaled to the RMS of AdamW's.

    torch's and timm's orthogonalize in bfloat16, which takes longer than the forward and backward
    passes together on a CPU without native support.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": _LEARNING_RATE})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for parameter in group["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            update = parameter.grad.lerp(momentum.lerp_(parameter.grad, 0.05), 0.95).flatten(1)
            is_tall = len(update) > update.shape[1]
            update = (update.T if is_tall else update) / (update.norm() + 1e-7)
            for _ in range(5):
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            scale = 0.2 * max(update.shape) ** 0.5
            update = (update.T if is_tall else update).reshape(parameter.shape)
            parameter.mul_(1 - group["lr"] * _WEIGHT_DECAY).sub_(update, alpha=group["lr"] * scale)


def _is_matrix(parameter: nn.Parameter) -> bool:
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= 16


def train_objective(
    objective: RefinerObjective,
    dataset: ExampleDataset,
    step_count: int,
    batch_size: int,
    worker_count: int,
    checkpoint_path: Path,
) -> RefinerObjective:
    """Train, or resume from `checkpoint_path`, and return the moving average of the weights."""
    parameters = list(objective.parameters())
    device = parameters[0].device
    muon = Float32Muon([p for p in parameters if _is_matrix(p)])
    adamw = torch.optim.AdamW([p for p in parameters if not _is_matrix(p)], weight_decay=0)
    average = AveragedModel(objective, None, None, get_ema_multi_avg_fn(_EMA_DECAY), True)
    stateful = {"objective": objective, "muon": muon, "adamw": adamw, "average": average}
    if checkpoint_path.exists():
        for name, state in torch.load(checkpoint_path, device).items():
            stateful[name].load_state_dict(state)
    first_step = int(average.n_averaged)

    indices = range(first_step * batch_size, step_count * batch_size)
    loader = DataLoader(dataset, batch_size, sampler=indices, num_workers=worker_count)
    loss_sums: Counter[str] = Counter()
    progress = tqdm(loader, "refiner", step_count, initial=first_step, mininterval=60)
    for step, batch in enumerate(progress, first_step):
        torch.manual_seed(derive_seed(0, "step", step))
        losses = objective(TrainingExample(*(tensor.to(device) for tensor in batch)), step)
        objective.zero_grad()
        sum(losses.values()).backward()
        nn.utils.clip_grad_norm_(parameters, 1, error_if_nonfinite=True)
        factor = min((step + 1) / _WARMUP_STEPS, 1, (1 - step / step_count) / _DECAY_FRACTION)
        for optimizer in (muon, adamw):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * factor
            optimizer.step()
        average.update_parameters(objective)
        loss_sums.update({name: loss.item() for name, loss in losses.items()} | {"steps": 1})
        if (step + 1) % _CHECKPOINT_INTERVAL == 0 or step + 1 == step_count:
            torch.save({k: v.state_dict() for k, v in stateful.items()}, buffer := io.BytesIO())
            write_atomically(checkpoint_path, buffer.getvalue())
            count = loss_sums.pop("steps")
            means = ", ".join(f"{name} {total / count:.4f}" for name, total in loss_sums.items())
            progress.write(f"step {step + 1}: {means}")
            loss_sums.clear()
    return average.module
