"""The features of a node that rules were not written for: attributes, their values, inputs, outputs and versions."""

import math
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from onnx import defs

from optimizer.graph.ir import Node
from optimizer.graph.refusal import require
from optimizer.graph.schemas import attribute_defaults, find_schema
from optimizer.ops.analyses.quantization import QUANTIZATION
from optimizer.ops.reviewed import REVIEWED_OPS, REVIEWED_OPSET

_ENTRIES = {op: text for ops, text in (entry.split(":") for entry in REVIEWED_OPS.split(";")) for op in ops.split()}
_RUNTIME_HINTS = ("__", "consumed_inputs")  # such attributes do not change what a node computes


class Signature(NamedTuple):
    inputs: float
    outputs: float
    attributes: dict[str, Collection[str]]
    """Each with its known values, if they are listed."""
    rare: frozenset[str]
    """The features that shape inference knows, but rules do not."""
    later_version: int = 0


@cache
def reviewed_signature(op: str, opset: int) -> Signature | None:
    """None for an op outside the reviewed standard. A rule that names such an op is all that knows it."""
    if op not in _ENTRIES:
        return None
    inputs, outputs, *words = _ENTRIES[op].split()
    schema = find_schema(op, opset)
    attributes: dict[str, Collection[str]] = {
        name: values.split("|") if values else ()
        for name, _, values in (word.partition("=") for word in words)
        if name[0] != "!" and (schema is None or name in schema.attributes)
    }
    return Signature(
        math.inf if inputs == "*" else int(inputs),
        math.inf if outputs == "*" else int(outputs),
        attributes,
        frozenset(word[1:] for word in words if word[0] == "!"),
        schema.since_version if schema and schema.since_version > REVIEWED_OPSET else 0,
    )


def note_features(node: Node) -> None:
    """Record in a new node, and in its model, what the guards on rules need to know."""
    model = node.graph.model
    if node.op in QUANTIZATION:
        model.is_quantized = True
    if (known := reviewed_signature(node.op, model.opset)) and (found := _unfamiliar_features(node, known)):
        node.unfamiliar, model.has_unfamiliar = found, True
    for subgraph in node.subgraphs:
        for inner in subgraph.members:
            note_features(inner)


def _unfamiliar_features(node: Node, known: Signature) -> tuple[str, ...]:
    """An attribute that states its default counts as absent."""
    found = [f"version {known.later_version}"] if known.later_version else []
    for attribute in node.proto.attribute:
        values = known.attributes.get(name := attribute.name)
        if values is None:
            is_default = node.attrs[name] == attribute_defaults(node.op, node.opset).get(name)
            found += [] if is_default or str(name).startswith(_RUNTIME_HINTS) else [str(name)]
        elif values and node.attrs[name] and node.attrs[name] not in values:
            found.append(f"{name}={node.attrs[name]}")
    if len(node.inputs) > known.inputs or len(node.outputs) > known.outputs:
        schema = find_schema(node.op, node.opset)
        inputs, outputs = (schema.inputs, schema.outputs) if schema else ((), ())
        found += _ports("input", [bool(value) for value in node.inputs], known.inputs, inputs)
        found += _ports("output", [bool(value.name) for value in node.outputs], known.outputs, outputs)
    return tuple(found)


def _ports(kind: str, present: list[bool], known: float, formals: Sequence[defs.OpSchema.FormalParameter]) -> list[str]:
    extra = [index for index, is_present in enumerate(present) if is_present and index >= known]
    return [formals[index].name if index < len(formals) else f"{kind} {index}" for index in extra]


def is_reviewed(node: Node) -> bool:
    """Whether the node's shapes follow as they do for others of its op."""
    return rare_features(node).issuperset(node.unfamiliar)


def rare_features(node: Node) -> frozenset[str]:
    known = reviewed_signature(node.op, node.opset)
    return known.rare if known else frozenset()


def require_familiar(node: Node, known: Collection[str] = ()) -> None:
    for feature in node.unfamiliar:
        require(feature in known, f"the {node.op} '{node.label}' has {feature}, which the rule was not written for")
