"""Memory cards for the tests of `predict`, and a model whose masks are known exactly."""

import csv
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from torch import nn

import camotta

BOX = (16, 8, 40, 24)


def red_finder():
    """It marks what is red."""
    model = nn.Sequential(nn.Conv2d(3, 1, 1)).eval()
    model[0].weight.data = torch.tensor([4.0, -4.0, 0.0]).view(1, 3, 1, 1)
    model[0].bias.data.fill_(-4)
    model.camotta_host = camotta.Host(size=(48, 64))
    return model


def picture(box=BOX, red=230, size=(64, 48)):
    image = Image.new("RGB", size, (90, 110, 90))
    if box:
        image.paste((red, 30, 30), box)
    return image


def photo(path, *args, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(*args, **options).save(path, "PNG")
    return path


def moving(number):
    return 2 * number, 8, 2 * number + 16, 24


def video(path, frames=6, codec="libx264", times=None, turn=None, size=(64, 48), aspect=1):
    """At 10 frames a second unless `times` are given, with a red square that moves right."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"movflags": "faststart"} if path.suffix.lower() in (".mp4", ".mov") else {}
    with av.open(str(path.absolute()), "w", options=options) as container:
        container.metadata["title"] = "Camera"
        stream = container.add_stream(codec, 10)
        context = stream.codec_context
        context.width, context.height = size
        context.pix_fmt = "yuvj444p" if codec == "mjpeg" else "yuv420p"
        context.max_b_frames, context.sample_aspect_ratio = (
            2 * (codec == "libx264" and not times),
            Fraction(aspect),
        )
        if turn:
            stream.set_display_rotation(*turn)
        for number in range(frames):
            pixels = np.asarray(picture(moving(number % 24), size=size))
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = round(10 * times[number]) if times else number
            frame.time_base = Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def predict(images, output, **options):
    return camotta.predict(camotta.Adapter(red_finder()), images, output, 0, **options)


def rows(output):
    with (output / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def box_of(row):
    return tuple(int(row[f"box_{side}"]) for side in ("left", "top", "right", "bottom"))


def files(folder, pattern="*"):
    return {p.relative_to(folder).as_posix(): p for p in folder.rglob(pattern) if p.is_file()}


def stamps(folder, pattern="*.png"):
    return {name: path.stat().st_mtime_ns for name, path in files(folder, pattern).items()}


if __name__ == "__main__":
    predict(Path(sys.argv[1]), Path(sys.argv[2]), overlays=True)
