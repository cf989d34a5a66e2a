"""Matching seeds for the random ops of two models. They go on copies, never on a model that is written."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

from onnx import FunctionProto, ModelProto, NodeProto, helper

from optimizer.graph import Node
from optimizer.graph.proto.functions import FunctionKey, all_node_protos, callee_key, function_key, functions_with
from optimizer.graph.proto.read import nested_node_protos, remove_where
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.schemas import STANDARD_DOMAINS
from optimizer.ops.traits import RANDOM
from optimizer.rewrite.driver import Rewrite

_Functions = dict[FunctionKey, FunctionProto]
_NO_SPREAD = 1e-30
"""With exactly 0, onnxruntime aborts."""


class Seeds:
    """Each draw of the original has its own seed, so that merging two of them shows.

    A seed comes from the node's output names, which its protobuf keeps in copies too, and from the calls that lead to
    it. So each call of a function with random ops goes to a copy of that function.
    """

    def __init__(self, original: ModelProto, seed: int) -> None:
        self._root = seed
        self._functions = functions_with(original.functions, _is_random)
        self._aliases: dict[int, int] = {}
        self._inherited: dict[Node, int] = {}
        self._scopes: dict[Node, int] = {}
        """The seed of the call that a node was inlined from."""
        self._draws = self._draws_of(original)
        self.are_needed = bool(self._draws)

    def adopt(self, other: ModelProto) -> None:
        """The draws of a model that no log leads to are matched by name, and the rest in order."""
        own, theirs = self._draws, self._draws_of(other) if self.are_needed else {}
        self._aliases.update(
            zip((s for s in theirs if s not in own), (s for s in own if s not in theirs), strict=False)
        )

    def follow(self, log: Sequence[Rewrite]) -> None:
        """A random node that a rewrite makes afresh takes over from one that the rewrite removed."""
        for rewrite in log if self.are_needed else ():
            old = [node for node in rewrite.removed if self._draws_in(node.proto)]
            new = [node for node in rewrite.added if self._draws_in(node.proto) and not node.proto.output]
            self._inherited.update(zip(new, map(self._of_node, old), strict=False))
            calls = [self._of_node(node) for node in old if not _is_random(node.proto)]
            scopes = calls or [self._scope(node) for node in (*old, *rewrite.removed) if node in old or node.subgraphs]
            self._scopes.update((node, scope) for scope in scopes[:1] for node in rewrite.added)

    def stamp_node(self, node: Node, proto: NodeProto) -> list[FunctionProto]:
        """Returns the functions that the node now calls."""
        if not (self.are_needed and self._draws_in(proto)):
            return []
        return self._stamp([(proto, self._of_node(node))], self._functions)[0]

    def stamped(self, model: Skeleton, nodes: Iterable[Node] | None = None) -> Skeleton:
        """A copy with seeds. `nodes` are the IR's for it, in order, if a log leads to it."""
        if not self.are_needed:
            return model
        copy = model.copy()
        functions = functions_with(model.proto.functions, _is_random)
        seeded = list(_seeded(copy.proto.graph.node, self._root, functions))
        if nodes is not None:
            drawing = (node for node in nodes if _is_random(node.proto) or callee_key(node.proto) in functions)
            seeded = [(proto, self._of_node(node)) for (proto, _), node in zip(seeded, drawing, strict=False)]
        copy.proto.functions.extend(self._stamp(seeded, functions)[0])
        return copy

    def _draws_of(self, model: ModelProto) -> dict[int, None]:
        functions = functions_with(model.functions, _is_random)
        seeded = _seeded(model.graph.node, self._root, functions)
        copies = [(deepcopy(proto), seed) for proto, seed in seeded]
        return dict.fromkeys(self._stamp(copies, functions)[1])

    def _stamp(
        self, seeded: list[tuple[NodeProto, int]], functions: _Functions
    ) -> tuple[list[FunctionProto], list[int]]:
        """Changes the nodes. Returns the copies of functions that they now call, and each draw's seed in order."""
        copies: dict[FunctionKey, FunctionProto] = {}
        draws = []
        pending = seeded[::-1]
        while pending:
            proto, seed = pending.pop()
            if (key := callee_key(proto)) not in functions:
                draws.append(seed)
                _give_seed(proto, self._aliases.get(seed, seed))
            else:
                copy = deepcopy(functions[key])
                copy.name = proto.op_type = f"{copy.name}_{seed}"
                copies[function_key(copy)] = copy
                pending += reversed(list(_seeded(copy.node, seed, functions)))
        return list(copies.values()), draws

    def _draws_in(self, proto: NodeProto) -> bool:
        return _is_random(proto) or callee_key(proto) in self._functions

    def _scope(self, node: Node) -> int:
        owner = node.graph.owner
        return self._scopes.get(node, self._scope(owner) if owner else self._root)

    def _of_node(self, node: Node) -> int:
        return self._inherited.get(node) or _seed(node.proto, self._scope(node))


def without_noise(model: Skeleton) -> Skeleton | None:
    """A copy whose random ops give the middle of their range. None if one of them has no setting for that."""
    copy = model.copy()
    for node in filter(_is_random, all_node_protos(copy.proto)):
        if not node.op_type.startswith("Random") or any(each.ref_attr_name for each in node.attribute):
            return None
        given = {"low": 0.0, "high": 1.0} | {each.name: each.f for each in node.attribute}
        middle = (given["low"] + given["high"]) / 2
        settings = {"scale": _NO_SPREAD} if "Normal" in node.op_type else {"low": middle, "high": middle}
        remove_where(node.attribute, lambda each: each.name in ("scale", "low", "high"))
        node.attribute.extend(helper.make_attribute(*setting) for setting in settings.items())
    return copy


def _is_random(node: NodeProto) -> bool:
    takes_seed = node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2)
    return takes_seed and node.domain in STANDARD_DOMAINS


def _seed(node: NodeProto, scope: int) -> int:
    return zlib.crc32(f"{scope} {list(node.output)}".encode()) + 1


def _seeded(nodes: Iterable[NodeProto], scope: int, functions: _Functions) -> Iterator[tuple[NodeProto, int]]:
    """The random nodes, and the calls of `functions`."""
    drawing = (node for node in nested_node_protos(nodes) if _is_random(node) or callee_key(node) in functions)
    return ((node, _seed(node, scope)) for node in drawing)


def _give_seed(node: NodeProto, seed: int) -> None:
    seed = seed % (1 << 23) + 1  # most ops take it as a float32
    if all(attribute.name != "seed" for attribute in node.attribute):
        node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
