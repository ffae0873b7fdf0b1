"""`camotta demo`."""

import sys
from pathlib import Path

from camotta.adapter import Adapter
from camotta.cli import options
from camotta.cli.options import Args, Commands, command, given, new_file, placed
from camotta.config import Config
from camotta.demo import demo
from camotta.models.sfnet import SFNet


def _demo(args: Args) -> bool:
    if args.mask and not args.photo:
        raise ValueError("--mask needs the PHOTO that it belongs to.")
    names = (Path(f"camotta-demo{f'-{n}' * (n > 1)}.png") for n in range(1, sys.maxsize))
    output = new_file(args.output or next(path for path in names if not path.exists()))
    print(
        "SFNet and the refiner were trained on CAMO and COD10K: for non-commercial research only."
    )
    adapter = Adapter(
        placed(SFNet.from_pretrained(), args), config=Config(**given(args, "guide", "refiner"))
    )
    scores = demo(adapter, args.photo, args.mask, args.condition, args.iters, output)
    if scores:
        print(f"S-measure: {scores['before']:.3f} before, {scores['after']:.3f} after")
    print(f"Saved {output}")
    return True


def register(commands: Commands) -> None:
    summary = "spoil a picture, adapt SFNet to it and save a figure"
    add = command(commands, _demo, summary, options.step_options, options.device_option)
    add("photo", type=Path, nargs="?", help="default: a generated scene")
    add("--mask", type=Path, help="the photo's true mask")
    add("--condition", default="noise:3", help="KIND:SEVERITY, or clean")
    add("-o", "--output", type=Path, help="a PNG file")
