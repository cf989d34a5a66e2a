"""Finding the tensors that correspond in two models, with no log to go by."""

from optimizer.graph import Graph, Model, Node, Value
from optimizer.graph.order import in_dependency_order
from optimizer.graph.tensor import is_float
from optimizer.graph.wiring import as_it_is, reads
from optimizer.ops.traits import MEASURES, is_deterministic
from optimizer.verify.local.history import Anchors, Claim
from optimizer.verify.local.structure import same_computation, same_node


class Pairing:
    """Claims on tensors that share a name or leave matching subgraphs, unless the same ops make them."""

    def __init__(self) -> None:
        self.anchors = Anchors()
        self.claims: list[Claim] = []
        self._paired: set[Value] = set()
        self._partners: dict[Node, Node] = {}

    def match(self, before: Graph, after: Graph) -> None:
        by_name = {value.name: value for value in before.values()}
        for new in after.inputs:
            if new.const is None and after.owner is None and new.name in by_name:
                self.anchors.add(new, by_name[new.name])
        for node in after.nodes:
            for new in node.outputs:
                old = by_name.get(new.name)
                if old is not None and old.producer and new.const is None and _may_be_equal(old, new):
                    if node.subgraphs and old.producer.op == node.op and new is node.output:
                        self._match_bodies(old.producer, node)
                    self._pair(old, new)
        for old, new in zip(before.outputs, after.outputs, strict=False):
            old = old if after.owner else by_name[new.name]
            if self.anchors.original(new) is not old:
                self._pair(old, new)

    def step_back(self, claim: Claim) -> Claim | None:
        """If the same op makes both values and just one operand differs, the claim on that operand."""
        first, second = claim.old.producer, claim.new.producer
        if first is None or second is None or first.subgraphs or not same_node(first, second):
            return None
        if len(first.inputs) != len(second.inputs) or first.outputs.index(claim.old) != second.outputs.index(claim.new):
            return None
        pairs = zip(first.inputs, self.anchors(second), strict=True)
        match [pair for pair in pairs if not self._is_proven(*pair)]:
            case [(Value(const=None) as old, Value(const=None) as new)] if _may_be_equal(old, new):
                return Claim(old, new)
        return None

    def unmatched_conditions(self) -> list[Value]:
        """The conditions of each If that a claim rests on and that has no counterpart to be compared with."""

        def sources(value: Value) -> list[Value]:
            return [v for v in reads(value.producer, self.anchors) if v not in self._paired] if value.producer else []

        unmatched = in_dependency_order([value for claim in self.claims for value in claim[:2]], sources)
        branchings = (node for value in unmatched if (node := value.made_by("If")) and node not in self._partners)
        return list(dict.fromkeys(self.anchors.original(node.input(0)) for node in branchings))

    def _is_proven(self, old: Value | None, new: Value | None) -> bool:
        return same_computation([(old, new)], self.anchors, self.anchors, partners=self._partners)

    def _pair(self, old: Value, new: Value) -> None:
        if not self._is_proven(old, new):
            self.claims.append(Claim(old, new))
        if new.const is None:
            self.anchors.add(new, old)
            self._paired.add(old)

    def _match_bodies(self, before: Node, after: Node) -> None:
        for name, body in after.attrs.items():
            other = before.attrs.get(name)
            if isinstance(body, Graph) and isinstance(other, Graph) and _arity(body) == _arity(other):
                for new, old in zip(body.inputs, other.inputs, strict=True):
                    self.anchors.add(new, old)
                self.match(other, body)
        if after.op == "If" and self._is_proven(before.input(0), self.anchors.original(after.input(0))):
            self._partners |= {before: after, after: before}


def varying_values(model: Model) -> set[Value]:
    """Those that may depend on the elements of an input, and not only on its shape."""
    varying = {value for graph in model.graph.graphs() for value in graph.inputs if value.const is None}

    def follow(graph: Graph) -> None:
        for node in graph.nodes:
            for body in node.subgraphs:
                follow(body)
            is_reached = node.op not in MEASURES and not varying.isdisjoint(reads(node, as_it_is))
            if is_reached or not is_deterministic(node):
                varying.update(node.outputs)

    follow(model.graph)
    return varying


def rounds(value: Value) -> bool:
    """Whether it is discrete and made from floats, so that small changes in those do not show."""
    operands = value.producer.inputs if value.producer else ()
    return not is_float(value.dtype) and any(each and is_float(each.dtype) for each in operands)


def _arity(graph: Graph) -> tuple[int, int]:
    return len(graph.inputs), len(graph.outputs)


def _may_be_equal(old: Value, new: Value) -> bool:
    """A name that another tool gave to another tensor mostly shows in the type or shape."""
    if old.dtype and new.dtype and old.dtype != new.dtype:
        return False
    return old.static_shape is None or new.static_shape is None or old.static_shape == new.static_shape
