"""The learned refiner's weights file: safetensors, with a format version in its header."""

import functools
from importlib.resources import files
from pathlib import Path

import torch

from camotta.config import COD_REFINER, UNRESTRICTED_REFINER
from camotta.files import File, digest, read_tensors, write_tensors
from camotta.refinement.network import RefinerNetwork

FORMAT_VERSION = 1
_WRITER = "recipes/train_refiner.py"
_SHIPPED_PATH = Path(str(files("camotta") / "weights" / "refiner-cod.safetensors"))


def save_network(network: RefinerNetwork, path: File) -> None:
    """Write the weights in float16, which halves the file and changes no metric."""
    tensors = {
        name: tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in network.state_dict().items()
    }
    write_tensors(path, tensors, {"format_version": FORMAT_VERSION, "refiner": True})


def load_network(source: str, device: torch.device) -> RefinerNetwork:
    """The frozen network that `Config.refiner` names. All callers share it."""
    return _read_network(*_identify_file(source), device)


def describe_weights(source: str) -> str:
    """A name that changes with the content of the file, and not with its path."""
    return (
        f"{COD_REFINER if source == COD_REFINER else 'file'} {_hash_file(*_identify_file(source))}"
    )


def _identify_file(source: str) -> tuple[Path, int]:
    """The path and the modification time, so that a file that was rewritten is read again."""
    path = _SHIPPED_PATH if source == COD_REFINER else Path(source).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(
            f"Config(refiner=) must be {COD_REFINER!r}, {UNRESTRICTED_REFINER!r} or a file that "
            f"{_WRITER} wrote; got {source!r}, and there is no file {path}."
        )
    return path, path.stat().st_mtime_ns


@functools.lru_cache(maxsize=8)
def _hash_file(path: Path, _modification_time: int) -> str:
    tensors, _ = read_tensors(path, _WRITER, FORMAT_VERSION, needs="refiner")
    return digest(tensor for _, tensor in sorted(tensors.items()))


@functools.lru_cache(maxsize=8)
def _read_network(path: Path, _modification_time: int, device: torch.device) -> RefinerNetwork:
    tensors, _ = read_tensors(path, _WRITER, FORMAT_VERSION, needs="refiner")
    # On the meta device, the layers' initialization consumes none of the caller's random numbers.
    with torch.device("meta"):
        network = RefinerNetwork()
    try:
        network.to_empty(device=device).load_state_dict(tensors)
    except RuntimeError as error:
        raise ValueError(f"{path} does not hold the weights of a refiner: {error}") from error
    network.to(memory_format=torch.channels_last)
    return network.eval().requires_grad_(False)
