"""Time every command on a small and a large job, each in a new process, and watch memory in a loop.

    python benchmarks/benchmark_interfaces.py
    python benchmarks/benchmark_interfaces.py --parts tree video

The model is tiny and the photos are generated, so that camotta's own share of the work shows.
`tree` and `video` also kill a run of `predict` halfway, and resume it.
"""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import ImageChops
from torchvision.transforms.functional import to_pil_image

import camotta
from camotta.evaluation import Degradation
from camotta.hosts.normalisation import IMAGENET
from camotta.imaging import videos
from camotta.imaging.scenes import scene

MODELS = Path(__file__).resolve().parents[1] / "examples/models.py"
SmallDetector = runpy.run_path(str(MODELS))["SmallDetector"]
MODEL = ["--model", f"{MODELS}:SmallDetector", "--size", "128"]
PARTS = ("commands", "tree", "video", "loop")
SIZE = 320, 240
RESULTS = {".png", ".jpg", ".mp4", ".csv", ".html"}
COMMANDS = {
    "predict": "predict . -o predicted",
    "score": "score predicted GT",
    "evaluate": "evaluate . --conditions clean --metrics s_measure mae -o report",
    "fit": "fit . --steps 200 -o fit.safetensors",
    "train": "train . --epochs 1 --batch-size 2 -o run",
    "inspect": "inspect Imgs/0.jpg",
}


def write_folder(root: Path, count: int, size: tuple[int, int]) -> None:
    for index, (name, suffix) in enumerate((("Imgs", "jpg"), ("GT", "png"))):
        (root / name).mkdir()
        for number in range(count):
            path = root / name / f"{number}.{suffix}"
            if number < 10:
                to_pil_image(scene(160, 8000 + number)[index]).resize(size).save(path)
            else:
                shutil.copy(path.with_stem(str(number % 10)), path)


def write_card(root: Path, count: int) -> None:
    """A hundred photos to a camera, all with the same names."""
    pictures = [to_pil_image(scene(160, 8000 + seed)[0]).resize(SIZE) for seed in range(10)]
    for number in range(count):
        path = root / f"camera {number // 100}/DCIM/100EK113/IMG_{number % 100:04}.JPG"
        path.parent.mkdir(parents=True, exist_ok=True)
        pictures[number % 10].save(path)


def write_video(root: Path, count: int) -> None:
    picture = to_pil_image(scene(160, 8000)[0]).resize(SIZE)
    frames = ((number / 30, ImageChops.offset(picture, number, 0)) for number in range(count))
    root.mkdir()
    with (root / "clip.mp4").open("wb") as file:
        videos.write(file, frames, rate=Fraction(30))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.megabytes:.0f} MB"


def start(folder: Path, *words: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL)


def cost(folder: Path, *words: str) -> Cost:
    begun = time.perf_counter()
    _, status, usage = os.wait4(start(folder, *words).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(words)} failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - begun, cpu_seconds, usage.ru_maxrss * 1024 / 1e6)


def time_commands(count: int) -> None:
    jobs = {f"{each} photos": (each, SIZE) for each in (count, 10 * count)}
    jobs["2 photos of 24 megapixels"] = 2, (6000, 4000)
    for module in ("torch", "camotta"):
        print(f"import {module}: {cost(Path(), '-c', f'import {module}')}")
    for job, (photos, size) in jobs.items():
        with tempfile.TemporaryDirectory() as folder:
            write_folder(Path(folder), photos, size)
            for name, line in COMMANDS.items():
                words = ["-m", "camotta", *line.split(), *MODEL * (name != "score")]
                print(f"{name}, {job}: {cost(Path(folder), *words)}")


def time_field_job(folder: Path, noun: str, write: Callable[[Path, int], None], count: int) -> None:
    """With the bare model, which leaves camotta's own share largest."""

    def predict(size: int, output: str) -> list[str]:
        options = ["-o", output, "--overlays", "--iters", "0", "--checkpoint", "weights.pt"]
        return ["-m", "camotta", "predict", str(size), *options, *MODEL]

    def masks(output: str) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in (folder / output).rglob("*.png")}

    def results(output: str) -> dict[Path, bytes]:
        found = (p for p in (folder / output).rglob("[!.]*") if p.suffix in RESULTS and p.is_file())
        return {path.relative_to(folder / output): path.read_bytes() for path in found}

    torch.manual_seed(0)
    torch.save(SmallDetector().state_dict(), folder / "weights.pt")
    spent = []
    for size in (1, count, 10 * count):
        write(folder / str(size), size)
        spent.append(cost(folder, *predict(size, f"out-{size}")))
        print(f"predict, {size} {noun}: {spent[-1]}")
    least, usual, large = (each.cpu_seconds for each in spent)
    each = (usual - least) / (count - 1), (large - least) / (10 * count - 1)
    print(f"  ten times the {noun} take {large / usual:.1f} times the CPU")
    print(f"  without the start, each takes {1000 * each[0]:.1f} ms, then {1000 * each[1]:.1f} ms")
    print(f"  again, with nothing to do: {cost(folder, *predict(10 * count, f'out-{10 * count}'))}")

    process = start(folder, *predict(count, "killed"))
    while process.poll() is None and len(masks("killed")) < count // 2:
        time.sleep(0.2)
    process.kill()
    process.wait()
    done, resumed = masks("killed"), cost(folder, *predict(count, "killed"))
    kept = done.items() <= masks("killed").items()
    same = results("killed") == results(f"out-{count}")
    print(f"  killed after {len(done)}, then: {resumed}; none redone: {kept}; same results: {same}")


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def watch_memory(calls: int, sizes: int) -> None:
    """The size changes every 25 calls, and comes round again after that many sizes."""
    model, picture, readings = SmallDetector().eval(), scene(160, 8000)[0][None], []
    for call in range(1, calls + 1):
        side = 64 + call // 25 % sizes * 7 % 96
        image = Degradation("noise:3")(picture[..., :side, :side], seed=call)
        camotta.adapt(model, IMAGENET.apply(image), iters=3)
        if call % (calls // 5) == 0:
            readings.append(f"{resident_megabytes():.0f}")
    print(f"MB after each fifth of {calls} calls at {sizes} sizes: {', '.join(readings)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=250, help="the usual folder or video")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    if "commands" in args.parts:
        time_commands(args.photos)
    for part, noun, write in (("tree", "photos", write_card), ("video", "frames", write_video)):
        if part in args.parts:
            with tempfile.TemporaryDirectory() as folder:
                time_field_job(Path(folder), noun, write, args.photos)
    for sizes in (1, 5, 40) if "loop" in args.parts else ():
        watch_memory(4 * args.photos, sizes)


if __name__ == "__main__":
    main()
