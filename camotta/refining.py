"""`refine`: TAG and PCC for a map from any detector, with no model at hand."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from camotta.adapter import Several, Single, check_count
from camotta.config import Config
from camotta.engine.graphs import Graphs, shared_graphs
from camotta.hosts import normalisation
from camotta.hosts.host import Host
from camotta.imaging import masks, photos, transparency
from camotta.imaging.diagnosis import judge, measure
from camotta.imaging.filters import resize
from camotta.imaging.memory import upload
from camotta.imaging.pictures import Picture
from camotta.imaging.probability_maps import load_logits
from camotta.imaging.restorer import Reconstructor
from camotta.imaging.summaries import summarise
from camotta.isolation.context import isolated
from camotta.refinement.refiner import describe_refiner, is_learned, refined
from camotta.refinement.types import Detected
from camotta.result import probabilities

# The size at which a photo is diagnosed and restored, as it would be for a usual detector.
_SIZE = (352, 352)
_LEAST_SIDE, _MOST_SIDE = 352, 2048


def refine(
    photo: Single | Several,
    mask: Single | Several,
    iters: int = 30,
    *,
    config: Config | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> Any:
    """Improve a detector's map of a photo, and return probabilities, (B, 1, H, W), at its size.

    Args:
        photo: Whatever `adapt` takes as an image. A list gives a list of masks.
        mask: The map for each photo, at any size: a path, a Pillow image, an array or a tensor. It
            holds probabilities, grey levels up to 255, zeros and ones, or logits.
        iters: The number of PCC's steps; 0 gives the map itself.
        config: The method's settings, as for `seed`. Those for a model have no effect.
        device: Where to work. The default is the device of the photo or map, or else the CPU.

    Example:
        >>> better = camotta.refine("frog.jpg", session.run(None, inputs)[0])
    """
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise TypeError(f"config must be a Config, not a {type(config).__name__}.")
    if not config.replay:
        raise ValueError("Config(replay=False) takes its steps on a model, and refine has none.")
    check_count("iters", iters, least=0)
    # This raises an error for missing weights, even if every mask is empty.
    describe_refiner(config)
    entries = photos.split(photo)
    maps = _split_maps(mask, len(entries))
    if device is None:
        held = (x.device for x in (entries[0], maps[0]) if isinstance(x, Tensor) and not x.is_cpu)
        device = next(held, "cpu")
    # This also gives "cuda" its index.
    device = torch.empty(0, device=device).device
    with isolated(device):
        results = [
            _refine(*pair, iters, config, seed, device) for pair in zip(entries, maps, strict=True)
        ]
    if isinstance(photo, list | tuple):
        return results
    return results[0] if len(results) == 1 else torch.cat(results)


def _refine(
    photo: photos.Photo, mask: Any, iters: int, config: Config, seed: int, device: torch.device
) -> Tensor:
    logits, (pixels, own, visibility) = upload(load_logits(mask), device), _open(photo, device)
    size = tuple(pixels.shape[-2:]) if own is None else own.size[::-1]
    masks.check_not_sideways((logits.shape[3], logits.shape[2]), (size[1], size[0]), "The map")
    if iters == 0:
        return transparency.fill_invisible_(probabilities(logits, size, config.stretch), visibility)
    graphs = shared_graphs(device, config.cuda_graphs)
    picture = (
        restore_picture(pixels, own, graphs) if config.restore else Picture(pixels, own, pixels)
    )
    working = [min(max(side, _LEAST_SIDE), _MOST_SIDE) for side in logits.shape[-2:]]
    logits = resize(logits, working)
    transparency.fill_invisible_(logits, visibility, transparency.BACKGROUND_LOGIT)
    (marked,) = summarise(logits)
    detected = Detected(picture, logits, marked, marked.share)
    better, _, kept = refined([detected], iters, config, seed)[0]
    # A detector's own outline is too hard to gain from the photo's edges.
    follows_edges = config.edges and not is_learned(config) and not picture.degraded and kept
    edges = picture if follows_edges else None
    return transparency.fill_invisible_(
        probabilities(better, size, config.stretch, edges), visibility
    )


def _open(
    photo: photos.Photo, device: torch.device
) -> tuple[Tensor, Image.Image | None, Image.Image | None]:
    """Return pixels in [0, 1], the photo that they were resized from, and its visibility mask."""
    if isinstance(photo, Tensor) and photo.is_floating_point():
        tensor, values = photos.check_model_input(photo.to(device), device)
        convention = normalisation.possible(values, Host())[0]
        return convention.undo(tensor.float()).clamp(0, 1), None, None
    own = photos.open_photo_with_alpha(photo)
    own, visibility = transparency.flatten_alpha(own), transparency.get_visibility(own)
    size = [min(side, most) for side, most in zip(own.size[::-1], _SIZE, strict=True)]
    pixels = photos.to_pixels(own, [max(side, photos.MIN_SIDE) for side in size], device)
    return pixels, own, visibility


def restore_picture(pixels: Tensor, own: Image.Image | None, graphs: Graphs) -> Picture:
    diagnosis = judge(graphs.call(measure, pixels), own)
    network = Reconstructor.shared(pixels.device)
    restored = diagnosis.toned
    if diagnosis.degraded:
        restored = network(network.filtered(restored, diagnosis.power))[0]
    return Picture.of(restored.clamp(0, 1), own, pixels, diagnosis)


def _split_maps(mask: Any, count: int) -> list[Any]:
    if isinstance(mask, list | tuple):
        maps = list(mask)
    else:
        maps = list(mask) if count > 1 and getattr(mask, "ndim", 0) > 2 else [mask]
    if len(maps) != count:
        raise ValueError(f"Got {count} photos and {len(maps)} maps; give one map for each photo.")
    return maps
