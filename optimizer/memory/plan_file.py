"""A plan as JSON."""

from collections import Counter
from typing import Any

from optimizer.graph import Graph, Value
from optimizer.graph.tensor import COMPUTE_FLOATS, dtype_name
from optimizer.memory.layout import element_size, shape_of
from optimizer.memory.plan import Plan

FORMAT = 1


def plan_to_json(plan: Plan) -> dict[str, Any]:
    times = plan.views.lifetimes
    paths = _graph_paths(plan)
    keys = _keys([*times.first, *times.unplanned], paths)
    tensors = {keys[value]: _entry(plan, value, keys, paths) for value in times.first}
    for edge in plan.views.all_edges():
        if edge not in plan.views.copies:
            tensors[keys[edge.result]].setdefault("placed_inputs", []).append(edge.slot if edge.kind == "join" else 0)
    return {
        "format": FORMAT,
        "target": plan.target.name,
        "alignment": plan.views.memory.alignment,
        "peak_bytes": plan.peak_bytes,
        "peak_is_at_least": bool(plan.uncounted),
        "lower_bound": plan.regions["arena"].lower_bound,
        "regions": {name: region._asdict() for name, region in plan.regions.items()},
        "tensors": tensors,
        "unplanned": {keys[value]: reason for value, reason in times.unplanned.items()},
        "state": [
            {"output": pair.output.name, "input": pair.input.name, "copy_after_run": pair.staged} for pair in plan.state
        ],
        "copies": [copy._asdict() for copy in plan.copies],
        "bytes_copied": plan.bytes_copied,
        "bytes_saved": plan.bytes_saved,
    }


def _entry(plan: Plan, value: Value, keys: dict[Value, str], paths: dict[Graph, str]) -> dict[str, Any]:
    views, address = plan.views, plan.tensors[value]
    element, link = views.element(value), views.links.get(value)
    entry: dict[str, Any] = {
        "region": address.region,
        "offset": address.offset,
        "shape": list(shape_of(value)),
        "strides": list(address.strides) if element else None,
        "dtype": dtype_name(value.dtype),
        "view_of": keys[link.parent] if link else None,
        "first": views.lifetimes.first[value],
        "last": views.lifetimes.last[value],
    }
    if link is None:
        entry["size"] = plan.roots[value].size
    if value.dtype in COMPUTE_FLOATS and element != element_size(value.dtype, None):
        entry["model_dtype"], entry["dtype"] = entry["dtype"], f"float{8 * element}"
    if value in views.overwrites:
        entry["overwrites"] = keys[views.overwrites[value]]
    if value.graph.owner is not None:
        entry["graph"] = paths[value.graph]
    return entry


def _graph_paths(plan: Plan) -> dict[Graph, str]:
    """A subgraph's path is its node's index and the attribute's name, after the path of the graph around it."""
    paths: dict[Graph, str] = {}
    for node in plan.views.lifetimes.steps:
        for name, setting in node.attrs.items() if node.subgraphs else ():
            outer = f"{paths[node.graph]}/" if node.graph in paths else ""
            if isinstance(setting, Graph):
                paths[setting] = f"{outer}{node.position}/{name}"
            elif isinstance(setting, tuple):
                graphs = (item for item in setting if isinstance(item, Graph))
                paths.update({item: f"{outer}{node.position}/{name}[{index}]" for index, item in enumerate(graphs)})
    return paths


def _keys(values: list[Value], paths: dict[Graph, str]) -> dict[Value, str]:
    """Subgraphs may use the same names. Theirs are then prefixed with their path."""
    counts = Counter(value.name for value in values)
    return {
        value: f"{paths[value.graph]}/{value.name}" if counts[value.name] > 1 and value.graph in paths else value.name
        for value in values
    }
