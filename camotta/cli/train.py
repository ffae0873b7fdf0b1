"""`camotta fit` and `camotta train`."""

import json
from pathlib import Path

import torch

from camotta.cli import options
from camotta.cli.options import LEADS, Args, Commands, command, given
from camotta.config import Config
from camotta.models.sfnet import SFNet
from camotta.training.recipe import Recipe
from camotta.training.run import train


def _fit(args: Args) -> bool:
    output = options.new_file(args.output)
    options.adapter_of(args).fit(args.images, args.masks, args.steps).save(output)
    print(f"Saved {output}")
    return True


def _train(args: Args) -> bool:
    recipe, seed = Recipe(**given(args, "epochs", "batch_size", "learning_rate")), args.seed or 0
    torch.manual_seed(seed)
    if args.model or args.checkpoint:
        model = options.model_of(args)
    else:
        model = options.placed(SFNet(args.backbone, pretrained=True), args)
    training = train(
        model,
        args.data,
        args.output,
        recipe=recipe,
        hcl=Config.paper() if args.hcl else None,
        validation=args.validation,
        seed=seed,
        host=options.host_of(args),
        replace_weights=args.replace_weights,
    )
    if LEADS:
        print(f"{json.dumps(training.history[-1])}\nSaved in {args.output}")
    return not training.failures


def register(commands: Commands) -> None:
    shared = (options.model_options, options.seed_option, options.device_option)
    summary = "learn from clean photos, and save an adapter"
    add = command(commands, _fit, summary, *shared, options.adapter_options)
    add("images", type=Path, help="a folder")
    add("--masks", type=Path, help="a folder of true masks")
    add("--steps", type=int, default=1200)
    add("-o", "--output", type=Path, required=True, help="a new safetensors file")

    add = command(commands, _train, "train --model, or else a new SFNet", *shared)
    add("data", type=Path, help="a folder holding Imgs and GT")
    add("-o", "--output", type=Path, required=True, help="a folder; a run resumes from it")
    add("--backbone", default="pvt_v2_b2", help="a timm name, for a new SFNet")
    add("--validation", type=Path, help="a folder holding Imgs and GT")
    add("--epochs", type=int)
    add("--batch-size", type=int)
    add("--learning-rate", type=float)
    add("--hcl", action="store_true", help="train jointly with HCL, as published")
    add("--replace-weights", action="store_true", help="resume, though the run began from others")
