"""Time camotta against plain PyTorch, side by side, on generated images. It downloads nothing.

    python benchmarks/benchmark.py --device cuda
    python benchmarks/benchmark.py --model nets.py:build --size 224

The default model is SFNet on PVTv2-B2. It and the guide have random weights, which cost as much as
trained ones. Each method runs in a process of its own, so that its first call and its peak memory
are its own. On one CPU thread the clock is the CPU's, which other programs disturb less.
"""

import argparse
import copy
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import timm
import torch
from focal_frequency_loss import FocalFrequencyLoss
from torch import Tensor, nn

import camotta
from camotta import Config
from camotta.config import GUIDE
from camotta.engine.graphs import shared_graphs
from camotta.engine.trainer import BETAS
from camotta.evaluation import Degradation, Tent
from camotta.hcl import objective
from camotta.hcl.masking import masked_views
from camotta.hosts import wiring
from camotta.hosts.normalisation import IMAGENET
from camotta.hosts.probe import probe
from camotta.imaging.filters import resize
from camotta.imaging.photos import to_bytes
from camotta.imaging.restorer import Reconstructor, RestorerInput
from camotta.imaging.scenes import scene
from camotta.methods import Example
from camotta.methods.algorithm1 import algorithm_1
from camotta.models.factories import build_model
from camotta.refinement.guide import Guide
from camotta.refinement.network import RefinerNetwork

# A rate this low costs the same, and lets no run end early by collapsing.
PAPER = Config.paper(learning_rate=1e-9)
NETWORKS = [
    (wiring, "call"),
    (Guide, "extract_levels"),
    (RefinerNetwork, "forward"),
    (Reconstructor, "forward"),
]
Rows = dict[str, list[float]]


def package_loss(views: Tensor, target: Tensor, config: Config) -> Tensor:
    losses = [nn.functional.mse_loss(v, target) + FocalFrequencyLoss()(v, target) for v in views]
    return sum(weight * loss for weight, loss in zip(config.branch_weights, losses, strict=True))


def one_view_at_a_time(
    network: Reconstructor, inputs: RestorerInput, config: Config, generator: torch.Generator
) -> tuple[Tensor, ...]:
    views = masked_views(torch.cat(inputs[:2], dim=1), config, generator)
    outputs = [network(RestorerInput(*view.chunk(2, dim=1), inputs.severity)) for view in views]
    return tuple(map(torch.stack, zip(*outputs, strict=True)))


def plain_pytorch(model: nn.Module, example: Tensor, steps: int) -> Callable[[Tensor], Tensor]:
    """The same objective in float32 eager mode, on a fresh copy of the model for each image."""
    host = camotta.Host()
    wired, _ = probe(copy.deepcopy(model), host, example, {})
    networks = objective.HCL(wired, PAPER).to(example.device)

    @mock.patch.object(objective, "reconstruction_loss", package_loss)
    @mock.patch.object(objective, "reconstruct_masked", one_view_at_a_time)
    def adapt(image: Tensor) -> Tensor:
        student, hcl = copy.deepcopy(model), copy.deepcopy(networks)
        parameters = [*student.parameters(), *hcl.parameters()]
        optimiser = torch.optim.AdamW(parameters, PAPER.learning_rate, BETAS)
        pixels, generator = IMAGENET.undo(image), torch.Generator(image.device)

        def detect(views: list[Tensor], tokens: Tensor | None) -> list:
            guide = partial(hcl, guidance=tokens)
            return [wired.run(student, host, IMAGENET.apply(view), {}, guide) for view in views]

        itself = Example(pixels, None, pixels, prepared=hcl.prepare(pixels))
        for _ in range(steps):
            optimiser.zero_grad()
            sum(algorithm_1(hcl, detect, itself, generator)[0].values()).backward()
            optimiser.step()
        with torch.no_grad():
            return detect([pixels], hcl.tokens(hcl.reconstructor(itself.prepared)[1]))[0].logits

    return adapt


