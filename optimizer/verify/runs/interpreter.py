"""Computing any values of a graph, past or present, a few nodes at a time.

Nodes of subgraphs run as if they were in the main graph, so a branch is computed whether or not it is taken. A node
that fails takes with it only what depends on it, and nothing is kept longer than it is needed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Tensor, Value
from optimizer.graph.order import in_dependency_order
from optimizer.graph.schemas import find_schema, is_standard
from optimizer.graph.tensor import holds_floats, onnx_dtype
from optimizer.graph.wiring import Wiring, reads
from optimizer.inputs.datasets import Feeds
from optimizer.inputs.random_values import RandomValues
from optimizer.ops.traits import is_deterministic
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import CrashError, HangError, MissingKernelError, RunError
from optimizer.runtime.fragment import Fragment, Header, stored_content
from optimizer.runtime.opsets import relabelled
from optimizer.verify.runs.made_up import body_argument, body_input, made_up
from optimizer.verify.runs.reference import run_in_reference_evaluator
from optimizer.verify.runs.seeds import Seeds
from optimizer.verify.tolerance import LOCAL, is_all_nan, measure

Step: TypeAlias = Node | Value
"""A node, or an input of a subgraph."""

_TYPED_BY_OPERAND = ("BitCast", "CastLike")
_MAX_NODES = 400
_BYTES_PER_PART = 48 << 20


class Environment(NamedTuple):
    """What every interpreter of one verification shares."""

    runtime: Runtime
    header: Header
    seeds: Seeds
    is_new: Callable[[Node], bool]
    """Whether a node is under test, so that nothing may stand in for its results."""
    lacks_kernels: bool
    """Whether onnxruntime cannot load the original. If it can, a node that it cannot load is a fault."""
    unloadable: set[tuple[str, int]]
    """Ops and their first operand's type. Such nodes run alone, which saves searching each part for them."""


class Failure(NamedTuple):
    """Takes the place of a value that could not be computed."""

    node: Node
    error: RunError


class UnloadableError(RunError):
    """onnxruntime has no kernel for a node, or finds it invalid."""


