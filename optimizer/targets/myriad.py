"""What the Myriad X compiler of OpenVINO 2021.4.2 refuses in ops that it has. Each line comes from compiling it."""

from collections.abc import Iterator
from contextlib import suppress

from onnx import TensorProto

from optimizer.graph import Node, Refusal
from optimizer.graph.order import reachable
from optimizer.graph.tensor import dtype_name
from optimizer.ops.arguments import pads_of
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
    data, op = node.input(), node.op
    if data.dtype in _INTEGERS and op not in _ON_INTEGERS:
        yield f"{op} of integers"
    for value in (*computed, *node.outputs):
        is_port = value.is_input or value.is_output
        if value.dtype == TensorProto.BOOL and is_port and op != "Cast":
            if op not in COMPARISONS or data.dtype not in _FLOATS:
                yield f"{op} on an input or output of booleans"
        elif value.dtype not in (0, *_FLOATS, *_INTEGERS) and (value.dtype, op) != (TensorProto.UINT8, "Cast"):
            yield f"{op} of {dtype_name(value.dtype)}"
        if 0 in (value.shape or ()):
            yield "empty tensors"
    if data.rank is not None and data.rank not in _RANKS.get(op, [data.rank]):
        yield f"{op} of rank {data.rank}"
    if op in ("Conv", "ConvTranspose") and _depends_on_an_input(node):
        yield f"{op} with computed weights"
    if op in ("Resize", "Upsample") and (node.attr("mode") == "cubic" or node.attr(_SAMPLING) == "tf_crop_and_resize"):
        yield "Resize that is cubic or crops"
    with suppress(Refusal):
        if op == "Pad" and data.rank == 4 and any(pads_of(node)[0]):
            yield "Pad of the batch"


def _depends_on_an_input(conv: Node) -> bool:
    sources = reachable(conv.reads()[1:], lambda value: value.producer.reads() if value.producer else ())
    return any(value.is_input and value not in value.graph.initializers for value in sources)
