"""The options that several commands share, and the models and adapters that they describe."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from camotta.adapter import Adapter
from camotta.config import Config
from camotta.hosts.host import Host
from camotta.models.factories import build_model

Args = argparse.Namespace
type Commands = argparse._SubParsersAction[argparse.ArgumentParser]
AddArgument = Callable[..., argparse.Action]

# Under torchrun, only the first process speaks.
LEADS = os.environ.get("RANK", "0") == "0"


def command(
    commands: Commands,
    run: Callable[[Args], bool],
    summary: str,
    *shared: Callable[[AddArgument], None],
) -> AddArgument:
    """Adds the subcommand that is named as `run`, which returns whether all went well."""
    parser = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary)
    parser.set_defaults(run=run)
    for add_options in shared:
        add_options(parser.add_argument)
    return parser.add_argument


def device_option(add: AddArgument) -> None:
    add("--device", help="default: a GPU if there is one")


def seed_option(add: AddArgument) -> None:
    add("--seed", type=int)


def step_options(add: AddArgument) -> None:
    add("--iters", type=int, default=30, help="steps; 0 gives the bare model")
    add("--guide", type=Path, help="a folder with the guide's weights, if offline")
    add("--refiner", help="cod (the default; non-commercial), unrestricted, or a weights file")


def adapter_options(add: AddArgument) -> None:
    add("--adapter", type=Path, help="a file that fit or train wrote")
    add("--no-cache", action="store_true", help="neither read nor write the cache")


def model_options(add: AddArgument) -> None:
    add(
        "--model",
        help="MODULE:FACTORY or FILE.py:FACTORY, with any arguments as in 'net:Net(32, bn=False)'; "
        "or a saved SFNet's folder or hub id. Default: the shipped SFNet, which is for "
        "non-commercial research only",
    )
    add("--checkpoint", type=Path, help="weights to load into the model")
    add("--size", type=int, help="the side to which photos are resized")
    add("--mean", type=float, nargs=3, help="for pixels in [0, 1]")
    add("--std", type=float, nargs=3)
    add("--channels", choices=["rgb", "bgr"])
    add("--map", type=_index_or_key, help="index or key of the final map among the outputs")


def _index_or_key(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdigit() else text


def given(args: Args, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _device(name: str | None) -> torch.device:
    """Under torchrun, each process takes a GPU of its own unless one is named by its index."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name += f":{os.environ.get('LOCAL_RANK', 0)}"
    try:
        torch.empty(0, device=name)
    # A torch that was built without that kind of device asserts.
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"Cannot run on {name}; choose another --device. {cause}") from error
    return torch.device(name)


def placed(model: nn.Module, args: Args) -> nn.Module:
    """The model on the chosen device, which is named so that a fall to the CPU gets noticed."""
    model = model.to(device := _device(args.device))
    if LEADS:
        card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        print(f"Running on {device}{card}", file=sys.stderr)
    return model


def model_of(args: Args) -> nn.Module:
    return placed(build_model(args.model, args.checkpoint), args)


def host_of(args: Args, base: Host | None = None) -> Host:
    output = {} if args.map is None else {"output": args.map}
    return replace(base or Host(), **given(args, "size", "mean", "std", "channels"), **output)


def adapter_of(args: Args) -> Adapter:
    model = model_of(args)
    saved = Adapter.load(args.adapter, model) if args.adapter else None
    config = saved.config if saved else Config()
    config = replace(config, stretch=config.stretch or getattr(args, "stretch", False))
    config = replace(config, **given(args, "guide", "refiner"))
    seed = args.seed if args.seed is not None else saved.seed if saved else 0
    adapter = Adapter(
        model, host_of(args, saved.host if saved else None), config, seed, cache=not args.no_cache
    )
    if saved:
        adapter.fitted, adapter.learned = saved.fitted, saved.learned
    return adapter


def new_file(path: Path) -> Path:
    """Checked first, so that no long run ends with nowhere to write."""
    if path.exists():
        raise FileExistsError(f"{path} exists; delete it, or choose another --output.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


# What `adapter_of` reads, with the steps that the adapter is to take.
ADAPTING = (model_options, adapter_options, step_options, seed_option, device_option)
