"""Bring a map to the photo's size, with its outline drawn along the photo's edges."""

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from camotta.imaging.filters import box_blur, resize
from camotta.imaging.memory import strips
from camotta.imaging.photos import to_tensor
from camotta.imaging.pictures import Picture

_GRID, _RADIUS, _RIDGE = 144, 4, 1e-4
# Beyond this a logit says no more about where the outline is.
_SURE = 8


def along_edges(logits: Tensor, picture: Picture) -> Tensor:
    """(1, 1, h, w) logits at the picture's resolution.

    As in the guided filter (He et al., ECCV 2010), the logits are regressed on colour in each
    neighbourhood. Only the photo's detail goes through that fit, and is added to them. So unlike
    that filter, this blurs nothing where the photo has no edge.
    """
    grid = [min(side, _GRID) for side in picture.size]
    colours = resize(picture.pixels if picture.shrunk is None else picture.shrunk, grid)
    slopes = _slopes(colours, resize(logits.clamp(-_SURE, _SURE), grid))
    # An empty map has no outline to draw, and detail could lift it over the threshold.
    slopes = slopes * (logits.max() > 0)
    offset = (slopes * box_blur(colours, _RADIUS)).sum(1, keepdim=True)

    (height, width), full = picture.resolution, resize(logits, picture.resolution)
    wide = resize(torch.cat([slopes, offset], dim=1), (grid[0], width))
    identity = torch.eye(grid[0], device=wide.device)
    # Row weights for bilinear resizing, so that each strip can be made by itself.
    taller = F.interpolate(identity[None], height, mode="linear")[0].T
    for rows in strips(picture.resolution):
        if picture.photo is None:
            own = picture.pixels[..., rows, :]
        else:
            own = to_tensor(picture.photo.crop((0, rows.start, width, rows.stop)), wide.device)
        near = slice(max(rows.start * grid[0] // height - 1, 0), rows.stop * grid[0] // height + 2)
        slope, level = (taller[rows, near] @ wide[..., near, :]).split(3, dim=1)
        full[..., rows, :] += slope.mul_(own).sum(1, keepdim=True).sub_(level)
    return full


def _slopes(colours: Tensor, logits: Tensor) -> Tensor:
    """How the logits change with each colour channel, in the neighbourhood of each pixel."""

    def products(maps: Tensor) -> Tensor:
        return einsum(maps[:, :3], maps, "b i h w, b j h w -> b i j h w").flatten(1, 2)

    both = torch.cat([colours, logits], dim=1)
    covariance = box_blur(products(both), _RADIUS) - products(box_blur(both, _RADIUS))
    covariance = rearrange(covariance, "b (i j) h w -> b h w i j", i=3)
    ridge = _RIDGE * torch.eye(3, device=colours.device)
    slopes = torch.linalg.solve_ex(covariance[..., :3] + ridge, covariance[..., 3]).result
    return box_blur(slopes.movedim(-1, 1), _RADIUS)
