"""`camotta inspect`."""

from pathlib import Path

from camotta.cli import options
from camotta.cli.options import Args, Commands, command, host_of, model_of
from camotta.inspection import inspect


def _inspect(args: Args) -> bool:
    inspect(model_of(args), args.photo, host=host_of(args))
    return True


def register(commands: Commands) -> None:
    summary = "show what is detected about a model"
    add = command(commands, _inspect, summary, options.model_options, options.device_option)
    add("photo", type=Path)
