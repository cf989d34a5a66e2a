"""Attention over a long sequence, one head at a time."""

from optimizer.graph import Node, Value
from optimizer.ops.arguments import axis_of
from optimizer.ops.traits import ELEMENTWISE
from optimizer.rewrite import Pass, Patch, rule

_FEWEST_SCORES = 1 << 20
"""Of one head. Smaller ones are too little work for several threads, and a few of them fit a cache together."""
_MOST_HEADS = 32
_MOST_STEPS = 6


@rule("Softmax")
def attend_head_by_head(softmax: Node) -> Patch | None:
    """Softmax(Q @ K) @ V = Concat(Softmax(Q[h] @ K[h]) @ V[h] for each head h), with any scale and mask."""
    shape, mix = softmax.output.shape, softmax.output.only_reader
    if shape is None or len(shape) != 4 or mix is None or mix.op != "MatMul" or mix.input() is not softmax.output:
        return None
    _, heads, queries, keys = shape
    if not (isinstance(heads, int) and isinstance(count := queries * keys, int)) or count < _FEWEST_SCORES:
        return None
    if not 1 < heads <= _MOST_HEADS or axis_of(softmax) != 3 or not (nodes := _from_the_product(softmax)):
        return None
    nodes.append(mix)
    inner = {node.output for node in nodes}
    operands = [*dict.fromkeys(value for node in nodes for value in node.reads() if value not in inner)]
    if mix.output.rank != 4 or any(_heads_of(value) not in (1, heads) for value in operands):
        return None
    patch = Patch(mix)
    parts = {
        value: patch.node("Split", value, outputs=heads, axis=(value.rank or 0) - 3, split=[1] * heads).outputs
        for value in operands
        if _heads_of(value) == heads
    }
    results = []
    for head in range(heads):
        own = {value: pieces[head] for value, pieces in parts.items()}
        for node in nodes:
            own[node.output] = patch.copy(node, [value and own.get(value, value) for value in node.inputs]).output
        results.append(own[mix.output])
    return patch.replace(mix.output, patch.op("Concat", *results, axis=1))


def _from_the_product(softmax: Node) -> list[Node]:
    """The nodes from a MatMul to the Softmax, if nothing else reads what lies between."""
    nodes = [softmax]
    while len(nodes) < _MOST_STEPS and nodes[0].op != "MatMul":
        scores = [value for value in nodes[0].reads() if value.shape == softmax.output.shape and value.only_reader]
        if not (node := next(filter(None, (value.made_by("MatMul", *ELEMENTWISE) for value in scores)), None)):
            return []
        nodes.insert(0, node)
    return nodes if nodes[0].op == "MatMul" else []


def _heads_of(value: Value) -> object:
    return None if value.shape is None else (1, 1, 1, *value.shape)[-3]


SPLIT_HEADS = Pass(
    name="split-heads",
    summary="Compute attention over a long sequence one head at a time, so that its scores stay in the cache.",
    rules=[attend_head_by_head],
    helps="On audio and image transformers whose lengths are fixed, from about 1,000 positions.",
    example=("y = Softmax(q @ k) @ v", "y = Concat(Softmax(q0 @ k0) @ v0, Softmax(q1 @ k1) @ v1, ...)"),
)
