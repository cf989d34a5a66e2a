"""The views that `special-stages` or `buffer-fusing` chose, as recorded in the model's metadata."""

import json

from onnx import ModelProto

from optimizer.graph import Model
from optimizer.graph.proto.read import remove_where
from optimizer.memory.policies import find_views
from optimizer.memory.policies.cpu import overwrite_between_views
from optimizer.memory.views import Views
from optimizer.targets import Target, read_target

KEY = "opt.views"
FORMAT = 1


def device_for(target: Target, policy: str) -> Target:
    """The target if it has this policy, else the built-in target of that name."""
    return target if target.memory.policy == policy else read_target(policy)._replace(state=target.state)


def encode_views(views: Views) -> str | None:
    if not views.links:
        return None
    entries = [[child.name, link.parent.name, link.starts] for child, link in views.links.items()]
    return json.dumps({"format": FORMAT, "policy": views.memory.policy, "views": entries}, separators=(",", ":"))


def read_record(header: ModelProto) -> str | None:
    return next((entry.value for entry in header.metadata_props if entry.key == KEY), None)


def write_record(header: ModelProto, record: str | None) -> None:
    remove_where(header.metadata_props, lambda entry: entry.key == KEY)
    if record is not None:
        header.metadata_props.add(key=KEY, value=record)


def views_for(model: Model, target: Target) -> Views:
    """The target's views. A target with the default policy takes the recorded ones, in its own memory and
    with its own elementwise ops in place.

    A record is only ever compared: it counts if its policy still finds exactly the same views in the graph.
    """
    record = read_record(model.header) if target.memory.policy == "cpu" else None
    for policy in ("vpu", "cldnn"):
        if record and f'"policy":"{policy}"' in record[:40]:
            views = find_views(model, device_for(target, policy))
            if encode_views(views) == record:
                views.target, views.memory = target, target.memory
                views.aligned.clear()
                overwrite_between_views(views)
                return views
    return find_views(model, target)
