"""The recipe for `camotta/weights/hrr.safetensors`.

    python recipes/pretrain_hrr.py OUTPUT_FOLDER

It goes on from the first HRR, on generated scenes. The spectrum reader stays as it is;
the U-Net learns from pixels, spectra and pretrained networks' features. An interrupted run resumes.
"""

import argparse
import math
import random
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import save_file
from torch import Generator, Tensor, nn
from tqdm import trange

from camotta.config import Config
from camotta.hcl.reconstruction import reconstruct_masked, reconstruction_loss
from camotta.hosts.normalisation import IMAGENET
from camotta.imaging import corruptions, faults
from camotta.imaging.filters import convolve, gaussian_blur, offsets, resize, thumbnail
from camotta.imaging.photos import to_bytes
from camotta.imaging.restorer import FIRST, Reconstructor, RestorerInput, shipped
from camotta.imaging.scenes import scene
from camotta.imaging.spectrum import WINDOW, apply_gain, power_spectrum
from camotta.imaging.tone import repair_tone
from camotta.losses.frequency import spectral_loss
from camotta.losses.spectral import Weighting

SIZE, CROP, IMAGES, CROPS_EACH = 224, 96, 4, 2


def log_uniform(low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def clean_image(pool: Tensor) -> Tensor:
    """A part of four scenes."""
    scenes = pool[random.sample(range(len(pool)), 4)]
    four = rearrange(scenes, "(y x) c h w -> 1 c (y h) (x w)", y=2)
    # Shrinking gives the fine texture of a real photo, which HRR must not take for noise.
    part = random.choice([320, 448])
    side = random.choice([SIZE, SIZE, 320])
    image = resize(four[..., :part, :part] / 255, (side, side))
    image = image + random.uniform(0.3, 2.2) * (image - gaussian_blur(image, 0.8))
    image = image.rot90(random.randrange(4), (2, 3)).flip(random.choice([2, 3]))
    if random.random() < 0.3:
        image = image[:, torch.randperm(3)]
    grey = image.mean(1, keepdim=True)
    colour = gaussian_blur(image - grey, random.uniform(0.1, 1.2)) * (1 - random.random() ** 3)
    # Sound photos have usually been resized and compressed, and must still pass as clean.
    image = grey + colour
    if random.random() < 0.35:
        image = corruptions.jpeg(image, random.uniform(60, 98), Generator())
    return repair_tone(image.clamp(0, 1))


def random_kernel() -> Tensor:
    """A bell of any width; half of them are also stretched, peaked or flat-topped."""
    wide = narrow = random.uniform(0.6, 4.2) if random.random() < 0.85 else random.uniform(4, 7)
    shape = 2.0
    if random.random() < 0.5:
        narrow = wide if random.random() < 0.5 else log_uniform(0.3, wide)
        shape = log_uniform(1.5, 10)
        wide *= (shape / 2) ** 0.25
        narrow *= (shape / 2) ** 0.25
    angle = random.uniform(0, math.pi)
    y, x = offsets(min(4 * wide, WINDOW // 2 - 1))
    along = (x * math.cos(angle) + y * math.sin(angle)) / wide
    across = (y * math.cos(angle) - x * math.sin(angle)) / narrow
    kernel = torch.exp(-(((along**2 + across**2) / 2) ** (shape / 2)))
    return kernel / kernel.sum()


def add_noise(image: Tensor, sigma: float, generator: Generator) -> Tensor:
    kind = random.random()
    if kind < 0.65:
        return corruptions.noise(image, sigma, generator)
    if kind < 0.8:
        return corruptions.shot(image, 0.45 / sigma**2, generator)
    if kind < 0.9:
        return corruptions.impulse(image, min(3 * sigma**2, 0.3), generator)
    # Grey grain cannot be told from texture, so the correlated kind is coloured too.
    grain = corruptions.normal(image, generator)
    grain = gaussian_blur(grain, random.uniform(0.2, 0.8))
    return image + 0.6 * sigma * grain / grain.std()


def corrupted(clean: Tensor, generator: Generator) -> Tensor:
    kind = random.choices(["noise", "blur", "both", "jpeg"], [42, 38, 16, 4])[0]
    image = convolve(clean, random_kernel()) if kind in ("blur", "both") else clean
    if kind == "noise":
        image = add_noise(image, random.uniform(0.14, 0.63) ** 2, generator)
    if kind == "both":
        image = add_noise(image, log_uniform(0.003, 0.2), generator)
    if kind == "jpeg":
        image = corruptions.jpeg(image, log_uniform(5, 25), generator)
    elif random.random() < 0.15:
        image = corruptions.jpeg(image, random.uniform(30, 95), generator)
    # A faint image that is stretched back has fewer grey levels.
    squeeze = log_uniform(0.08, 1) if random.random() < 0.12 else 1
    return corruptions.quantise(image.clamp(0, 1) * squeeze) / squeeze


def in_tone_of(seen: Tensor, clean: Tensor) -> Tensor:
    """The clean image's detail in the colours and light of the one seen, which HRR cannot know."""

    def coarse(image: Tensor) -> Tensor:
        return resize(gaussian_blur(thumbnail(image, 32), 2.5), image.shape[-2:])

    light, detail = coarse(seen), clean - coarse(clean)
    x, y = (thumbnail(part, 40).flatten(2)[0] for part in (detail, seen - light))
    # A scene's channels are nearly alike, so the colour matrix leans towards a plain gain.
    ridge = 0.002 * x.square().sum() * torch.eye(3)
    mixing = torch.linalg.solve(x @ x.T + ridge, x @ y.T + ridge * y.std() / x.std())
    return (light + torch.einsum("bchw,cd->bdhw", detail, mixing)).clamp(0, 1)


def example(pool: Tensor, generator: Generator, sound: float) -> tuple[Tensor, Tensor]:
    """An image after tone repair, and its target. A `sound` share of them has no fault."""
    clean = clean_image(pool)
    if random.random() < sound:
        return clean, clean
    if random.random() < 0.33:
        kind, spoiled = "corrupted", corrupted(clean, generator)
    else:
        kind = random.choice([*faults.CAMERA, "shake", "shake", "unfocused"])
        spoiled = faults.by_camera(kind, clean, generator)
    seen = repair_tone(spoiled)
    if kind == "corrupted":
        # Where tone repair fired, the target gets the same tone.
        centred = clean - spoiled.mean((2, 3), keepdim=True)
        return seen, centred * seen.std() / spoiled.std() + seen.mean((2, 3), keepdim=True)
    return seen, in_tone_of(seen, clean) if (
        thumbnail(seen, 4) - thumbnail(clean, 4)
    ).abs().max() > 0.03 else clean


def crops(
    network: Reconstructor, pool: Tensor, generator: Generator
) -> tuple[RestorerInput, Tensor]:
    """Degrade and examine whole images, as at test time, then cut out random squares."""
    cuts, severities = [], []
    for _ in range(IMAGES):
        seen, target = example(pool, generator, sound=0.12)
        gain, severity = network.reader(power_spectrum(seen))
        stack = torch.cat([seen, apply_gain(seen, gain), target], dim=1)
        corners = [random.choices(range(seen.shape[2] - CROP + 1), k=2) for _ in range(CROPS_EACH)]
        cuts += [stack[..., y : y + CROP, x : x + CROP] for y, x in corners]
        severities += [severity] * CROPS_EACH
    toned, filtered, clean = torch.cat(cuts).chunk(3, dim=1)
    return RestorerInput(toned, filtered, torch.cat(severities)), clean


def scene_pool(count: int, folder: Path) -> Tensor:
    if not (path := folder / "scenes.checkpoint").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(torch.stack([to_bytes(scene(SIZE, i)[0]) for i in trange(count)]), path)
    return torch.load(path)


def load_critics() -> nn.ModuleList:
    """The early stages of a ViT and a ResNet, with weights that no detector in the results has."""
    options = {"pretrained": True, "features_only": True}
    vit = timm.create_model(
        "vit_small_patch16_224.dino", img_size=CROP, out_indices=(1, 3), **options
    )
    resnet = timm.create_model("resnet34.a1_in1k", out_indices=(1, 2), **options)
    return nn.ModuleList([vit, resnet]).eval().requires_grad_(False)


def feature_distance(critics: nn.ModuleList, restored: Tensor, clean: Tensor) -> Tensor:
    """The pixel losses alone give a smooth, painted look that detectors have never seen."""
    cosines = []
    for critic in critics:
        for ours, theirs in zip(
            critic(IMAGENET.apply(restored)), critic(IMAGENET.apply(clean)), strict=True
        ):
            centre = theirs.mean((2, 3), keepdim=True)
            cosines.append(F.cosine_similarity(ours - centre, theirs - centre).mean((1, 2)))
    return (1.01 - torch.stack(cosines)).sqrt().mean()


def train_unet(
    network: Reconstructor, pool: Tensor, steps: int, checkpoint: Path, critics: nn.ModuleList
) -> None:
    parameters = [p for p in network.parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 5e-4, steps, pct_start=0.03, cycle_momentum=False
    )
    parts = {"network": network, "optimiser": optimiser, "schedule": schedule}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    config, generator = Config(), Generator().manual_seed(schedule.last_epoch)
    random.seed(schedule.last_epoch)
    for step in trange(schedule.last_epoch, steps, desc="U-Net"):
        inputs, clean = crops(network, pool, generator)
        # Square roots keep the worst degradations from drowning out the mild ones.
        restored = network(inputs)[0]
        loss = (spectral_loss(restored, clean, Weighting(pixel=1.0)).mean(1) + 1e-4).sqrt().mean()
        loss = loss + 1.5 * feature_distance(critics, restored, clean)
        if step % 3 == 0:
            first = RestorerInput(*(part[:1] for part in inputs))
            views = reconstruct_masked(network, first, config, generator)[0]
            loss = loss + 0.1 * reconstruction_loss(views, clean[:1], config).sqrt()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimiser.step()
        schedule.step()
        if step % 100 == 99:
            partial = checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder")
    parser.add_argument("--scenes", type=int, default=500)
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    pool = scene_pool(args.scenes, args.output)
    network = Reconstructor.pretrained(FIRST).to(memory_format=torch.channels_last)
    train_unet(network, pool, args.steps, args.output / "hrr.checkpoint", load_critics())
    # On real photos, the mean of the weights before and after does better than either.
    first = shipped(FIRST)
    mean = {k: ((x + first[k]) / 2).half().contiguous() for k, x in network.state_dict().items()}
    save_file(mean, args.output / "hrr.safetensors")


if __name__ == "__main__":
    main()
