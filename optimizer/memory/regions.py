"""Giving each root tensor a region and an offset."""

from dataclasses import dataclass
from typing import NamedTuple

from optimizer.errors import UsageError
from optimizer.graph import Value
from optimizer.memory.allocator import MAX_TOTAL_SIZE, Buffer, allocate
from optimizer.memory.liveness import LiveBytes
from optimizer.memory.views import Views
from optimizer.ops.traits import ELEMENTWISE

SCRATCH_REGIONS = ("arena", "cmx", "ddr")
"""The regions that hold intermediates."""


@dataclass(slots=True)
class Root:
    """The buffer of a tensor and all its views. It is live from step `first` to step `last`, inclusive."""

    value: Value
    size: int
    first: int
    last: int
    region: str
    offset: int = 0

    def as_buffer(self) -> Buffer:
        return Buffer(self.first, self.last + 1, self.size)


class Region(NamedTuple):
    size: int
    lower_bound: int


class State(NamedTuple):
    output: Value
    input: Value
    staged: bool
    """Whether the new value is ready while the old one is still needed, so that it is copied after the last node."""


class Placement(NamedTuple):
    roots: dict[Value, Root]
    regions: dict[str, Region]
    state: list[State]

    @property
    def peak_bytes(self) -> int:
        return sum(region.size for name, region in self.regions.items() if name in SCRATCH_REGIONS)

    @property
    def lower_bound(self) -> int:
        return sum(region.lower_bound for name, region in self.regions.items() if name in SCRATCH_REGIONS)


def place_roots(views: Views, steps: int) -> Placement:
    """`steps` bounds the allocator's search."""
    roots, owners = _gather(views)
    if sum(root.size for root in roots.values()) > MAX_TOTAL_SIZE:
        raise UsageError(f"cannot plan memory: the tensors add up to more than {MAX_TOTAL_SIZE} bytes")
    regions = {"arena": Region(0, 0)}
    pairs = [_pair_state(views, roots, owners, names) for names in views.target.state]
    if views.memory.policy == "vpu":
        regions["cmx"] = _fill_cmx(views, roots, owners)
    scratch = "ddr" if views.memory.policy == "vpu" else "arena"
    regions[scratch] = _allocate([root for root in roots.values() if root.region == "arena"], scratch, steps)
    for name in ("input", "output"):
        regions[name] = _stack([root for root in roots.values() if root.region == name])
    if pairs:
        regions["state"] = _stack([roots[pair.input] for pair in pairs])
        for pair in pairs:
            if not pair.staged:
                roots[pair.output].offset = roots[pair.input].offset
    return Placement(roots, regions, pairs)


def _gather(views: Views) -> tuple[dict[Value, Root], dict[Value, Root]]:
    """The roots, and the root of each view."""
    first, last = views.lifetimes.first, views.lifetimes.last
    roots = {
        value: Root(value, views.root_size(value), step, last[value], views.external.get(value, "arena"))
        for value, step in first.items()
        if value not in views.links
    }
    owners: dict[Value, Root] = {}
    for child in views.top_down():
        parent = views.links[child].parent
        root = owners[child] = owners.get(parent) or roots[parent]
        root.first, root.last = min(root.first, first[child]), max(root.last, last[child])
    return roots, owners


def _pair_state(views: Views, roots: dict[Value, Root], owners: dict[Value, Root], names: tuple[str, str]) -> State:
    output_name, input_name = names
    interface = {value.name: value for value in views.external}
    new, old = interface[output_name], interface[input_name]
    if new not in roots or old not in roots or new.shape != old.shape:
        raise UsageError(f"--state {output_name}={input_name}: both must be run-time tensors of one fixed shape")
    written, last = roots[new].first, views.lifetimes.last
    # An elementwise op may read the old value as it writes the new one, but not through a view.
    same_step_is_safe = new.made_by(*ELEMENTWISE) is not None and not any(
        root is roots[old] and last[view] >= written for view, root in owners.items()
    )
    is_free = roots[old].last < written + same_step_is_safe and roots[new].region == "output"
    roots[old].region = "state"
    if is_free:
        roots[new].region = "state"
    return State(new, old, staged=not is_free and new is not old)


def _fill_cmx(views: Views, roots: dict[Value, Root], owners: dict[Value, Root]) -> Region:
    """What hardware ops write goes into CMX in the order of execution, for as long as there is room."""
    capacity = views.memory.cmx_bytes
    wanted = {(root := owners.get(value) or roots[value]).value: root for value in views.fast}
    load = LiveBytes(len(views.lifetimes.steps))
    chosen = [
        root
        for root in wanted.values()
        if root.region == "arena" and load.change_within([(root.first, root.last, root.size)], capacity)
    ]
    _allocate(chosen, "cmx", steps=0)  # what spills must not depend on the search's budget
    for root in chosen:
        if root.offset + root.size > capacity:
            root.region = "arena"
    kept = [root for root in chosen if root.region == "cmx"]
    peak = LiveBytes(len(views.lifetimes.steps), ((root.first, root.last, root.size) for root in kept)).peak()
    return Region(max((root.offset + root.size for root in kept), default=0), peak)


def _allocate(roots: list[Root], region: str, steps: int) -> Region:
    allocation = allocate([root.as_buffer() for root in roots], steps=steps)
    for root, offset in zip(roots, allocation.offsets, strict=True):
        root.region, root.offset = region, offset
    return Region(allocation.size, allocation.lower_bound)


def _stack(roots: list[Root]) -> Region:
    size = 0
    for root in roots:
        root.offset = size
        size += root.size
    return Region(size, size)
