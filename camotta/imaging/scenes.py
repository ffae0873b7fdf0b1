"""Generated pictures with the statistics of photos, so that no data set has to ship or download."""

import colorsys
import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from camotta.imaging.filters import gaussian_blur


def scene(size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Paint an animal-like shape hiding in litter of its own colours.

    The litter is a dead-leaves model: occluding shapes whose sizes follow a power law, which gives
    the edges and the spectrum of natural images.

    Returns:
        The picture in [0, 1], of shape (3, size, size), and the animal's mask, (1, size, size).
    """
    # Whatever the default device is: Pillow and NumPy paint here.
    with torch.device("cpu"):
        return _paint(np.random.default_rng(seed), size)


def _paint(rng: np.random.Generator, size: int) -> tuple[Tensor, Tensor]:
    # Painting at twice the size and shrinking gives anti-aliased edges, as a lens does.
    side = 2 * size
    palette = _palette(rng)
    ground = _litter(rng, side, palette)
    if rng.random() < 0.5:
        ground = gaussian_blur(ground[None], side * rng.uniform(0.002, 0.015))[0]
    near = (_fractal(rng, side, slope=2.5) > rng.uniform(0, 2)).to(ground)
    ground = ground.lerp(_litter(rng, side, palette), near)

    mask = _animal(rng, side)
    shadow = gaussian_blur(mask.roll(side // 60, 1)[None], side / 80)[0]
    roundness = gaussian_blur(mask.roll(-side // 50, 1)[None], side / 40)[0]
    coat = _litter(rng, side, 0.6 * palette + 0.4 * _palette(rng)[0], largest=0.05)
    picture = (ground * (1 - 0.6 * shadow)).lerp(coat * (0.55 + 0.65 * roundness), mask)
    picture = picture * torch.exp(rng.uniform(0.05, 0.3) * _fractal(rng, side, slope=2.0))

    both = F.interpolate(torch.cat([picture, mask])[None], size, mode="bilinear", antialias=True)[0]
    return _develop(rng, both[:3]), (both[3:] > 0.5).float()


def _develop(rng: np.random.Generator, picture: Tensor) -> Tensor:
    """Like a camera, sharpen the brightness and smooth the colour."""
    soft = gaussian_blur(picture[None], 0.7)[0]
    detail = (picture - soft).mean(0)
    return (soft + (1 + 2 * rng.random() ** 2) * detail).clamp(0, 1)


def _palette(rng: np.random.Generator) -> np.ndarray:
    """Six related colours, mostly the browns and greens of the outdoors."""
    hue = rng.normal(0.12, 0.06) if rng.random() < 0.8 else rng.random()
    hues = (hue + rng.normal(0, rng.uniform(0.02, 0.12), 6)) % 1
    saturations = np.clip(rng.beta(2, 4.5) + rng.normal(0, 0.15, 6), 0, 1)
    values = rng.uniform(0.25, 0.7, 6)
    return np.array([colorsys.hsv_to_rgb(*c) for c in zip(hues, saturations, values, strict=True)])


def _fractal(rng: np.random.Generator, side: int, slope: float) -> Tensor:
    """Unit-variance noise whose amplitude falls as frequency ** -slope."""
    white = torch.from_numpy(rng.standard_normal((1, side, side), dtype=np.float32))
    radius = torch.fft.fftfreq(side)[:, None].hypot(torch.fft.rfftfreq(side)).clamp_min(1 / side)
    noise = torch.fft.irfft2(torch.fft.rfft2(white) * radius**-slope, s=(side, side))
    return (noise - noise.mean()) / noise.std()


def _litter(
    rng: np.random.Generator, side: int, palette: np.ndarray, largest: float = 0.3
) -> Tensor:
    count, corners = int(rng.uniform(300, 2500)), 12
    smallest = rng.uniform(0.004, 0.02)
    radii = side * rng.uniform(largest**-2, smallest**-2, count) ** -0.5
    radii[: count // 40] = side * largest * rng.uniform(0.3, 1, count // 40)
    stretch = np.exp(rng.uniform(0, rng.uniform(0.3, 2.2), (count, 1)))
    angles = np.linspace(0, 2 * math.pi, corners, endpoint=False)
    outlines = stretch * np.cos(angles) + 1j * np.sin(angles) / stretch**0.7
    outlines *= 1 + rng.uniform(0, 0.25) * rng.standard_normal((count, corners))
    headings = rng.normal(rng.uniform(0, math.pi), rng.uniform(0.2, 3), (count, 1))
    centres = side * (rng.random((count, 1)) + 1j * rng.random((count, 1)))
    outlines = centres + radii[:, None] * outlines * np.exp(1j * headings)
    brightness = np.exp(rng.normal(0, rng.uniform(0.05, 0.4), (count, 1)))
    colours = (255 * palette[rng.integers(len(palette), size=count)] * brightness).clip(0, 255)

    canvas = Image.new("RGB", (side, side), tuple((255 * palette[0]).astype(int)))
    pen = ImageDraw.Draw(canvas)
    points = outlines.view(np.float64).tolist()
    for outline, colour in zip(points, colours.astype(int).tolist(), strict=True):
        pen.polygon(outline, fill=tuple(colour))
    leaves = torch.from_numpy(np.array(canvas)).permute(2, 0, 1) / 255

    # Light from one side turns flat shapes into relief; the warp bends their straight edges.
    height = gaussian_blur(leaves.mean(0)[None, None], rng.uniform(1, 4))[0]
    leaves = leaves * torch.exp(rng.uniform(0, 3) * (height - height.roll((3, 2), (1, 2))))
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, side, side], align_corners=False)
    bend = torch.stack([_fractal(rng, side, rng.uniform(1.5, 2.5)) for _ in range(2)], dim=-1)
    leaves = F.grid_sample(
        leaves[None], grid + 0.03 * bend, padding_mode="reflection", align_corners=False
    )[0]
    coarse = gaussian_blur(leaves[None], rng.uniform(0.5, 4))[0]
    leaves = coarse + (leaves - coarse).mean(0)
    leaves = leaves.lerp(leaves.mean((1, 2), keepdim=True), rng.uniform(0, 0.8) ** 2)
    return leaves * torch.exp(rng.uniform(0.02, 0.4) * _fractal(rng, side, rng.uniform(0.3, 1.2)))


def _animal(rng: np.random.Generator, side: int) -> Tensor:
    """A tapering, curved body with thin limbs."""
    canvas = Image.new("L", (side, side))
    pen = ImageDraw.Draw(canvas)

    def stroke(start: complex, heading: float, length: float, widths: np.ndarray) -> np.ndarray:
        turns = heading + np.linspace(0, rng.normal(0, 0.8), len(widths))
        path = start + np.cumsum(np.exp(1j * turns)) * length / len(widths)
        for point, width in zip(path, widths, strict=True):
            pen.circle((point.real, point.imag), width, fill=255)
        return path

    length, heading = side * rng.uniform(0.3, 0.7), rng.uniform(0, 2 * math.pi)
    girth = length * rng.uniform(0.1, 0.28)
    tail = side * complex(*rng.uniform(0.4, 0.6, 2)) - length / 2 * np.exp(1j * heading)
    spine = stroke(tail, heading, length, girth * np.sin(np.linspace(0.15, 2.6, 60)) ** 1.5)
    for joint in rng.choice(spine[15:], rng.integers(0, 7)):
        outward = heading + rng.choice([-1, 1]) * rng.uniform(0.8, 2.2)
        stroke(joint, outward, length * rng.uniform(0.3, 0.6), girth * np.linspace(0.3, 0.08, 60))
    return torch.from_numpy(np.array(canvas))[None] / 255