class Interpreter:
    """Good for one call of `compute`."""

    def __init__(
        self,
        environment: Environment,
        wiring: Wiring,
        feeds: Feeds,
        source: RandomValues,
        noise: Mapping[Value, float] | None = None,
        draw: int = 0,
        improvise: bool = False,
        patience: float = 1.0,
        pins: Mapping[Value, Any] | None = None,
    ) -> None:
        """`noise` is the relative size of random errors to put into values, and `draw` their seed.

        With `improvise`, made-up values also take the place of those that fail on these inputs or are all NaN.
        A value in `pins` takes the content given there, if its own agrees with that.
        """
        self.made_up: set[Value] = set()
        self.lost_precision = False
        """Whether float32 stood in for a type that has no kernel."""
        self._environment = environment
        self._wiring = wiring
        self._feeds = feeds
        self._source = source
        self._noise = noise or {}
        self._pins = pins or {}
        self._errors = np.random.default_rng(draw)
        """Apart from `source`, so that noise does not change what is made up."""
        self._improvise = improvise
        self._patience = patience
        self._known: dict[Value, Any] = {}
        self._reads: dict[Step, list[Value]] = {}
        self._needed: dict[Step, list[Step]] = {}
        self._readers: dict[Value, list[tuple[Node, int]]] = {}
        self._demand: Counter[Value] = Counter()
        self._exports_per_part = 8
        self._loaded: dict[object, Fragment] = {}
        """What the runtime holds, by its nodes and types, if that may run again on other inputs."""

    def compute(self, groups: Sequence[Sequence[Value]]) -> Iterator[tuple[int, list[Any]]]:
        """The index and the contents of each group of values, as they become ready."""
        return ((index, contents) for _, index, contents in self.compute_beside([], groups))

    def compute_beside(
        self, others: list["Interpreter"], groups: Sequence[Sequence[Value]]
    ) -> Iterator[tuple["Interpreter", int, list[Any]]]:
        """With `others` that have the same wiring. They take turns, so each part is built and loaded once for all."""
        depths = self._depths(groups)
        order = sorted(range(len(groups)), key=lambda i: max((depths.get(_step(v), 0) for v in groups[i]), default=0))
        steps = in_dependency_order(self._steps([value for i in order for value in groups[i]]), self._needs)
        wanted = Counter(value for group in groups for value in group)
        demand = wanted + Counter(value for step in steps for value in self._reads[step])
        team = {each: list(reversed(order)) for each in (self, *others)}
        for each in team:
            each._reads, each._readers, each._loaded = self._reads, self._readers, self._loaded
            each._demand = demand.copy()
        for part in self._parts(steps, wanted):
            for each, waiting in team.items():
                each._run(part)
                while waiting and all(value in each._known or not _step(value) for value in groups[waiting[-1]]):
                    index = waiting.pop()
                    yield each, index, [each._content(value) for value in groups[index]]
                    each._release(groups[index])
            self._exports_per_part = min(each._exports_per_part for each in team)

    def _depths(self, groups: Sequence[Sequence[Value]]) -> dict[Step | None, int]:
        depths: dict[Step | None, int] = {}
        for step in in_dependency_order(self._steps([value for group in groups for value in group]), self._needs):
            depths[step] = 1 + max((depths[need] for need in self._needs(step)), default=0)
        return depths

    def _steps(self, values: Sequence[Value]) -> list[Step]:
        return [step for value in values if (step := _step(value))]

    def _needs(self, step: Step) -> list[Step]:
        if step not in self._needed:
            if isinstance(step, Value):
                self._reads[step] = [argument] if (argument := body_argument(step, self._wiring)) else []
            else:
                self._reads[step] = reads(step, self._wiring)
                for index, value in enumerate(self._wiring(step)):
                    if value is not None:
                        self._readers.setdefault(value, []).append((step, index))
            self._needed[step] = self._steps(self._reads[step])
        return self._needed[step]

    def _parts(self, steps: list[Step], wanted: Counter[Value]) -> Iterator[list[Step]]:
        part: list[Step] = []
        exports = 0
        for step in steps:
            if isinstance(step, Value) or _kind(step) in self._environment.unloadable or self._improvise:
                yield from (part, [step])
                part, exports = [], 0
                continue
            part.append(step)
            exports += sum(value in wanted for value in step.outputs)
            is_altered = any(value in self._noise or value in self._pins for value in step.outputs)
            if is_altered or exports >= self._exports_per_part or len(part) >= _MAX_NODES:
                yield part
                part, exports = [], 0
        yield part

    def _run(self, part: list[Step]) -> None:
        nodes = []
        for step in part:
            failure = next((f for value in self._reads[step] if isinstance(f := self._known.get(value), Failure)), None)
            if failure:
                self._finish([step], dict.fromkeys([step] if isinstance(step, Value) else step.outputs, failure))
            elif isinstance(step, Value):
                argument = next(map(self._content, self._reads[step]), None)
                self._finish([step], {step: body_input(step, argument, self._uses, self._source)})
            else:
                nodes.append(step)
        try:
            self._finish(nodes, self._evaluate(nodes))
        except HangError:
            raise
        except RunError as error:
            if len(nodes) == 1:
                self._finish(nodes, self._recover(nodes[0], error))
            else:
                self._run([*nodes[: len(nodes) // 2]])
                self._run([*nodes[len(nodes) // 2 :]])

    def _ends(self, nodes: list[Node], as_float32: bool = False) -> tuple[dict[Value, Any], list[Value]]:
        """What the nodes have to be fed, and which of their results are needed afterwards."""
        used = Counter(value for node in nodes for value in self._reads[node])
        outputs = [value for node in nodes for value in node.outputs if self._demand[value] > used[value]]
        made = {value for node in nodes for value in node.outputs}
        inputs = {v: self._content(v) for v in used if v not in made and (as_float32 or _step(v) or self._is_fed(v))}
        if as_float32:
            inputs = {value: fed.astype(np.float32) if holds_floats(fed) else fed for value, fed in inputs.items()}
        return inputs, outputs

    def _fragment(self, nodes: list[Node], inputs: dict[Value, Any], outputs: list[Value]) -> Fragment:
        header, seeds = self._environment.header, self._environment.seeds
        return Fragment(header, nodes, inputs, outputs, self._wiring, seeds.stamp_node)

    def _load(self, fragment: Fragment, opset: int | None) -> Fragment:
        self._loaded.clear()
        try:
            self._environment.runtime.load(relabelled(fragment.model, opset, False) if opset else fragment.model)
        except (CrashError, HangError):
            raise
        except RunError as error:
            refusal = UnloadableError(str(error))
            refusal.blame = error.blame
            raise refusal from error
        return fragment

    def _evaluate(self, nodes: list[Node], as_float32: bool = False, opset: int | None = None) -> dict[Value, Any]:
        inputs, outputs = self._ends(nodes, as_float32)
        if not outputs:
            return {}
        key = (opset, *nodes, *outputs, *((value, getattr(fed, "dtype", object())) for value, fed in inputs.items()))
        fragment = self._loaded.pop(key, None) or self._load(self._fragment(nodes, inputs, outputs), opset)
        results = self._environment.runtime.run(dict(zip(fragment.feeds, inputs.values(), strict=True)), self._patience)
        if all(map(is_deterministic, nodes)):  # random ops have to start their draws afresh
            self._loaded[key] = fragment
        size = sum(getattr(result, "nbytes", 0) for result in results) // len(results)
        self._exports_per_part = max(2, min(4 * self._exports_per_part, _BYTES_PER_PART // (size + 1), _MAX_NODES))
        return dict(zip(outputs, results, strict=True))

    def _without_kernel(self, node: Node) -> dict[Value, Any] | None:
        """Compute a node as the revision before of its op, in float32, or else in onnx's reference evaluator."""
        from optimizer.edits.opset.revisions import is_plain

        schema = find_schema(node.op, node.opset)
        if schema and is_plain(node.op, schema.since_version) and not node.subgraphs:
            with suppress(UnloadableError):
                return self._evaluate([node], opset=schema.since_version - 1)
        contents = [self._content(value) for value in self._reads[node]]
        odd = [each.dtype for each in contents if holds_floats(each) and onnx_dtype(each.dtype) != TensorProto.FLOAT]
        if odd and node.op not in _TYPED_BY_OPERAND:
            try:
                results = self._evaluate([node], as_float32=True)
            except UnloadableError:
                pass
            else:
                self.lost_precision = True
                keeps = {value: node.op == "Cast" or not holds_floats(each) for value, each in results.items()}
                return {value: each if keeps[value] else each.astype(odd[0]) for value, each in results.items()}
        if node.subgraphs or not is_standard(node.proto.op_type, node.proto.domain):
            return None
        fragment = self._fragment([node], *self._ends([node]))
        outputs = run_in_reference_evaluator(fragment)
        return None if outputs is None else dict(zip(fragment.outputs, outputs, strict=False))

    def _recover(self, node: Node, error: RunError) -> dict[Value, Any]:
        if isinstance(error, UnloadableError):
            self._environment.unloadable.add(_kind(node))
        if isinstance(error.__cause__, MissingKernelError) and self._environment.lacks_kernels:
            try:
                if results := self._without_kernel(node):
                    return results
            except HangError:
                raise
            except RunError as other:
                error = other
        return self._give_up(node, error)

    def _give_up(self, node: Node, error: RunError) -> dict[Value, Any]:
        if self._environment.is_new(node) or not (isinstance(error, UnloadableError) or self._improvise):
            return dict.fromkeys(node.outputs, Failure(node, error))
        try:
            return self._make_up(node)
        except RunError as other:
            return dict.fromkeys(node.outputs, Failure(node, other))

    def _make_up(self, node: Node) -> dict[Value, Any]:
        self.made_up.update(node.outputs)
        like = next(map(self._content, self._reads[node]), None)
        return {value: made_up(value, like, self._uses, self._source) for value in node.outputs if self._demand[value]}

    def _finish(self, steps: Sequence[Step], results: dict[Value, Any]) -> None:
        for value, content in results.items():
            may_improvise = self._improvise and not (value.producer and self._environment.is_new(value.producer))
            if may_improvise and is_all_nan(content):
                self.made_up.add(value)
                content = self._source.rng.uniform(0.1, 0.9, content.shape).astype(content.dtype)
            if value in self._pins and holds_floats(content) and measure(self._pins[value], content, LOCAL).agrees:
                content = self._pins[value]
            self._known[value] = self._disturbed(value, content)
        self._release([value for step in steps for value in self._reads[step]])

    def _release(self, values: Sequence[Value]) -> None:
        for value in values:
            self._demand[value] -= 1
            if not self._demand[value]:
                self._known.pop(value, None)

    def _is_fed(self, value: Value) -> bool:
        return value.graph.owner is None and value.const is None and value.name in self._feeds and value.is_input

    def _content(self, value: Value) -> Any:
        if value in self._known:
            return self._known[value]
        if self._is_fed(value):
            self._known[value] = self._disturbed(value, self._feeds[value.name])
            return self._known[value]
        return stored.array() if isinstance(stored := stored_content(value), Tensor) else None

    def _disturbed(self, value: Value, content: Any) -> Any:
        if value not in self._noise or not holds_floats(content):
            return content
        errors = self._errors.standard_normal(content.shape, np.float32) * self._noise[value]
        with np.errstate(all="ignore"):
            disturbed = np.asarray(content + content * errors).astype(content.dtype)
            return np.where(np.isfinite(disturbed), disturbed, content)

    def _uses(self, value: Value) -> list[tuple[Node, int]]:
        return self._readers.get(value) or list(value.uses)


def _kind(node: Node) -> tuple[str, int]:
    return node.op, next((value.dtype for value in node.first_inputs if value), 0)


def _step(value: Value) -> Step | None:
    """What has to run for the value to be known."""
    if value.const is not None:
        return None
    return value.producer or (value if value.graph.owner is not None and value.is_input else None)
