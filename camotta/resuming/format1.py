"""Results folders and checkpoints of format 1, which hold their settings as reprs."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from camotta.adapter import Adapter
from camotta.config import Config
from camotta.files import content, digest, stable_repr
from camotta.hosts import prompts
from camotta.hosts.host import Host
from camotta.isolation.replica import tensors
from camotta.resuming.descriptions import Description
from camotta.resuming.ledger import Ledger, Parts

_HOST_FIELDS = "size mean std channels forward output activation stages feature".split()  # noqa: SIM905
_HOST = re.compile(rf"Host\({', '.join(f'{name}=(.*?)' for name in _HOST_FIELDS)}\)(, .*)?")
_ADAPTER = re.compile(r"(Host\(.*), (Config\(.*\)), seed (-?\d+), weights (\w+)")
_REPORTS = {"report.csv": "\ufeffimage,condition,method,seconds,", "report.json": '{\n "protocol"'}


def _ledger(parts: Parts) -> Ledger:
    return Ledger(parts, {}, {"camotta": ["0.2.0 or earlier"], "torch": ["unrecorded"]})


def upgrade_folder(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The content of `settings.json` in format 2. Keys that someone added stay."""
    rest, ledgers = dict(stored), {}
    iters = rest.pop("iters")

    def take(prefix: str, part: str, field: str) -> Parts:
        keys = [key for key in rest if key.startswith(prefix)]
        return {part + key.removeprefix(prefix): {field: rest.pop(key)} for key in keys}

    if "model inputs" in rest:
        run = {"iters": iters, "old method": rest.pop("method")}
        run["old inputs"] = rest.pop("model inputs")
        ledgers["predict"] = _ledger({"run": run} | take("source of ", "mask ", "photo"))
    if "model and host" in rest or not ledgers:
        run = {"iters": iters, "old model": rest.pop("model and host"), "size": rest.pop("size")}
        run |= {key: rest.pop(key) for key in ("seed", "metrics", "prompted") if key in rest}
        run["model class"], _ = rest.pop("model"), rest.pop("steps")
        methods, pairs = take("method ", "method ", "old method"), take("file ", "file ", "content")
        ledger = ledgers["evaluate"] = _ledger({"run": run} | methods | pairs)
        for name, start in _REPORTS.items():
            if (folder / name).is_file() and (folder / name).read_bytes().startswith(
                start.encode()
            ):
                ledger.files[name] = [content(folder / name)]
    return rest | {command: vars(ledger) for command, ledger in ledgers.items()}


def upgrade_checkpoint(settings: Mapping[str, Any]) -> Ledger:
    names = {"model": "model layout", "HCL": "old hcl", "host": "old host", "data": "old data"}
    return _ledger({"run": {names.get(key, key): value for key, value in settings.items()}})


def method_checks(method: Any, inputs: Mapping[str, Any] | None = None) -> Description:
    return {
        "old method": partial(_other_method, method),
        "old inputs": lambda stored: _other("model input", stored, prompts.identity(inputs)),
    }


def model_checks(bare: Adapter) -> Description:
    return {"old model": partial(_other_method, bare, with_config=False)}


def training_checks(
    hcl: Config | None, host: Host, entries: Sequence[Any], inputs: Mapping[str, Any]
) -> Description:
    def other_data(stored: str) -> str | None:
        listed = entries if isinstance(entries, list | tuple) else ()
        paths = [Path(x) for entry in listed for x in entry if isinstance(x, str | os.PathLike)]
        sizes = ascii([(path.name, path.stat().st_size) for path in paths])
        return _other("data", stored, digest([sizes.encode(), prompts.identity(inputs).encode()]))

    checks = {"old hcl": partial(_other_config, hcl), "old host": partial(_other_host, host)}
    return checks | {"old data": other_data}


def _other(name: str, stored: str, value: str) -> str | None:
    return None if stored == value else f"{name}: {stored}, not {value}"


def _other_method(method: Any, stored: str, with_config: bool = True) -> str | None:
    found = _ADAPTER.fullmatch(str(stored))
    if not found or not isinstance(method, Adapter):
        return _other("method", stored, stable_repr(getattr(method, "_method", None) or method))
    if with_config and method._method is not None:
        return f"method: HCL, not {type(method.method).__name__}"
    host, config, seed, weights = found.groups()
    offsets = method.fitted.offsets.values() if method.fitted else ()
    return (
        _other_host(method.host, host)
        or (_other_config(method.config, config) if with_config else None)
        or _other("seed", seed, str(method.seed))
        or _other("model or fit", weights, digest([*tensors(method.model), *offsets]))
    )


def _other_host(host: Host, stored: str) -> str | None:
    if not (found := _HOST.fullmatch(str(stored))):
        return f"host: {stored}"
    *texts, extras = found.groups("")
    for name, text in zip(_HOST_FIELDS, texts, strict=True):
        if difference := _other(f"host.{name}", text, stable_repr(getattr(host, name))):
            return difference
    own = f", {host.prompts}, {prompts.identity(dict(host.inputs))}"
    return _other("host.prompts or host.inputs", extras, own * bool(host.prompts or host.inputs))


def _other_config(config: Config | None, stored: str) -> str | None:
    if config is None or stored == "None":
        return _other("hcl", stored, repr(config))
    for name, text in re.findall(r"(\w+)=([^,)]+)", str(stored)):
        own = repr(getattr(config, name)) if hasattr(config, name) else text
        # 1 and 1.0 are one setting.
        if own.removesuffix(".0") != text.removesuffix(".0"):
            return _other(f"config.{name}", text, own)
    return None