def random_guide(folder: Path) -> Path:
    network = timm.create_model(GUIDE.removeprefix("timm/"), num_classes=0)
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    return folder


class Marking(nn.Module):
    """Makes a random network mark a part of every image, since an empty mask cuts a call short."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        logits = self.network(image)
        spread, mean = torch.std_mean(logits.detach(), (2, 3), keepdim=True)
        return 3 * ((logits - mean) / spread - 1)


class Bench:
    def __init__(self, args: argparse.Namespace, guide: Path) -> None:
        torch.manual_seed(0)
        self.args, self.device = args, torch.device(args.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)
        model = build_model(args.model) if args.model else Marking(camotta.SFNet("pvt_v2_b2"))
        self.model = model.eval().to(self.device)
        self.pictures = torch.stack([scene(args.size, 7000 + i)[0] for i in range(4)])
        self.note, self.config = "", Config(guide=guide, cuda_graphs=args.graphs)
        alone = self.device.type == "cpu" and torch.get_num_threads() == 1
        self.clock = time.process_time if alone else time.perf_counter

    def images(self, condition: str) -> Iterator[Tensor]:
        for seed, picture in enumerate(itertools.cycle(self.pictures)):
            yield IMAGENET.apply(Degradation(condition)(picture[None], seed)).to(self.device)

    def time(self, call: Callable[[Tensor], object], images: Iterator[Tensor], count: int) -> list:
        times, synchronise = [], torch.get_device_module(self.device).synchronize
        for image in itertools.islice(images, count):
            synchronise()
            start = self.clock()
            call(image)
            synchronise()
            times.append(self.clock() - start)
        return times

    def first_and_later(self, name: str, call: Callable[[Tensor], object]) -> Rows:
        first, *later = self.time(call, self.images("noise:3"), 1 + self.args.calls)
        return {f"{name}, first call": [first], name: later}

    def baseline(self) -> Rows:
        call = plain_pytorch(self.model, next(self.images("clean")), self.args.steps)
        return self.first_and_later("Plain PyTorch", call)

    def paper(self) -> Rows:
        adapter = camotta.Adapter(self.model, config=replace(PAPER, cuda_graphs=self.args.graphs))
        run = partial(adapter.run, iters=self.args.steps)
        return self.first_and_later("`Config.paper()`", lambda x: self.check(run(x)))

    def check(self, result: camotta.Result) -> None:
        if {steps.shape[1] for steps in result.losses.values()} != {self.args.steps}:
            raise RuntimeError(f"The run ended as {result.status!r}, so its time means nothing.")
        self.note = f"{result.precision}; {result.execution}"

    def tent(self) -> Rows:
        return self.first_and_later("Tent", Tent(self.model))

    def with_passes(
        self, name: str, call: Callable[[Any], object], jobs: Iterator, count: int
    ) -> Rows:
        """Warm calls, and on a CPU the time within each that the networks' passes take."""
        spent = []

        def timed(run: Callable) -> Callable:
            def wrapper(*args: Any) -> Any:
                start, result = self.clock(), run(*args)
                spent[-1] += self.clock() - start
                return result

            return wrapper

        with ExitStack() as stack:
            for owner, method in NETWORKS if self.device.type == "cpu" else ():
                stack.enter_context(mock.patch.object(owner, method, timed(getattr(owner, method))))
            times = self.time(lambda job: (spent.append(0), call(job)), jobs, 2 + count)
        return {name: times[2:]} | ({f"{name}, its passes": spent[2:]} if any(spent) else {})

    def default(self) -> Rows:
        adapter = camotta.Adapter(self.model, camotta.Host(size=self.args.size), self.config)

        def adapt(image: Tensor) -> None:
            result = adapter.run(image, self.args.steps)
            self.note = f"{result.precision}; {result.execution}"

        def photos(size: tuple[int, int]) -> Iterator[Tensor]:
            # Tiled, since an enlarged picture would pass for a blurred one.
            tiles = (
                resize(picture[None], (size[0] // 4, size[1] // 4)) for picture in self.pictures
            )
            return itertools.cycle(to_bytes(tile[0].repeat(1, 4, 4)) for tile in tiles)

        rows = {"Default, first call": self.time(adapt, self.images("noise:3"), 1)}
        for name, images in {
            "noisy tensor": self.images("noise:1"),
            "clean tensor": self.images("clean"),
            "photo of 0.8 MP": photos((768, 1024)),
            "photo of 12 MP": photos((3000, 4000)),
        }.items():
            rows |= self.with_passes(f"Default, {name}", adapt, images, self.args.calls)
        return rows

    def refinement(self) -> Rows:
        """`refine` on scenes with their own masks."""
        scenes = [[each.to(self.device) for each in scene(448, 7000 + i)] for i in range(4)]
        refine = partial(camotta.refine, config=self.config)
        jobs = itertools.cycle(scenes)
        rows = self.with_passes("`refine`", lambda job: refine(*job), jobs, self.args.calls)
        self.note = str(shared_graphs(scenes[0][0].device, self.args.graphs))
        return rows

    def batches(self) -> Rows:
        adapter = camotta.Adapter(self.model, config=replace(self.config, images_at_once=8))
        images = self.images("noise:1")
        batches = (torch.cat([next(images) for _ in range(8)]) for _ in itertools.count())
        times = self.time(adapter, batches, 1 + self.args.calls)[1:]
        self.note = adapter.run(next(images)).execution
        return {"Default, each of 8 images at once": [seconds / 8 for seconds in times]}

    def bare(self) -> Rows:
        calls = {
            "Bare model, float32": torch.no_grad()(lambda x: self.model(x).sigmoid()),
            "`iters=0`": lambda x: camotta.adapt(self.model, x, 0),
        }
        rows, images = {name: [] for name in calls}, self.images("clean")
        # In turns, so that both meet the same noise from the machine.
        for _, (name, call) in itertools.product(range(43), calls.items()):
            rows[name] += self.time(call, images, 1)
        return {name: times[3:] for name, times in rows.items()}


def measure(args: argparse.Namespace, method: str) -> tuple[Rows, float, str]:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, random_guide(Path(folder)))
        rows = getattr(bench, method)()
    return rows, peak_bytes(bench.device) / 1e9, bench.note


def peak_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform != "linux":
        return torch.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    methods = ["bare", "baseline", "paper", "tent", "default", "refinement", "batches"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="as for the camotta command")
    parser.add_argument("--size", type=int, default=384)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--calls", type=int, default=3, help="timed calls of each kind")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--graphs", action="store_true", help="with Config(cuda_graphs=True)")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    args = parser.parse_args()

    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    print("| Call | Median, s | Range, s | Calls | Peak GB | |\n|---|---|---|---|---|---|")
    medians = {}
    for method in args.methods:
        # Unlike a Pool, this does not wait for ever on a process that has crashed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows, peak, note = pool.submit(measure, args, method).result()
        for name, times in rows.items():
            medians[name] = statistics.median(times)
            cells = f"{medians[name]:.4f} | {min(times):.4f} to {max(times):.4f} | {len(times)}"
            print(f"| {name} | {cells} | {peak:.2f} | {note} |", flush=True)
    print()
    bare = "Bare model, float32"
    ratios = [("Plain PyTorch", "`Config.paper()`"), ("`iters=0`", bare)]
    ratios += [(name, f"{name}, its passes") for name in medians]
    ratios += [(name, bare) for name in medians if "Default" in name and "passes" not in name]
    for slow, fast in ratios:
        if slow in medians and fast in medians:
            print(f"{slow} / {fast}: {medians[slow] / medians[fast]:.2f}")


if __name__ == "__main__":
    main()
