"""Run the CUDA tests and the benchmarks, and write a report that you can send us.

    python benchmarks/gpu_report.py

It needs camotta's dependencies and those of its tests; camotta itself need not be installed.
Each part has a process of its own, so a crash ends only that part. The report names your GPU
and your versions. The paths of this clone, of Python and of your home folder are taken out of it.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
import tomllib
from importlib import metadata
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
# Collecting the other test files would import packages that no CUDA test needs.
_CUDA_TEST_FILES = [
    path.relative_to(ROOT).as_posix()
    for path in sorted(ROOT.glob("tests/test_*.py"))
    if re.search(r"needs_cuda|mark\.cuda", path.read_text(encoding="utf-8"))
]
TESTS = ["-m", "pytest", "-n0", "-q", "--tb=short", "-m", "cuda", *_CUDA_TEST_FILES]
CALLS = ["benchmarks/benchmark.py", "--calls", "10", "--methods"]
PARTS = {
    "tests": TESTS,
    "eager": [*CALLS, "bare", "default", "refinement", "batches"],
    "graphs": [*CALLS, "default", "refinement", "batches", "--graphs"],
    "paper": ["benchmarks/benchmark.py", "--methods", "baseline", "paper", "--graphs"],
    "loss": ["benchmarks/benchmark_loss.py", "--device", "cuda"],
}
_MOST_CHARACTERS = 20_000


def machine() -> str:
    lines = [f"{platform.platform()}, Python {platform.python_version()}"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines += [f"camotta {project['version']}"]
    lines += [f"{name} {metadata.version(name)}" for name in ("torch", "timm")]
    lines += [f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    return "\n".join(lines)


def section(title: str, text: str) -> str:
    for path, name in ((ROOT, "."), (sys.prefix, "PYTHON"), (Path.home(), "~")):
        text = text.replace(str(path), name)
    return f"## {title}\n\n````\n{text[-_MOST_CHARACTERS:].strip()}\n````\n\n"


def run(arguments: list[str], seconds: float) -> tuple[bool, str]:
    """Whether it passed, and what it printed."""
    start, output = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    import_paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, **output) as process:
        try:
            printed, code = process.communicate(timeout=seconds)[0], process.returncode
        except subprocess.TimeoutExpired:
            # A benchmark's worker would stay on the GPU, and slow the next part.
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            printed, code = process.communicate()[0], "a timeout"
    ending = f"Ended with {code} after {time.monotonic() - start:.0f} s."
    return code == 0, f"python {' '.join(arguments)}\n{printed.decode(errors='replace')}\n{ending}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=900, help="the most that a part may take")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device, so there is nothing to report.")
    if args.output.exists():
        sys.exit(f"{args.output} exists; delete it, or choose another --output.")

    failed = []
    with args.output.open("w", encoding="utf-8") as report:
        print(f"# camotta on a GPU\n\n{section('Machine', machine())}", end="", file=report)
        for name in args.parts:
            print(f"Running {name}", flush=True)
            passed, printed = run(PARTS[name], args.seconds)
            failed += [] if passed else [name]
            title = f"{name}: {'passed' if passed else 'FAILED'}"
            print(section(title, printed), end="", file=report, flush=True)
    print(f"Wrote {args.output}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
