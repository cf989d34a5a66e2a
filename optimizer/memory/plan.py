"""A static memory plan: an address for every tensor that the model computes."""

from collections.abc import Container
from typing import Any, NamedTuple

from onnx import FunctionProto

from optimizer.graph import Value
from optimizer.graph.proto.functions import FunctionKey, callee_key, function_key
from optimizer.graph.proto.read import nested_node_protos
from optimizer.memory.layout import Ints
from optimizer.memory.liveness import LiveBytes
from optimizer.memory.regions import SCRATCH_REGIONS, Placement
from optimizer.memory.views import Views


class Address(NamedTuple):
    region: str
    offset: int
    strides: Ints
    root: Value


class Copy(NamedTuple):
    node: str
    bytes: int
    reason: str


class Plan:
    def __init__(self, views: Views, placement: Placement) -> None:
        self.target = views.target
        self.views = views
        self.roots, self.regions, self.state = placement
        self.tensors: dict[Value, Address] = {}
        for value, (owner, offset, strides) in views.locate_all().items():
            root = self.roots[owner]
            self.tensors[value] = Address(root.region, root.offset + offset, strides, owner)
        self.peak_bytes = placement.peak_bytes
        """The size of the regions that hold intermediates, together."""
        self.lower_bound = placement.lower_bound
        """What `peak_bytes` would be without any gap between buffers."""
        self.unplanned = [(value.name, reason) for value, reason in views.lifetimes.unplanned.items()]
        self.uncounted = uncounted_tensors(views)
        self.copies = [Copy(node.label, size, reason) for node, size, reason in views.remaining_copies()]
        figures = views.figures()
        self.bytes_copied, self.bytes_saved = figures["bytes_copied"], figures["bytes_saved"]

    def timeline(self) -> dict[str, Any]:
        """The intermediates' buffers, and the bytes that they take at each step."""
        steps = self.views.lifetimes.steps
        roots = [root for root in self.roots.values() if root.region in SCRATCH_REGIONS]
        load = LiveBytes(len(steps), ((root.first, root.last, root.size) for root in roots)).bytes.tolist()
        return {
            "steps": [
                {"node": node.label, "op": node.op, "live_bytes": live} for node, live in zip(steps, load, strict=False)
            ],
            "buffers": [
                {"name": root.value.name}
                | {field: getattr(root, field) for field in ("region", "offset", "size", "first", "last")}
                for root in roots
            ],
        }


def uncounted_tensors(views: Views) -> list[tuple[str, str]]:
    """The intermediates that take memory which no plan includes, each with the reason."""
    times = views.lifetimes
    found = [(value.name, reason) for value, reason in times.unplanned.items() if value not in views.external]
    functions = {function_key(each): each for each in times.steps[0].model.header.functions} if times.steps else {}
    for node in times.steps if functions else ():
        if (function := functions.get(callee_key(node.proto))) and (inner := _inner_tensor(function, functions)):
            found.append((f"{node.label}/{inner}", "it is inside a function; run inline-functions first"))
    return found


def _inner_tensor(function: FunctionProto, functions: Container[FunctionKey]) -> str | None:
    """A tensor that the body computes for itself, or the name of a function that it calls and that may do so."""
    for node in nested_node_protos(function.node):
        inner = [name for name in node.output if name and name not in function.output and node.op_type != "Constant"]
        if inner or callee_key(node) in functions:
            return inner[0] if inner else node.op_type
    return None
