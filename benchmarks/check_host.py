"""Check camotta against a real detector's own test pipeline: a row of docs/detectors.md.

    python benchmarks/check_host.py setup.py

`setup.py` lives beside that detector's code, and defines `model`, a degraded `photo`, the
probabilities `expected` for it, and optionally `host` and `inputs`.
"""

import argparse
import resource
import runpy
import time

import torch

import camotta
from camotta.files import digest
from camotta.isolation.replica import tensors
from camotta.methods import Example, Replay, Run, Student


def outline(model: torch.nn.Module) -> object:
    modules = [(m.training, len(m._forward_hooks), sorted(vars(m))) for m in model.modules()]
    flags = [(p.requires_grad, p.grad is None) for p in model.parameters()]
    return digest(tensors(model)), modules, flags


class Watched(Replay):
    """Notes when each step ends, and which of the model's tensors it has moved."""

    static = True

    def check(self, student: Student, run: Run, example: Example) -> object:
        self.times = [*getattr(self, "times", ()), time.process_time()]
        own = {k: p for k, p in student.parameters.items() if k.startswith("host.")}
        moves = [p - run.start[k] for k, p in own.items() if not student.in_decoder(k)]
        self.moved = f"{sum(bool(x.isfinite().all() and x.any()) for x in moves)} of {len(moves)}"
        return super().check(student, run, example)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup")
    parser.add_argument("--iters", type=int, default=2, help="two or more")
    args = parser.parse_args()

    setup = runpy.run_path(args.setup)
    model, photo, inputs = setup["model"], setup["photo"], setup.get("inputs", {})
    before, adapter = outline(model), camotta.Adapter(model, setup.get("host"), method=Watched())
    error = (adapter(photo, 0, **inputs) - setup["expected"]).abs().max()

    result, times = adapter.run(photo, args.iters, **inputs), adapter.method.times
    # On a GPU, graphs take over in the third call.
    later = [adapter.run(photo, args.iters, **inputs) for _ in range(3 * result.mask.is_cuda)]
    row = {
        "largest difference at iters=0": f"{error:.0e}",
        "encoder tensors that moved": adapter.method.moved,
        "status": result.status,
        "precision": result.precision,
        "execution": [result, *later][-1].execution,
        "later calls give the same bits": [x.mask.equal(result.mask) for x in later],
        "model unchanged": outline(model) == before,
        "CPU seconds a step": f"{(times[-1] - times[0]) / (len(times) - 1):.1f}",
        "peak GB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f}",
    }
    print(*(f"{name}: {value}" for name, value in row.items()), sep="\n")
    camotta.inspect(model, photo, host=setup.get("host"), **inputs)


if __name__ == "__main__":
    main()
