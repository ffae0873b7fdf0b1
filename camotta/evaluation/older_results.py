"""Facts about scores that camotta 0.3.0 and earlier stored without recording them directly."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from camotta.evaluation.conditions import Order, describe_preprocessing
from camotta.evaluation.journal import Journal
from camotta.resuming import settings

CLEAN_ORDER_FIELD = "clean order"


def get_clean_order(directory: Path | None, journal: Journal) -> Order:
    """Return "after" if `directory` holds clean scores from when they were resized by default.

    Such a directory keeps that meaning of "clean", so that one condition name has one protocol.
    """
    if directory is None or not journal.lines:
        return "before"
    parts = settings.read_ledger(directory, "evaluate").parts
    if stored_order := parts.get("run", {}).get(CLEAN_ORDER_FIELD):
        return stored_order
    names = {condition for _, condition, _ in journal.lines}
    degradations = {parts.get(f"condition {name}", {}).get("name", name) for name in names}
    return "after" if "clean" in degradations else "before"


def read_guides(directory: Path | None) -> dict[str, str]:
    """Return each method's guide from `settings.json`, if `directory` has a readable one."""
    with suppress(OSError, ValueError):
        parts = settings.read_ledger(directory, "evaluate").parts if directory else {}
        # Without iterations, the configured guide was not used.
        if parts.get("run", {}).get("iters"):
            return {
                name.removeprefix("method "): part["guide"]
                for name, part in parts.items()
                if name.startswith("method ") and isinstance(part.get("guide"), str)
            }
    return {}


def infer_preprocessing(protocol: Mapping[str, Any], conditions: Iterable[str]) -> dict[str, str]:
    """Return `Report.preprocessing` from the protocol's text. 0.2.0 always resized first."""
    before_resizing = str(protocol.get("degraded before resizing", ""))
    return {
        name: describe_preprocessing(
            is_clean=name in ("clean", "clean before resizing"),
            before_resizing=bool(
                re.search(rf"(^|[,;] ){re.escape(name)}($|[,;] | for )", before_resizing)
            ),
        )
        for name in conditions
    }
