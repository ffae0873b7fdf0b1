"""The file from which a run resumes: weights, the optimiser's moments and the place reached."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from camotta.files import parsing, read_tensors, write_tensors
from camotta.resuming import format1
from camotta.resuming.ledger import Ledger
from camotta.storage.identity import Fingerprint

FORMAT_VERSION = 2
_WRITER = "camotta.train"
LEGACY_FEATURE_KEY = "uses legacy feature"


class Progress(NamedTuple):
    """Steps taken, the summed loss of the epoch under way, and a row for each finished one."""

    step: int
    loss_sum: float
    history: list[dict[str, float]]


class Checkpoint(NamedTuple):
    """`fingerprint` is that of the model as it was saved, where that is known."""

    tensors: dict[str, Tensor]
    progress: Progress
    ledger: Ledger
    fingerprint: Fingerprint | None


def write(
    path: Path,
    objective: nn.Module,
    optimiser: torch.optim.Optimizer,
    progress: Progress,
    ledger: Ledger,
    fingerprint: Fingerprint | None,
) -> None:
    tensors = {f"weights/{name}": tensor for name, tensor in objective.state_dict().items()}
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in moments.items()}
    header = {"format_version": FORMAT_VERSION, "ledger": vars(ledger), "progress": progress}
    write_tensors(path, tensors, header | {"fingerprint": fingerprint and vars(fingerprint)})


def read(path: Path) -> Checkpoint:
    tensors, header = read_tensors(path, _WRITER, FORMAT_VERSION, needs="progress")
    with parsing(path, _WRITER):
        step, loss_sum, history = header["progress"]
        progress = Progress(int(step), float(loss_sum), list(map(dict, history)))
        if header["format_version"] == 1:
            return Checkpoint(
                tensors, progress, format1.upgrade_checkpoint(header["settings"]), None
            )
        fingerprint = header["fingerprint"] and Fingerprint.parse(header["fingerprint"])
        return Checkpoint(tensors, progress, Ledger.parse(header["ledger"]), fingerprint)


def uses_legacy_feature(path: Path | None) -> bool:
    """Return whether camotta 0.3 or earlier began the run; see `Wiring.legacy_feature`."""
    if path is None or not path.is_file():
        return False
    return read(path).ledger.parts.get("run", {}).get(LEGACY_FEATURE_KEY, True)


def restore(
    tensors: dict[str, Tensor], objective: nn.Module, optimiser: torch.optim.Optimizer
) -> None:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        parts[part][name] = tensor
    weights = parts.pop("weights")
    # The file holds every tensor dense.
    sparse = {name: x for name, x in objective.state_dict().items() if x.layout != torch.strided}
    weights |= {name: weights[name].to_sparse(layout=x.layout) for name, x in sparse.items()}
    objective.load_state_dict(weights)
    moments = {int(index): values for index, values in parts.items()}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
    # The fused update walks through memory, so moments must be laid out like their parameters.
    for parameter, state in optimiser.state.items():
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = torch.empty_like(parameter).copy_(state[name])
