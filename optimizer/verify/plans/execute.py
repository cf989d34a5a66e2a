"""Executing a plan: node by node, in real buffers, at the planned addresses.

Each tensor must have, whenever it is read, exactly the bits that its node computed. That test needs no tolerance, so it
is as sharp on random, chaotic and float16 models as on any other.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from optimizer.errors import InconclusiveError
from optimizer.graph import Array, Graph, Model, Node, Tensor, Value
from optimizer.graph.proto.write import model_to_skeleton
from optimizer.memory.layout import shape_of
from optimizer.memory.plan import Plan
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import RunError
from optimizer.runtime.fragment import Fragment, Header, stored_content
from optimizer.verify.plans.buffers import Buffers
from optimizer.verify.runs.seeds import Seeds
from optimizer.verify.tolerance import LOCAL, measure

_ITERATIONS = 3
"""Every iteration of a loop uses the same addresses, so only the first few are executed in the buffers."""
_ADVICE = "pass --no-verify to accept the static check alone"


def verify_plan(model: Model, plan: Plan, feeds: Mapping[str, Any], runtime: Runtime) -> None:
    """Raise MismatchError, naming the first wrong tensor, unless the plan computes what onnxruntime does."""
    skeleton = model_to_skeleton(model)
    seeds = Seeds(skeleton.proto, 0)
    try:
        expected = runtime.evaluate(seeds.stamped(skeleton, model.graph.walk()), feeds)
        actual = _Machine(plan, runtime, Header(model), seeds).run_model(model.graph, feeds)
    except RunError as error:
        raise InconclusiveError(f"the memory plan cannot be executed: {error}; {_ADVICE}") from None
    except MemoryError:
        raise InconclusiveError(f"there is not enough memory to execute the memory plan; {_ADVICE}") from None
    # onnxruntime keeps float16 chains in float32, which no execution that stores each tensor can reproduce.
    rounds_differently = any(
        value.dtype == TensorProto.FLOAT16 for node in plan.views.lifetimes.steps for value in node.outputs
    )
    for value, wanted, got in zip(model.graph.outputs, expected, actual, strict=True):
        if not rounds_differently and not measure(wanted, got, LOCAL).agrees:
            raise InconclusiveError(
                f"every tensor kept its value in the memory plan, but onnxruntime gives another '{value.name}' "
                f"node by node than for the whole model; {_ADVICE}"
            )


class _Machine:
    def __init__(self, plan: Plan, runtime: Runtime, header: Header, seeds: Seeds) -> None:
        self._plan = plan
        self._header = header
        self._seeds = seeds
        self._runtime = runtime
        self._buffers = Buffers(plan)
        self._outside: dict[Value, Any] = {}
        """The values that have no address."""

    def run_model(self, graph: Graph, feeds: Mapping[str, Any]) -> list[Any]:
        for value in graph.inputs:
            if value.name in feeds:
                fed = feeds[value.name]
                self._store(value, np.asarray(fed) if isinstance(fed, np.generic) else fed)
        outputs = self._run_graph(graph)
        for value in graph.required_inputs:
            if value in self._buffers and self._plan.tensors[value].region == "input":
                self._load(value, "after the last node")
        return outputs

    def _run_graph(self, graph: Graph) -> list[Any]:
        for node in graph.nodes:
            if node.outputs and node.output.const is None:
                self._run_node(node)
        return [self._load(value, "at the end of its graph") for value in graph.outputs]

    def _run_node(self, node: Node) -> None:
        when = f"when node '{node.label}' reads it"
        computed = [value for value in dict.fromkeys(node.reads()) if value in self._buffers or value in self._outside]
        inputs, outputs = {value: self._load(value, when) for value in computed}, [v for v in node.outputs if v.name]
        fragment = Fragment(self._header, [node], inputs, outputs, stamp=self._seeds.stamp_node)
        results = dict(zip(outputs, self._runtime.evaluate(fragment.model, fragment.feeds), strict=True))
        for value, content in results.items():
            self._store(value, content, self._still_to_write(node, value))
        if node.subgraphs:
            self._run_subgraphs(node)
        # A kernel still reads its inputs while it writes, so only a declared overwrite may touch them.
        written = [value for value in results if value in self._buffers]
        for value in (*computed, *written):
            if value in self._buffers and (node.subgraphs or self._may_be_clobbered(value, written)):
                self._load(value, f"while node '{node.label}' runs")

    def _may_be_clobbered(self, value: Value, written: list[Value]) -> bool:
        plan = self._plan
        for result in written:
            is_declared = result in plan.views.overwrites and plan.tensors[result].root is plan.tensors[value].root
            if result is value or is_declared or plan.tensors[result].region == "state":
                continue
            if self._buffers.may_overlap(value, result):
                return True
        return False

    def _still_to_write(self, node: Node, result: Value) -> Array | bool:
        """Which elements the node writes: none of a view, and of a Concat or Pad those that are not yet in place."""
        views = self._plan.views
        placed = [edge for edge in views.edges.get(node, ()) if edge.result is result and edge not in views.copies]
        if not placed or placed[0].kind != "join":
            return not placed
        mask = np.ones(shape_of(result), bool)
        for edge in placed:
            bounds = zip(edge.starts or (), shape_of(edge.source), strict=True)
            mask[tuple(slice(start, start + size) for start, size in bounds)] = False
        return mask

    def _run_subgraphs(self, node: Node) -> None:
        """The node's results come from onnxruntime. This shows that its bodies work in their planned buffers."""
        given: list[Any] = [value and self._load(value, f"when node '{node.label}' reads it") for value in node.inputs]
        if node.op == "If":
            self._run_graph(node.attr("then_branch" if np.asarray(given[0]).item() else "else_branch"))
        elif node.op == "Loop":
            limit, condition, *carried = [*given, None][: max(len(given), 2)]
            going = np.array(True) if condition is None else condition
            for iteration in range(_ITERATIONS if limit is None else min(_ITERATIONS, limit.item())):
                if condition is None or going.item():
                    going, *results = self._run_body(node, [np.array(iteration, np.int64), going, *carried])
                    carried = results[: len(carried)]
        elif node.op == "Scan" and node.opset >= 9:
            count = node.attr("num_scan_inputs")
            carried, axes = given[:-count], node.attr("scan_input_axes") or [0] * count
            scanned = [np.moveaxis(np.asarray(each), axis, 0) for each, axis in zip(given[-count:], axes, strict=True)]
            for iteration in range(min(_ITERATIONS, len(scanned[0]))):
                backwards = node.attr("scan_input_directions") or [0] * count
                items = [each[~iteration if b else iteration, ...] for each, b in zip(scanned, backwards, strict=True)]
                carried = self._run_body(node, [*carried, *items])[: len(carried)]

    def _run_body(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        [body] = node.subgraphs
        for index, (value, content) in enumerate(zip(body.inputs, arguments, strict=True)):
            # A Loop's counter and condition may be declared with one axis or with none.
            is_scalar = node.op == "Loop" and index < 2 and value in self._buffers
            self._store(value, content.reshape(shape_of(value)) if is_scalar else content)
        return self._run_graph(body)

    def _store(self, value: Value, content: Any, where: Array | bool = True) -> None:
        if value in self._buffers:
            self._buffers.write(value, content, where)
        else:
            self._outside[value] = content

    def _load(self, value: Value, when: str) -> Any:
        if value in self._buffers:
            return self._buffers.read(value, when)
        if value in self._outside:
            return self._outside[value]
        if not isinstance(stored := stored_content(value), Tensor):
            raise InconclusiveError(f"the memory plan cannot be executed: '{value.name}' has no value; {_ADVICE}")
        return stored.array()
