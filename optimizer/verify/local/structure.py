"""Proofs that need no run: two values are the same ops on the same operands, or two files the same bytes."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from onnx import FunctionProto, ModelProto, TensorProto

from optimizer.graph import Graph, Model, Node, Tensor, Value
from optimizer.graph.blobs import Blob
from optimizer.graph.proto.functions import called_body
from optimizer.graph.proto.read import graph_from_proto
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.schemas import revision
from optimizer.graph.wiring import Wiring
from optimizer.io.layout import inline_pieces
from optimizer.ops.traits import is_deterministic

_Pair: TypeAlias = tuple[Value | None, Value | None]


def same_bytes(first: Skeleton, second: Skeleton) -> bool:
    if len(first.proto.graph.node) != len(second.proto.graph.node):
        return False
    pairs = list(zip_longest(inline_pieces(first), inline_pieces(second)))
    blobs = [(a, b) for a, b in pairs if isinstance(a, Blob) and isinstance(b, Blob)]
    others = [(a, b) for a, b in pairs if not (isinstance(a, Blob) and isinstance(b, Blob))]
    return all(a == b for a, b in others) and all(_same_blob(a, b) for a, b in blobs)


def same_model(first: Model, first_wiring: Wiring, second: Model, second_wiring: Wiring) -> bool:
    """Whether the outputs are computed alike from the inputs, whatever inner values are called."""
    inputs = [{value.name: value for value in model.graph.inputs if value.const is None} for model in (first, second)]
    given = [(value, inputs[1][name]) for name, value in inputs[0].items() if name in inputs[1]]
    outputs = [
        {info.name: value for info, value in zip(model.graph.output_infos, wiring(model.graph.sink), strict=True)}
        for model, wiring in ((first, first_wiring), (second, second_wiring))
    ]
    return (
        first.opset == second.opset
        and outputs[0].keys() == outputs[1].keys()
        and all(_same_setting(first.graph.initializers.get(a), second.graph.initializers.get(b)) for a, b in given)
        and same_computation([(v, outputs[1][n]) for n, v in outputs[0].items()], first_wiring, second_wiring, given)
    )


def same_computation(
    pairs: Iterable[_Pair],
    left: Wiring,
    right: Wiring,
    given: Iterable[_Pair] = (),
    may_match: Callable[[Node], bool] = lambda node: True,
    partners: dict[Node, Node] | None = None,
) -> bool:
    """Whether each pair is provably equal if those in `given` are.

    Random and custom nodes match one to one, and only if the right one passes `may_match`. `partners` holds
    the matches of earlier calls, and gets those of this one.
    """
    pending, seen = list(pairs), set(given)
    partners = {} if partners is None else partners
    constants = []
    while pending:
        a, b = pending.pop()
        a, b = _source(a, left), _source(b, right)
        if a is b or (a, b) in seen:
            continue
        seen.add((a, b))
        if a is None or b is None:
            return False
        first, second = a.producer, b.producer
        if a.const or b.const or first is None or second is None:
            constants.append((_stored(a), _stored(b)))
            if constants[-1][0] is None or constants[-1][1] is None:
                return False
            continue
        if not same_node(first, second) or first.outputs.index(a) != second.outputs.index(b):
            return False
        if not (is_deterministic(first) and is_deterministic(second)) and not (
            may_match(second)
            and partners.setdefault(first, second) is second
            and partners.setdefault(second, first) is first
        ):
            return False
        pending += zip_longest(left(first), right(second))
        for name, body in first.attrs.items():
            if isinstance(body, Graph):
                seen.update(zip(body.inputs, second.attrs[name].inputs, strict=True))
                pending += zip_longest(left(body.sink), right(second.attrs[name].sink))
    return all(_same_setting(a, b) for a, b in constants)


def is_body_of(
    function: FunctionProto, old: Value, new: Value, wiring: Wiring, may_match: Callable[[Node], bool]
) -> bool:
    """Whether `new` is computed by the function's nodes, from the arguments of the call that gives `old`."""
    call = old.producer
    assert call is not None
    scratch = Model(ModelProto(opset_import=function.opset_import), call.model.blobs)
    body = graph_from_proto(called_body(function, call.proto), scratch, None, {})
    # A runtime prefers its own op to a function of the same name.
    theirs, ours = scratch.opsets, call.model.opsets
    if _revision(call, ours) or any(_revision(node, theirs) != _revision(node, ours) for node in body.walk()):
        return False
    arguments: dict[Value | None, Value | None] = dict(zip_longest(body.inputs, wiring(call)))
    arguments.pop(None, None)

    def inside(node: Node) -> Sequence[Value | None]:
        return [arguments.get(value, value) for value in node.inputs] if node.model is scratch else wiring(node)

    return same_computation([(inside(body.sink)[call.outputs.index(old)], new)], inside, wiring, may_match=may_match)


def _revision(node: Node, opsets: dict[str, int]) -> int | None:
    return revision(node.proto.op_type, opsets, node.proto.domain)


def _source(value: Value | None, wiring: Wiring) -> Value | None:
    """Looks through Identity, and through an If whose condition is constant."""
    while value is not None and (node := value.made_by("Identity", "If")):
        operand = wiring(node)[0]
        if node.op == "Identity":
            value = operand
        elif operand is not None and operand.const is not None and operand.const.size == 1:
            branch = node.attrs["then_branch" if operand.const.array().item() else "else_branch"]
            value = wiring(branch.sink)[node.outputs.index(value)]
        else:
            break
    return value


def _stored(value: Value) -> Any:
    return value.const or (None if value.is_input else value.graph.initializers.get(value))


def same_node(first: Node, second: Node) -> bool:
    return (
        (first.op, first.proto.overload, len(first.outputs)) == (second.op, second.proto.overload, len(second.outputs))
        and first.attrs.keys() == second.attrs.keys()
        and all(_same_setting(setting, second.attrs[name]) for name, setting in first.attrs.items())
    )


def _same_setting(first: Any, second: Any) -> bool:
    if isinstance(first, Graph) and isinstance(second, Graph):
        return len(first.inputs) == len(second.inputs)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        # A NaN, such as the value that an Imputer replaces, is not equal to itself.
        return bool(first == second) or (isinstance(first, float | tuple) and repr(first) == repr(second))
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.blob and second.blob:
        return _same_blob(first.blob, second.blob)
    if first.dtype == TensorProto.STRING:
        return bool((first.array() == second.array()).all())
    return first is second or first.array().tobytes() == second.array().tobytes()


def _same_blob(first: Blob, second: Blob) -> bool:
    if first.length != second.length:
        return False
    if first.source is second.source and first.offset == second.offset:
        return True
    return all(bytes(a) == bytes(b) for a, b in zip(first.chunks(), second.chunks(), strict=True))
