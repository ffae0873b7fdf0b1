"""Which test images the published figures use."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from torch import nn

from camotta.imaging import folders, masks
from camotta.models.factories import build_model
from camotta.training.crops import empty_box

Pairs = list[tuple[Path, Path]]

# CAMO's test photos that are also among its training photos.
LEAKED = {f"camourflage_00{number}" for number in (120, 156, 169, 463)}


def argument_parser(description: str | None, images: int) -> argparse.ArgumentParser:
    """With the options that name a model, and the photos to report it on."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", help="as for the camotta command; default: SFNet")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--size", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--test", type=Path, nargs="+", required=True, help="Imgs and GT folders")
    parser.add_argument("--images", type=int, default=images)
    parser.add_argument("--set-aside", type=int, default=96, help="tuning images in each set")
    return parser


def named_model(args: argparse.Namespace) -> nn.Module:
    return build_model(args.model, args.checkpoint).to(args.device)


def read_pairs(root: Path) -> Pairs:
    return [pair for pair in folders.labelled(root) if pair[0].stem not in LEAKED]


def spread(pairs: Pairs, count: int) -> Pairs:
    if count > len(pairs):
        raise SystemExit(f"Asked for {count} images of {len(pairs)}; ask for fewer.")
    return [pairs[i * len(pairs) // count] for i in range(count)]


def held_out(root: Path, set_aside: int = 96) -> Pairs:
    """Drop the images that settings are chosen on: half from the whole set, half from land."""
    pairs = read_pairs(root)
    tuning = spread(pairs, set_aside // 2)
    tuning += spread([p for p in pairs if p not in tuning and not is_aquatic(p)], set_aside // 2)
    return [pair for pair in pairs if pair not in tuning]


def report_pairs(roots: list[Path], count: int, set_aside: int = 96) -> Pairs:
    """An equal share of each set's held-out images."""
    sets = [held_out(root, set_aside) for root in roots]
    return [pair for pairs in sets for pair in spread(pairs, count // len(sets))]


def held_out_in_turn(roots: list[Path], set_aside: int) -> Pairs:
    """All held-out images, one from each set in turn."""
    sets = [held_out(root, set_aside) for root in roots]
    return [pair for row in itertools.zip_longest(*sets) for pair in row if pair]


def is_aquatic(pair: tuple[Path, Path]) -> bool:
    return "Aquatic" in pair[0].name


def empty_crops(pairs: Pairs) -> Iterator[Image.Image]:
    for pair in pairs:
        photo, truth = masks.open_pair(*pair)
        if box := empty_box(truth):
            yield photo.crop(box)
