"""Learn a model's wiring from one pass: its final map, encoder stages and last feature."""

import difflib
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from camotta.hosts import outputs
from camotta.hosts.activation import find_activation
from camotta.hosts.gradients import uncut
from camotta.hosts.host import Host, HostError
from camotta.hosts.wiring import Tap, Wiring, call, check_inputs, first_tensor

_MOST_STAGES = 4
# Anything narrower is an image or a stack of predictions.
_FEWEST_CHANNELS = 4
_MOST_CLASS_TOKENS = 5
_MOST_KEPT_BYTES = 3 * 2**30


class _Sighting(NamedTuple):
    """A tensor that entered or left a module, and the bytes kept for a backward pass till then.

    `call_index` counts the module's earlier calls. `node_numbers` holds the sequence numbers of the
    autograd nodes that this call created.
    """

    name: str
    entering: bool
    shape: torch.Size
    node: Node | None
    kept: int
    call_index: int
    node_numbers: range = range(0)


def probe(
    model: nn.Module, host: Host, image: Tensor, inputs: Mapping[str, Any]
) -> tuple[Wiring, Tensor]:
    """Call `model`, which must be a private copy, on one image: its wiring, and its logits."""
    check_inputs(model, host, inputs)
    output, sightings, in_place = _watch(model, host, image, inputs, cut=False)
    path = outputs.find_map(output, host)
    if cut := not outputs.follow(output, path).requires_grad:
        with suppress(RuntimeError):  # As from `.numpy()`, which no gradient can pass.
            output, sightings, in_place = _watch(model, host, image, inputs, cut=True)
    final = outputs.follow(output, path)
    if not final.requires_grad:
        raise HostError(
            "The model's mask carries no gradient, so nothing can adapt: its forward thresholds, "
            "or leaves torch. Pass host=Host(forward=...) that returns the logits with their graph."
        )
    if not final.isfinite().all():
        raise HostError("The model returns NaN or infinity for a sound image. Check its weights.")

    upstream = _ancestors([final.grad_fn])
    live = [s for s in sightings if s.node in upstream and len(s.shape) in (3, 4)]
    modules = dict(model.named_modules())
    maps = [(s, _tap(s, modules[s.name])) for s in live if s.shape[0] == 1]
    maps = [(s, tap) for s, tap in maps if _is_feature(s, tap)]
    leaving = {s.name: (s, tap) for s, tap in maps if not s.entering}

    def named(name: str, keyword: str) -> tuple[_Sighting, Tap]:
        if name not in leaving:
            close = difflib.get_close_matches(name, leaving, cutoff=0)
            raise HostError(
                f"Host({keyword}=) names {name!r}, but no such submodule yields a feature map "
                f"that reaches the mask. The nearest that do: {', '.join(close) or 'none'}."
            )
        return leaving[name]

    if host.stages is None:
        stages = _find_stages(modules, list(leaving.values()))
    else:
        stages = [named(name, "stages")[1] for name in host.stages]
    if host.feature is None:
        feature = _find_last_feature(_exclude_side_heads(maps, upstream, sightings), image)
        legacy_feature = _find_last_feature(maps, image)
    elif not (feature := _as_feature(*named(host.feature, "feature"), image)):
        raise HostError(f"Host(feature=) names {host.feature!r}, whose tokens form no grid.")
    else:
        legacy_feature = feature
    activation, white = find_activation(
        final, host.activation, lambda: outputs.follow(call(model, host, image, inputs), path)
    )
    staged = {tap.name for tap in stages}
    encoder = _ancestors([s.node for s in live if s.name in staged and not s.entering])
    holders = {
        s.name for s in sightings if staged and all(n.startswith(f"{s.name}.") for n in staged)
    }
    wiring = Wiring(
        path=path,
        activation=activation,
        stages=tuple(stages),
        feature=feature,
        legacy_feature=legacy_feature,
        used=frozenset(s.name for s in sightings if s.node in upstream and not s.entering),
        encoder=frozenset(s.name for s in sightings if s.node in encoder and not s.entering),
        encoder_module=min(holders, key=len, default=None),
        heavy=_find_heavy(sightings, [*stages, *filter(None, [feature, legacy_feature])], in_place),
        white=white,
        cut=cut,
        is_flat_graph=not maps
        and any(isinstance(m, torch.fx.GraphModule) for m in modules.values()),
    )
    return wiring, wiring.logits(output).detach()


def _watch(
    model: nn.Module, host: Host, image: Tensor, inputs: Mapping[str, Any], cut: bool
) -> tuple[Any, list[_Sighting], set[str]]:
    """The output, all that entered or left a module, and those that wrote to their input."""
    kept, versions, in_place = 0, {}, set()
    log: list[_Sighting] = []
    call_counts: Counter[str] = Counter()
    # For each call under way: the length of `log`, and autograd's sequence number, at its start.
    open_calls: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def record(name: str, entering: bool, _: nn.Module, args: Any, output: Any = None) -> None:
        given = first_tensor(args)
        if given is not None and given.is_inference():
            given = None
        if given is not None and entering:
            versions[name] = given._version
        elif given is not None and versions.get(name) != given._version:
            in_place.add(name)
        node_number, node_numbers = torch.autograd._get_sequence_nr(), range(0)
        if entering:
            open_calls[name].append((len(log), node_number))
        else:
            index, first_number = open_calls[name].pop()
            node_numbers = range(first_number, node_number)
            if index < len(log) and log[index].name == name:
                log[index] = log[index]._replace(node_numbers=node_numbers)
        if (tensor := given if entering else first_tensor(output)) is not None:
            details = tensor.shape, tensor.grad_fn, kept, call_counts[name], node_numbers
            log.append(_Sighting(name, entering, *details))
        call_counts[name] += not entering

    def count(tensor: Tensor) -> None:
        """Only the graph's shape matters, so no activation is really kept."""
        nonlocal kept
        kept += tensor.numel() * tensor.element_size() * tensor.requires_grad

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(record, name, True)))
            stack.enter_context(module.register_forward_hook(partial(record, name, False)))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda x: x))
        stack.enter_context(torch.enable_grad())
        image = image.detach().requires_grad_()
        with uncut(cut):
            return call(model, host, image, inputs), log, in_place


