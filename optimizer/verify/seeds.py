"""Matching seeds for the random ops of two models. They go on copies, never on a model that is written."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

from onnx import ModelProto, NodeProto, helper

from optimizer.graph import Node
from optimizer.graph.from_proto import nested_node_protos
from optimizer.graph.to_proto import Skeleton
from optimizer.graph.traits import RANDOM
from optimizer.rewrite.driver import Rewrite

_SEED_IN_FUNCTIONS = 1
"""One for all, since inlining leaves no trace of which node a copy came from."""


class Seeds:
    """Each random node of the original has its own seed, so that merging two of them shows."""

    def __init__(self, original: ModelProto, seed: int) -> None:
        # A node's protobuf keeps the output names that it was loaded with, in copies too.
        self._by_outputs = {
            tuple(node.output): zlib.crc32(f"{seed} {index}".encode()) % (1 << 23) + 2
            for index, node in enumerate(_random_nodes(original.graph.node))
        }
        self._inherited: dict[Node, int] = {}
        self.are_needed = bool(self._by_outputs) or any(
            True for function in original.functions for _ in _random_nodes(function.node)
        )

    def follow(self, log: Sequence[Rewrite]) -> None:
        """A random node that a rewrite makes afresh takes over from one that the rewrite removed."""
        for rewrite in log if self.are_needed else ():
            old = [node for node in rewrite.removed if _is_random(node)]
            new = [node for node in rewrite.added if _is_random(node) and not node.proto.output]
            self._inherited.update(zip(new, map(self._of_node, old), strict=False))

    def stamp_node(self, node: Node, proto: NodeProto) -> None:
        if self.are_needed and _is_random(node):
            _stamp(proto, self._of_node(node))

    def stamped(self, model: Skeleton, nodes: Iterable[Node] | None = None) -> Skeleton:
        """A copy with seeds. `nodes` are the IR's for it, in order; without them, names or else order match nodes."""
        if not self.are_needed:
            return model
        copy = ModelProto()
        copy.CopyFrom(model.proto)
        protos = list(_random_nodes(copy.graph.node))
        seeds = [self._by_outputs.get(tuple(proto.output), 0) for proto in protos]
        if nodes is not None:
            seeds = [self._of_node(node) for node in nodes if _is_random(node)]
        elif not all(seeds):
            seeds = [*self._by_outputs.values(), *[_SEED_IN_FUNCTIONS] * len(protos)]
        for proto, seed in zip(protos, seeds, strict=False):
            _stamp(proto, seed)
        for function in copy.functions:
            for proto in _random_nodes(function.node):
                _stamp(proto, _SEED_IN_FUNCTIONS)
        return Skeleton(copy, model.blobs)

    def _of_node(self, node: Node) -> int:
        return self._inherited.get(node) or self._by_outputs.get(tuple(node.proto.output), _SEED_IN_FUNCTIONS)


def _takes_seed(op: str, inputs: int) -> bool:
    return op in RANDOM or (op == "Dropout" and inputs > 2)


def _is_random(node: Node) -> bool:
    return _takes_seed(node.op, len(node.inputs))


def _random_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    standard = (node for node in nested_node_protos(nodes) if node.domain in ("", "ai.onnx"))
    return (node for node in standard if _takes_seed(node.op_type, len(node.input)))


def _stamp(node: NodeProto, seed: int) -> None:
    if all(attribute.name != "seed" for attribute in node.attribute):
        node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
