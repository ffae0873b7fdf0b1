"""`camotta demo`: spoil a picture, adapt the shipped SFNet to it, and draw what happened."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from camotta.adapter import Adapter
from camotta.evaluation.scores import score
from camotta.files import write_atomically
from camotta.hosts.preparation import declared_size
from camotta.imaging import masks, photos
from camotta.imaging.degradations import Degradation
from camotta.imaging.scenes import scene
from camotta.result import as_saved

# An illustration, not a sample: the model finds this scene's animal, and loses it under noise.
_SCENE = 5003
_CAPTION_HEIGHT = 32


def demo(
    adapter: Adapter,
    photo: Path | None,
    mask: Path | None,
    condition: str,
    iters: int,
    output: Path,
) -> dict[str, float]:
    """Save the figure. Returns the S-measure before and after, if there is a true mask."""
    size = declared_size(adapter.model, adapter.host)
    assert size is not None
    truth: Image.Image | None
    if photo is None:
        clean, animal = (each[None] for each in scene(size[0], _SCENE))
        truth = masks.open_mask(animal)
    else:
        picture, truth = masks.open_pair(photo, mask) if mask else (photos.open_photo(photo), None)
        clean = photos.to_pixels(picture, size)
    result = adapter.run(photos.to_bytes(Degradation(condition)(clean)[0]), iters)

    panels, scores = {f"image ({condition})": result.image, "restored": result.reconstruction}, {}
    for name, predicted in (("before", result.before), ("after", result.mask)):
        if truth is not None:
            saved = as_saved(predicted, truth.size[::-1])
            scores[name] = score(saved, np.asarray(truth), ["s_measure"])["s_measure"]
        panels[f"{name}: S-measure {scores[name]:.3f}" if scores else name] = predicted
    if truth is not None:
        panels["true mask"] = photos.to_pixels(truth, size)
    write_atomically(output, _figure(panels))
    return scores


def _figure(panels: dict[str, Tensor]) -> bytes:
    """Drawn with Pillow, because matplotlib is an extra."""
    row = torch.cat([panel[0].cpu().expand(3, -1, -1) for panel in panels.values()], dim=-1)
    picture = Image.fromarray(photos.to_bytes(row.clamp(0, 1)).movedim(0, -1).numpy())
    figure = Image.new("RGB", (picture.width, picture.height + _CAPTION_HEIGHT), "white")
    figure.paste(picture, (0, _CAPTION_HEIGHT))
    for index, caption in enumerate(panels):
        place = (index + 0.5) * picture.width / len(panels), _CAPTION_HEIGHT / 2
        ImageDraw.Draw(figure).text(place, caption, "black", anchor="mm", font_size=20)
    encoded = io.BytesIO()
    figure.save(encoded, "PNG")
    return encoded.getvalue()
