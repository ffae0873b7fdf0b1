"""The text whose digest names a stored optimization run. It is part of the adapter file format."""

from dataclasses import fields

from camotta.config import Config
from camotta.files import stable_repr
from camotta.hosts.host import Host

# `Config` fields that act only after the optimizer steps, with the constant that represents each.
_CONSTANT_FIELDS = {
    "flip": True,
    "zoom": True,
    "blend": 0.4,
    "guide": "timm/vit_small_patch14_reg4_dinov2.lvd142m",
    "edges": True,
    "prototype_rate": 0.1,
    "stretch": False,
}
# The same for fields that were added after 0.3.0, whose files must keep their run names.
_OMITTED_FIELDS = ("refiner",)


def format_run_settings(
    host: Host, config: Config, seed: int, fit_digest: str | None, method_description: str
) -> str:
    """Return a text that changes with every setting on which the optimizer steps depend."""
    arguments = ", ".join(
        f"{field.name}={_CONSTANT_FIELDS.get(field.name, getattr(config, field.name))!r}"
        for field in fields(config)
        if field.repr and field.name not in _OMITTED_FIELDS
    )
    parts = [stable_repr(host), repr(host.prompts), f"{type(config).__qualname__}({arguments})"]
    parts += map(repr, (seed, fit_digest, method_description))
    return f"[{', '.join(parts)}]"
