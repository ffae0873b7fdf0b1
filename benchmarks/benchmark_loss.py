"""Time forward plus backward of the fused loss against the `focal-frequency-loss` package.

    python benchmarks/benchmark_loss.py [--device cuda] [--threads 1] [--shapes 3x3x352x416]

On one CPU thread it counts CPU time, which other programs disturb less.
On a GPU it adds peak memory, and `torch.compile` of the same algebra.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from focal_frequency_loss import FocalFrequencyLoss as PackageLoss
from torch import Tensor

from camotta.losses import FocalFrequencyLoss

WARM_UP = 3
SHAPES = ["3x3x384x384", "3x3x1024x1024", "3x3x353x353", "3x3x352x416"]
Loss = Callable[[Tensor, Tensor], Tensor]


def _weighted(spectrum: Tensor) -> Tensor:
    """On the real view, because the compiler makes no code for complex tensors."""
    distance = spectrum.square().sum(-1, keepdim=True).sqrt()
    return spectrum * distance / distance.amax((-3, -2), keepdim=True)


def compiled(weigh: Callable[[Tensor], Tensor], prediction: Tensor, target: Tensor) -> Tensor:
    """Has the loss's gradient, and twice its value."""
    residual = prediction - target
    spectrum = torch.view_as_real(torch.fft.rfft2(residual.detach(), norm="ortho"))
    weighted = torch.view_as_complex(weigh(spectrum))
    return 2 * (torch.fft.irfft2(weighted, residual.shape[-2:], norm="ortho") * residual).mean()


def measure(loss: Loss, prediction: Tensor, target: Tensor) -> tuple[float, float]:
    """Milliseconds, and on a GPU the megabytes needed besides the inputs."""
    if prediction.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    alone = prediction.is_cpu and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    held, start = torch.cuda.memory_allocated(), clock()
    torch.autograd.grad(loss(prediction, target), prediction)
    torch.get_device_module(prediction.device).synchronize()
    return 1000 * (clock() - start), (torch.cuda.max_memory_allocated() - held) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BxCxHxW")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    on_gpu = args.device != "cpu"
    losses: dict[str, Loss] = {"package": PackageLoss(), "camotta": FocalFrequencyLoss()}
    if on_gpu:
        losses["torch.compile"] = partial(compiled, torch.compile(_weighted, dynamic=False))
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    print("| Shape | Loss | ms (quartiles) | Speed-up | MB |\n|---|---|---|---|---|")
    for shape in args.shapes:
        prediction, target = torch.rand(2, *map(int, shape.split("x")), device=args.device)
        prediction.requires_grad_()
        # Taking turns exposes all to the same drift in the machine's speed.
        rounds = [
            {name: measure(loss, prediction, target) for name, loss in losses.items()}
            for _ in range(WARM_UP + args.repeats)
        ][WARM_UP:]
        times = {name: statistics.quantiles(each[name][0] for each in rounds) for name in losses}
        for name, (low, median, high) in times.items():
            memory = f"{rounds[-1][name][1]:.0f}" if on_gpu else ""
            cells = f"{median:.2f} ({low:.2f}-{high:.2f}) | {times['package'][1] / median:.1f}x"
            print(f"| {shape} | {name} | {cells} | {memory} |")


if __name__ == "__main__":
    main()
