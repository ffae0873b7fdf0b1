"""`camotta predict`."""

from pathlib import Path

from camotta.cli.options import ADAPTING, LEADS, Args, Commands, adapter_of, command, given
from camotta.prediction import layout, predict
from camotta.prediction.page import counted


def _predict(args: Args) -> bool:
    options = given(args, "iters", "overlays", "videos", "every")
    masks, failures = predict(adapter_of(args), args.images, args.output, **options)
    if LEADS:
        videos = sum(path.is_dir() for path in masks.values())
        done = counted(len(masks) - videos, "photo") + f" and {counted(videos, 'video')}" * (
            videos > 0
        )
        print(f"Masks for {done} are in {args.output}")
        print(f"See {args.output / layout.PAGE} and {args.output / layout.TABLE}")
    return not failures


def register(commands: Commands) -> None:
    summary = "write a mask for each photo and frame, with a table and a page of them all"
    add = command(commands, _predict, summary, *ADAPTING)
    add("images", type=Path, nargs="+", help="photos, videos or trees of folders")
    add("-o", "--output", type=Path, required=True, help="a folder; a run resumes from it")
    add("--overlays", action="store_true", help="also draw the outline on each photo and video")
    add("--every", type=int, metavar="N", help="take every N-th frame of a video; default: all")
    add("--no-videos", dest="videos", action="store_false", help="take only the photos")
    add("--stretch", action="store_true", help="stretch each mask to fill 0-255")
