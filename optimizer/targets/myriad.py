"""What the Myriad X compiler of OpenVINO 2021.4.2 refuses in ops that it has. Each line comes from compiling it."""

from collections.abc import Iterator
from contextlib import suppress

from onnx import TensorProto

from optimizer.graph import Node, Refusal, Value
from optimizer.graph.operands import known_shape
from optimizer.graph.order import reachable
from optimizer.graph.tensor import dtype_name
from optimizer.ops.arguments import pads_of, reduced_axes
from optimizer.ops.traits import COMPARISONS, GLOBAL_POOLS, MEASURES, REDUCTIONS, RESHAPES

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_INTEGERS = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_ON_INTEGERS = (
    RESHAPES
    | MEASURES
    | {"Add", "Sub", "Mul", "Div", "Neg", "Max", "Min", "ReduceMin", "ReduceSum", "Equal", "And", "Not", "Where"}
    | {"Cast", "Concat", "Gather", "GatherElements", "GatherND", "Identity", "OneHot", "Slice", "Split", "Transpose"}
)
_SAMPLING = "coordinate_transformation_mode"
_RANKS = {
    **dict.fromkeys(("Conv", "InstanceNormalization", "Pad", "Resize", "Upsample"), range(3, 5)),
    **dict.fromkeys(("AveragePool", "MaxPool", *GLOBAL_POOLS), range(3, 6)),
    **dict.fromkeys(("ArgMax", "ArgMin", "Tile", "Transpose", *REDUCTIONS), range(1, 7)),
    "ConvTranspose": range(4, 5),
}


def myriad_refusals(node: Node) -> Iterator[str]:
    """What the node is that the compiler does not take. Work on constants alone is done by the compiler itself."""
    computed = [value for value in node.reads() if value.const is None]
    if not computed:
        return
    yield from _refused_types(node, computed)
    if node.input().rank is not None and node.input().rank not in _RANKS.get(node.op, [node.input().rank]):
        yield f"{node.op} of rank {node.input().rank}"
    with suppress(Refusal):  # its arguments are not known
        if setting := _refused_setting(node, computed):
            yield setting


def _refused_types(node: Node, computed: list[Value]) -> Iterator[str]:
    data, op = node.input(), node.op
    if data.dtype in _INTEGERS and op not in _ON_INTEGERS:
        yield f"{op} of integers"
    for value in (*computed, *node.outputs):
        if value.dtype == TensorProto.BOOL and (value.is_input or value.is_output) and op != "Cast":
            if op not in COMPARISONS or data.dtype not in _FLOATS:
                yield f"{op} on an input or output of booleans"
        elif value.dtype not in (0, *_FLOATS, *_INTEGERS) and (value.dtype, op) != (TensorProto.UINT8, "Cast"):
            yield f"{op} of {dtype_name(value.dtype)}"
        if 0 in (value.shape or ()):
            yield "empty tensors"


def _refused_setting(node: Node, computed: list[Value]) -> str | None:
    match node.op:
        case "Conv" | "ConvTranspose" | "PRelu" if _depends_on_an_input(node.reads()[1:]):
            return f"{node.op} with computed weights"
        case "Resize" | "Upsample" if node.attr("mode") == "cubic" or node.attr(_SAMPLING) == "tf_crop_and_resize":
            return "Resize that is cubic or crops"
        case "Resize" | "Upsample" if known_shape(node.input())[:2] != known_shape(node.output)[:2]:
            return "Resize of the batch or the channels"
        case "Pad" if node.input().rank == 4 and any(pads_of(node)[0]):
            return "Pad of the batch"
        case "ArgMax" | "ArgMin" if node.attr("select_last_index"):
            return f"{node.op} of the last index"
        case "MatMul" if len(known_shape(node.output)) > 4 and node.input(1) in computed:
            return "MatMul of computed tensors above rank 4"
        case "Pow" if _is_misfused_variance(node):
            return "variance by Pow, other than over the last axes of a tensor of rank 3 or 4"
    return None


def _is_misfused_variance(power: Node) -> bool:
    """The compiler fuses a normalization that is spelt with Pow, even where it has no kernel for the result."""
    centring = power.input().made_by("Sub")
    if not (mean := centring and centring.input(1).made_by("ReduceMean")):
        return False
    rank, axes = len(known_shape(mean.input())), reduced_axes(mean)
    return rank not in (3, 4) or 0 in axes or axes != list(range(rank - len(axes), rank))


def _depends_on_an_input(values: list[Value]) -> bool:
    sources = reachable(values, lambda value: value.producer.reads() if value.producer else ())
    return any(value.is_input and value not in value.graph.initializers for value in sources)
