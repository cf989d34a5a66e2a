"""Hashable keys that are equal only for tensors, nodes and subgraphs that are proven to be the same."""

from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from onnx import AttributeProto, TensorProto

from optimizer.graph import Graph, Node, Tensor, Value
from optimizer.graph.schemas import attribute_defaults
from optimizer.ops.traits import COMMUTATIVE

_HEAD_BYTES = 256
_heads: WeakKeyDictionary[Tensor, Hashable] = WeakKeyDictionary()
_digests: WeakKeyDictionary[Tensor, bytes] = WeakKeyDictionary()


class Content:
    """A tensor's bits. A large one is read whole only when another has its type, shape and first bytes."""

    __slots__ = ("_key", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._key = tensor.dtype, tensor.shape, _head(tensor)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content) or self._key != other._key:
            return False
        ours, theirs = self.tensor, other.tensor
        return ours is theirs or ours.blob is None or _digest(ours) == _digest(theirs)


def _head(tensor: Tensor) -> Hashable:
    """All of a tensor that is held in memory, or the start of a blob."""
    head = _heads.get(tensor)
    if head is None:
        if tensor.blob is not None:
            head = ("blob", bytes(tensor.blob.part(0, _HEAD_BYTES).read()))
        elif tensor.dtype == TensorProto.STRING:
            head = tensor.strings()
        else:
            head = tensor.array().tobytes()
        _heads[tensor] = head
    return head


def _digest(tensor: Tensor) -> bytes:
    if tensor not in _digests:
        assert tensor.blob is not None
        import hashlib  # loads OpenSSL, which few models need

        digest = hashlib.sha256()
        for chunk in tensor.blob.chunks():
            digest.update(chunk)
        _digests[tensor] = digest.digest()
    return _digests[tensor]


def node_key(node: Node, local: Mapping[Value, Hashable]) -> Hashable:
    """What the node computes. `local` stands in for the values of the subgraphs that are being compared."""
    inputs = [_value_key(value, local) for value in node.inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    commutes = node.op in COMMUTATIVE and node.opset >= 7
    outputs = tuple(bool(value.name) for value in node.outputs)
    return node.op, frozenset(inputs) if commutes else tuple(inputs), outputs, _attributes_key(node, local)


def graph_key(graph: Graph, outer: Mapping[Value, Hashable]) -> Hashable:
    """What a subgraph computes, whatever the names in it."""
    local = dict(outer)
    for value in graph.inputs:
        local[value] = len(local)
    steps = []
    for node in graph.nodes:
        if node.op != "Constant" or node.output.const is None:
            steps.append(node_key(node, local))
            for value in node.outputs:
                local[value] = len(local)
    return len(graph.inputs), tuple(steps), tuple(_value_key(value, local) for value in graph.outputs)


def _value_key(value: Value | None, local: Mapping[Value, Hashable]) -> Hashable:
    if value is None:
        return None
    # Equal blobs in one scope have been merged by now, so only those of a compared subgraph are worth reading.
    if value.const is not None and (value.const.blob is None or value.graph.owner is not None):
        return Content(value.const)
    return local.get(value, value)


def _attributes_key(node: Node, local: Mapping[Value, Hashable]) -> Hashable:
    if not node.attrs:
        return frozenset()
    defaults = attribute_defaults(node.op, node.opset)
    return frozenset(
        (name, _setting_key(setting, local))
        for name, setting in node.attrs.items()
        if name not in defaults or repr(setting) != repr(defaults[name])
    )


def _setting_key(setting: Any, local: Mapping[Value, Hashable]) -> Hashable:
    if isinstance(setting, Tensor):
        return Content(setting)
    if isinstance(setting, Graph):
        return graph_key(setting, local)
    if isinstance(setting, AttributeProto):
        return setting.SerializeToString(deterministic=True)
    if isinstance(setting, tuple):
        return tuple(_setting_key(item, local) for item in setting)
    return repr(setting)  # tells 0.0 from -0.0
