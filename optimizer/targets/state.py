"""State: a graph output and a graph input that are one persistent buffer."""

from collections.abc import Sequence

from optimizer.errors import UsageError, concerning, unknown_name
from optimizer.graph import Model, Value
from optimizer.graph.tensor import dtype_name
from optimizer.targets.target import Target


def with_state(target: Target, model: Model, pairs: Sequence[tuple[str, str]]) -> Target:
    """The target with these (output, input) pairs as its state, once they are checked against the model."""
    outputs = {value.name: value for value in model.graph.outputs}
    inputs = {value.name: value for value in model.graph.inputs if value.const is None}
    state: list[tuple[str, str]] = []
    for output, source in dict.fromkeys((output, source) for output, source in pairs):
        with concerning(f"--state {output}={source}"):
            if output not in outputs and output in inputs and source in outputs:
                raise UsageError(f"the output comes first; write {source}={output}")
            if output not in outputs:
                raise unknown_name("output", output, outputs)
            if source not in inputs:
                raise unknown_name("input", source, inputs)
            if clash := next((pair for pair in state if pair[0] == output or pair[1] == source), None):
                raise UsageError(f"one of the two is already in the pair {'='.join(clash)}")
            _check_same_buffer(outputs[output], inputs[source])
        state.append((output, source))
    return target._replace(state=tuple(state))


def _check_same_buffer(new: Value, old: Value) -> None:
    if new.container is not None or old.container is not None:
        raise UsageError("state must be a tensor")
    if new.dtype and new.dtype != old.dtype:
        raise UsageError(f"the output is {dtype_name(new.dtype)} but the input is {dtype_name(old.dtype)}")
    if new.shape is None or old.shape is None:
        return
    # Sizes that differ by a fixed amount can never be equal; unrelated dynamic ones may be.
    differences = (a - b for a, b in zip(new.shape, old.shape, strict=True))
    if new.rank != old.rank or any(isinstance(difference, int) and difference for difference in differences):
        raise UsageError(f"the output has shape {list(new.shape)} but the input has {list(old.shape)}")
