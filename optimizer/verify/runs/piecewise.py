"""Running a model that onnxruntime cannot load for lack of a kernel, a few nodes at a time."""

from collections.abc import Sequence
from typing import Any

from optimizer.errors import UsageError
from optimizer.graph import Node, Value
from optimizer.graph.proto.functions import is_custom
from optimizer.graph.proto.read import nested_node_protos
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.tensor import is_float
from optimizer.graph.wiring import as_it_is
from optimizer.inputs.datasets import Feeds
from optimizer.inputs.probes import Probe, Prober
from optimizer.inputs.random_values import RandomValues
from optimizer.io.load import build_model
from optimizer.ops.traits import MEASURES
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import MissingKernelError, OperandError, RunError
from optimizer.runtime.fragment import Header
from optimizer.verify.runs.interpreter import Environment, Failure, Interpreter, Step, UnloadableError
from optimizer.verify.runs.made_up import is_declared
from optimizer.verify.runs.seeds import Seeds


class Piecewise:
    """Stands in for a `Session`. Standard ops are really computed, and only the results of custom ops made up."""

    def __init__(self, runtime: Runtime, skeleton: Skeleton, seeds: Seeds, prober: Prober, may_make_up: bool) -> None:
        self.custom_ops: dict[str, None] = {}
        """Those whose results were made up."""
        self.stopped_at: Node | None = None
        """A node that did not run on values that were guessed, which is no fault of the model."""
        self.lost_precision = False
        skeleton = _without_calls(skeleton)
        self._model = build_model(skeleton)
        self._prober = prober
        self._may_make_up = may_make_up
        header = Header(self._model, skeleton)
        self._functions = header.functions
        self._environment = Environment(runtime, header, seeds, lambda node: False, True, set())

    def open(self) -> None:
        """Each part is loaded as its turn comes."""

    def run(self, probe: Probe, patience: float = 1.0) -> dict[str, Any]:
        graph = self._model.graph
        source = self._prober.source(probe.sizes, probe.style, probe.turn)
        interpreter = _Strict(self, self._environment, probe.feeds, source, patience)
        _, contents = next(interpreter.compute([graph.outputs]))
        self.lost_precision |= interpreter.lost_precision
        return dict(zip((info.name for info in graph.output_infos), contents, strict=True))

    def custom_op_in(self, node: Node) -> str | None:
        """The op that the node is or holds, if its results may be made up."""
        for proto in nested_node_protos([node.proto]) if self._may_make_up else ():
            if is_custom(proto, self._functions):
                return f"{proto.domain}::{proto.op_type}".removeprefix("::")
        return None


def _without_calls(model: Skeleton) -> Skeleton:
    """One op without a kernel would otherwise keep its whole function from running."""
    if not model.proto.functions:
        return model
    from optimizer.edits.opset.functions import inlined

    try:
        return Skeleton(inlined(model.proto), model.blobs)
    except UsageError:  # each call is then run as one node
        return model


class _Strict(Interpreter):
    """Raises the error of a node that fails, unless a guess at a custom op's results may be why."""

    def __init__(
        self, whole: Piecewise, environment: Environment, feeds: Feeds, source: RandomValues, patience: float
    ) -> None:
        super().__init__(environment, as_it_is, feeds, source, patience=patience)
        self._whole = whole
        self._guessed: set[Value] = set()

    def _give_up(self, node: Node, error: RunError) -> dict[Value, Any]:
        refusal = error.__cause__ if isinstance(error, UnloadableError) else None
        if isinstance(refusal, MissingKernelError) and (op := self._whole.custom_op_in(node)):
            self._whole.custom_ops[op] = None
            self._guessed.update(value for value in node.outputs if not is_declared(value, self._source.sizes))
            return self._make_up(node)
        if self._guessed.isdisjoint(self._reads[node]) or not isinstance(refusal, OperandError | None):
            raise error
        self._whole.stopped_at = self._whole.stopped_at or node
        return dict.fromkeys(node.outputs, Failure(node, error))

    def _finish(self, steps: Sequence[Step], results: dict[Value, Any]) -> None:
        for step in steps:
            if isinstance(step, Node):
                if not self._guessed.isdisjoint(self._reads[step]):
                    self._guessed.update(step.outputs)
                elif not self.made_up.isdisjoint(self._reads[step]) and step.op not in MEASURES:
                    # Only the shape was declared: indices, counts and conditions from its elements are guesses.
                    self.made_up.update(step.outputs)
                    self._guessed.update(value for value in step.outputs if not is_float(value.dtype))
        super()._finish(steps, results)
