"""The `camotta` command: each subcommand is one call into the library."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import torch
from PIL import Image

from camotta.cli import demo, evaluate, inspect, predict, report, train


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("camotta", description="Adapt camouflaged object detectors.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, predict, evaluate, report, train, inspect):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 if anything failed, even if the rest was done."""
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        # Pillow's warning starts well below camotta's own limit.
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        try:
            return 0 if args.run(args) else 1
        except (ValueError, TypeError, OSError, ImportError, torch.OutOfMemoryError) as error:
            print(f"camotta: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