def _find_heavy(
    sightings: Sequence[_Sighting], taps: Sequence[Tap], in_place: set[str]
) -> tuple[str, ...]:
    """The outermost blocks worth running twice. None may hold a tap, whose hook is gone by then."""
    total = sightings[-1].kept if sightings else 0
    if total <= _MOST_KEPT_BYTES:
        return ()
    at_entry: dict[str, int] = {}
    keeps: dict[str, int] = {}
    for s in sightings:
        if s.entering:
            at_entry[s.name] = s.kept
        elif s.name in at_entry:
            keeps[s.name] = max(keeps.get(s.name, 0), s.kept - at_entry[s.name])
    blocks = [
        name
        for name, size in keeps.items()
        if name and name not in in_place and total / 500 < size < total / 3
        if not any(tap.name.startswith(f"{name}.") for tap in taps)
    ]
    return tuple(name for name in blocks if not any(name.startswith(f"{b}.") for b in blocks))


def _ancestors(roots: Sequence[Node | None]) -> set[Node]:
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return found


def _tap(sighting: _Sighting, module: nn.Module) -> Tap:
    """Decide which axis holds the channels: the one whose size the module's weights share."""
    shape = sighting.shape
    widths = {size for parameter in module.parameters() for size in parameter.shape[:2]}
    if len(shape) == 3:
        last = shape[2] in widths or shape[1] not in widths
    elif isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.GroupNorm):
        last = False
    elif (shape[1] in widths) != (shape[3] in widths):
        last = shape[3] in widths
    else:
        last = shape[1] == shape[2] != shape[3]
    return Tap(sighting.name, sighting.entering, last, shape[-1 if last else 1])


def _exclude_side_heads(
    maps: Sequence[tuple[_Sighting, Tap]], upstream: set[Node], sightings: Sequence[_Sighting]
) -> list[tuple[_Sighting, Tap]]:
    """Drop the tensors of calls that computed nothing in `upstream`, the final map's graph.

    Such a call's input is kept if it is newer than all others, as a functional head's may be.
    """
    upstream_numbers = sorted(node._sequence_nr() for node in upstream)
    last_call_indices = {sighting.name: sighting.call_index for sighting in sightings}

    def contributes(sighting: _Sighting) -> bool:
        numbers = sighting.node_numbers
        return bisect_left(upstream_numbers, numbers.start) < bisect_left(
            upstream_numbers, numbers.stop
        )

    def get_node_number(sighting: _Sighting) -> int:
        return sighting.node._sequence_nr() if sighting.node else -1

    newest_number = max((get_node_number(s) for s, _ in maps if contributes(s)), default=-1)
    return [
        # The final head may be called again, on a side output's feature.
        (
            s,
            tap._replace(call_index=s.call_index)
            if s.call_index < last_call_indices[s.name]
            else tap,
        )
        for s, tap in maps
        if contributes(s) or get_node_number(s) > newest_number
    ]


def _find_last_feature(maps: Sequence[tuple[_Sighting, Tap]], image: Tensor) -> Tap | None:
    """Return the last map, or else the last tokens that form a grid."""
    candidates = sorted(maps, key=lambda candidate: len(candidate[0].shape))[::-1]
    return next(filter(None, (_as_feature(*candidate, image) for candidate in candidates)), None)


def _as_feature(sighting: _Sighting, tap: Tap, image: Tensor) -> Tap | None:
    """Tokens will do if, after a few class tokens, there is one for each patch of the image."""
    if len(sighting.shape) == 4:
        return tap
    count, (height, width) = sighting.shape.numel() // tap.channels, image.shape[-2:]
    grids = [(height // patch, width // patch) for patch in range(1, min(height, width) // 2 + 1)]
    grid = next((g for g in grids if 0 <= count - g[0] * g[1] <= _MOST_CLASS_TOKENS), None)
    return grid and tap._replace(grid=grid)


def _is_feature(sighting: _Sighting, tap: Tap) -> bool:
    return tap.channels >= _FEWEST_CHANNELS and sighting.shape.numel() > tap.channels


def _find_stages(
    modules: Mapping[str, nn.Module], maps: Sequence[tuple[_Sighting, Tap]]
) -> list[Tap]:
    """An encoder is the heaviest run of modules whose names differ only in their numbers."""
    families = defaultdict(list)
    for sighting, tap in maps:
        families[re.sub(r"\d+", "#", tap.name)].append((sighting, tap))

    def weight(family: Sequence[tuple[_Sighting, Tap]]) -> int:
        return sum(p.numel() for _, tap in family for p in modules[tap.name].parameters())

    runs = [family for family in families.values() if len(family) > 1]
    blocks = max(runs, key=weight, default=maps)
    last_at_each_scale = {s.shape.numel() // tap.channels: tap for s, tap in blocks}
    if len(last_at_each_scale) > 1:
        return list(last_at_each_scale.values())[-_MOST_STAGES:]
    count = min(len(blocks), _MOST_STAGES)
    return [blocks[(i + 1) * len(blocks) // count - 1][1] for i in range(count)]
