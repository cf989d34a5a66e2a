"""Valid patterns that onnxruntime's own optimizer gets wrong. No rewrite may make more of them than it removes."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from onnx import TensorProto

from optimizer.graph import Model, Node, Refusal, Value, require
from optimizer.graph.ir import SINK, once_per_sweep
from optimizer.ops.analyses.downstream import Sensitivity
from optimizer.ops.analyses.effect import Effect
from optimizer.ops.arguments import axis_slices
from optimizer.ops.elements import INTEGER_RANGES
from optimizer.ops.floors import are_positive, ordered
from optimizer.ops.traits import MEASURES, POOLS

STATES_SIZE = "states a size that onnx infers wrongly"
"""The mark of a Reshape that has to stay the only reader of its input."""

PROPAGATING = frozenset(("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"))
"""The ops past which onnxruntime moves quantization."""
_READERS = PROPAGATING | {"Cast", "Concat", "Expand", "MatMul", "QuantizeLinear", SINK}
_MOST_MOVES = 32  # keeps a pass linear
_BAD_TARGET = "it puts -1 beside the constant 0 in a Reshape of an empty tensor"
_QUANTIZED_OUTPUT = "it rounds an output that is also moved into a QuantizeLinear"

_Use = tuple[Node, int, Value | None]


def require_no_new_trap(effect: Effect) -> None:
    if trap := _distant_trap(effect) or _trap_of_readers(effect) or _new_pattern(effect):
        raise Refusal(f"onnxruntime's optimizer would get the result wrong: {trap}")


def _distant_trap(effect: Effect) -> str | None:
    """onnxruntime folds whatever constants lie between, and infers sizes across any node."""
    for old, new, _ in effect.redirections:
        if _has_zero(new) and _is_measured(old) and _EMPTY_RESHAPES.observer(old):
            return _BAD_TARGET
        if old.graph.model.is_quantized and old.made_by("Transpose") and _has_quantized_output(old.graph.model):
            return _QUANTIZED_OUTPUT  # it moves Transposes first, and this one may be what averts that
        if (node := _misjudged_node(old.graph.model)) and _hides_sizes(old):
            return f"it would learn more sizes, and infers another one for '{node.label}' than it computes"
    return None


def _trap_of_readers(effect: Effect) -> str | None:
    """Some patterns hold only for a value with one reader, and some only for one with more."""
    model = effect.model
    may_hold = model.has_marks or model.is_quantized or _has_guarded_value(model)
    for value, change in effect.use_changes.items() if may_hold else ():
        if value.producer is None:
            continue
        is_left_alone = len(value.uses) + change == 1
        if is_left_alone and _is_integer_inverse(value):
            return "it turns 1 / x * y into y / x for integers too"
        if is_left_alone and change < 0 and _fills_a_pool(value):
            return "it merges a Pad into a pool, which then refuses an empty image"
        if model.has_marks and change > 0 and has_disputed_size(value):
            return "it mistakes the size of the operand"
        if model.is_quantized and change < 0:
            if is_left_alone and model.opset >= 21 and value.made_by(*PROPAGATING) and _is_dequantized_int8(value):
                return "it fails on moved int8"
            is_output_and_moved = len(value.uses) + change == 2 and value.is_output
            if is_output_and_moved and any(_moves_into_quantization(x) for x in value.readers if x not in effect.dead):
                return _QUANTIZED_OUTPUT
            if _sums_nothing(value):
                return "its integer product of no terms is not 0"
    return "it removes a Gelu's x / 2 from other readers" if _shares_half_of_gelu(effect) else None


def _new_pattern(effect: Effect) -> str | None:
    redirected = [
        (node, index, each) for each in effect.redirections for node, index in each.uses if node.op in _READERS
    ]
    made = _traps([*_uses(effect.added), *((node, index, each.new) for node, index, each in redirected)])
    if not made:
        return None
    gone = _traps([*_uses(effect.dead), *((node, index, each.old) for node, index, each in redirected)])
    return made[0] if len(made) > len(gone) else None


@once_per_sweep
def _has_quantized_output(model: Model) -> bool:
    return any(_moves_into_quantization(reader) for value in model.graph.outputs for reader in value.readers)


@once_per_sweep
def _has_guarded_value(model: Model) -> bool:
    """Whether a second reader is all that keeps some value from being fused. Few models need the closer look."""
    values = [node.output for node in model.graph.walk() if node.op in ("Div", "Pad") and node.outputs]
    return any(_is_integer_inverse(each) or (len(each.uses) > 1 and _fills_a_pool(each)) for each in values)


def _fills_a_pool(value: Value) -> bool:
    """Whether it is padding that may be all that a pool gets to read."""
    pad = value.made_by("Pad")
    if pad is None or are_positive(pad.graph, (pad.input().shape or ())[2:]):
        return False
    return any(reader.op in POOLS for reader, _ in islice(value.uses, _MOST_MOVES))


def _is_integer_inverse(value: Value) -> bool:
    quotient = value.made_by("Div")
    return quotient is not None and value.dtype in INTEGER_RANGES and _holds(quotient.inputs[0], 1)


def _sums_nothing(value: Value) -> bool:
    product = value.made_by("MatMul")
    if product is None or not any(0 in (each.shape or ()) for each in product.reads()):
        return False
    return any(_before_moves(each)[-1].made_by("DequantizeLinear") for each in product.reads())


def _shares_half_of_gelu(effect: Effect) -> bool:
    """Whether the 0.5 * x of (0.5 * x) * (1 + Tanh(...)) comes to have a second reader."""
    for value in (*(each.new for each in effect.redirections), *(node.output for node in effect.added if node.outputs)):
        product = value.producer
        if product is None or product.op != "Mul" or not any(_holds(factor, 0.5) for factor in product.inputs):
            continue
        readers = [
            *{node: None for node, _ in islice(value.uses, _MOST_MOVES)},
            *(node for node in effect.added if value in node.inputs),
        ]
        readers += [node for each in effect.redirections if each.new is value for node, _ in each.uses]
        readers = [node for node in readers if node not in effect.dead]
        if len(readers) > 1 and any(node.op == "Mul" and any(map(_is_raised_tanh, node.inputs)) for node in readers):
            return True
    return False


def _holds(value: Value | None, number: float) -> bool:
    tensor = value.const if value else None
    return tensor is not None and tensor.size == 1 and tensor.array().item() == number


def _is_raised_tanh(value: Value | None) -> bool:
    add = value.made_by("Add") if value else None
    return add is not None and any(each.made_by("Tanh") for each in add.reads())


def has_disputed_size(value: Value) -> bool:
    reader = value.only_reader
    return reader is not None and reader.mark == STATES_SIZE and reader.input() is value


def _uses(nodes: Iterable[Node]) -> list[_Use]:
    uses: list[_Use] = []
    for node in nodes:
        if node.op in _READERS:
            uses += [(node, index, value) for index, value in enumerate(node.inputs)]
        for body in node.subgraphs:
            uses += _uses(body.members)
    return uses


def _traps(uses: list[_Use]) -> list[str]:
    return [trap for node, index, value in uses if value and (trap := _trap(node, index, value))]


def _trap(node: Node, index: int, value: Value) -> str | None:
    if node.op == SINK:
        is_trap = node.model.is_quantized and any(map(_moves_into_quantization, value.readers))
        return _QUANTIZED_OUTPUT if is_trap else None
    if node.op in ("Cast", "MatMul"):
        return "it crashes on a Transpose of the first axis" if _crashes_product(node, value) else None
    if node.op == "QuantizeLinear":
        if index == 0 and value.dtype != node.input(1).dtype and value.made_by(*PROPAGATING):
            return "it fails to move a quantization whose scale has another type than its data"
        return _QUANTIZED_OUTPUT if index == 0 and any(each.is_output for each in _before_moves(value)[1:]) else None
    if index == 0 and node.model.is_quantized and _moves_into_quantization(node) and value.is_output:
        return _QUANTIZED_OUTPUT
    if node.op == "Expand":
        return "it drops an Expand to a constant size of 0" if index == 1 and _has_zero(value) else None
    if node.op == "Concat":
        is_trap = _has_zero(value) and any(map(_reshapes_nothing, node.output.readers))
    elif index == 0:
        is_trap = node.opset >= 21 and node.model.is_quantized and _is_dequantized_int8(value)
        return f"it fails on a {node.op} of dequantized int8" if is_trap else None
    else:
        target = value.made_by("Concat")
        is_trap = target is not None and _reshapes_nothing(node) and any(map(_has_zero, target.reads()))
    return _BAD_TARGET if is_trap else None


def _crashes_product(node: Node, value: Value) -> bool:
    """Whether a Cast lies between a MatMul and a Transpose that it would absorb. Every float16 MatMul gets a Cast."""
    is_cast = node.op == "Cast" or value.dtype == TensorProto.FLOAT16
    if node.op == "MatMul" and (cast := value.made_by("Cast")):
        is_cast, value = True, cast.input()
    if identity := value.made_by("Identity"):
        value = identity.input()
    if not is_cast or (transpose := value.made_by("Transpose")) is None:
        return False
    order = [*transpose.attrs.get("perm", ())]
    is_absorbed = len(order) > 2 and 0 in order[-2:] and [axis for axis in order if axis] == [*range(1, len(order))]
    return is_absorbed and (node.op == "MatMul" or any(reader.op == "MatMul" for reader in node.output.readers))


def _moves_into_quantization(node: Node) -> bool:
    for _ in range(_MOST_MOVES):
        if node.op not in PROPAGATING or (reader := node.output.only_reader) is None:
            break
        if (node := reader).op == "QuantizeLinear":
            return True
    return False


def _before_moves(value: Value) -> list[Value]:
    """The value, and those that it was moved from."""
    values = [value]
    while len(values) < _MOST_MOVES and (move := values[-1].made_by(*PROPAGATING)):
        values.append(move.input())
    return values


def _is_dequantized_int8(value: Value) -> bool:
    """Or would be, once onnxruntime has resolved an If."""
    origin = _before_moves(value)[-1]
    if choice := origin.made_by("If"):
        return any(_is_dequantized_int8(body.outputs[choice.outputs.index(origin)]) for body in choice.subgraphs)
    source = origin.made_by("DequantizeLinear")
    return source is not None and source.input().dtype == TensorProto.INT8


def _reshapes_nothing(node: Node) -> bool:
    return node.op == "Reshape" and 0 in (node.input().shape or ())


_EMPTY_RESHAPES = Sensitivity(
    frozenset(("Reshape",)),
    lambda node, index: index == 1 and _reshapes_nothing(node),
    lambda node, _: node.op not in MEASURES,
)


@once_per_sweep
def _misjudged_node(model: Model) -> Node | None:
    nodes = (node for node in model.graph.walk() if node.op == "Slice" or node.op in POOLS)
    return next(filter(_is_misjudged, nodes), None)


def _is_misjudged(node: Node) -> bool:
    """Whether onnxruntime infers one size and computes another. Other runtimes follow the first, so none is stated."""
    if node.op in POOLS:  # the kernel leaves the dilation out of the padding
        return str(node.attrs.get("auto_pad")).startswith("SAME") and max(node.attrs.get("dilations") or (1,)) > 1
    with suppress(Refusal):
        return node.optional_input(4) is not None and any(part.is_disputed for part in axis_slices(node))
    return False


def _hides_sizes(value: Value) -> bool:
    """Whether it comes from computed sizes, a subgraph or a sequence, which onnx's inference may not see through."""
    node = value.producer
    if node is None or value.const is not None:
        return False
    return bool(node.subgraphs) or any(x.data is not None or x.container is not None for x in (value, *node.reads()))


def _is_measured(value: Value) -> bool:
    """Whether it is a size that onnxruntime would not take for a constant."""
    node = value.producer
    return value.data is not None and node is not None and any(not each.const for each in node.reads())


def _has_zero(value: Value) -> bool:
    sizes = value.const if value.dtype == TensorProto.INT64 else None
    return sizes is not None and sizes.blob is None and not sizes.array().all()


def require_plain_normalization(x: Value, root: Value) -> None:
    """onnxruntime may take x / Sqrt(...) for a normalization, whose kernel adds no axes and refuses an empty one."""
    is_plain = x.rank == root.rank and (not x.shape or root.shape == x.shape or ordered(x.graph, 1, x.shape[-1]))
    require(is_plain, "onnxruntime could fuse it into a normalization that does not fit")
