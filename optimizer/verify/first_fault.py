"""Finding the node at which another runtime starts to fail."""

from bisect import bisect_left

from optimizer.edits.extract import extract
from optimizer.edits.interface import required_input_names
from optimizer.errors import UsageError
from optimizer.graph import Node
from optimizer.graph.proto.write import Skeleton
from optimizer.io.load import build_model
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import HangError, RunError
from optimizer.runtime.files import as_file
from optimizer.verify.runs.records import Rerun
from optimizer.verify.settings import VerifySettings
from optimizer.verify.tolerance import END_TO_END, measure, worst

_LEAST_SHARE = 0.1
"""A tensor is wrong once its error is this share of the outputs', so that mere rounding is not blamed."""


def place_of_fault(
    runtime: Runtime, settings: VerifySettings, model: Skeleton, failure: Rerun
) -> tuple[str | None, str]:
    """The op, and words that say where. The runtime's own message counts first."""
    error, graph = failure.error or RunError(), build_model(model).graph
    if error.op:
        return error.op, f" at {error.op}"
    if error.node in [value.name for value in graph.inputs]:
        return None, f" at input '{error.node}'"
    # A runtime may add to the name of a node that it has taken apart.
    named = [node for node in graph.walk() if error.node and node.name and error.node.startswith(node.name)]
    node = max(named, key=lambda each: len(each.name), default=None)
    if node is None and not isinstance(error, HangError):
        node = _first_faulty(runtime, settings, model, [each for each in graph.nodes if each.op != "Constant"], failure)
    return (node.op, f" at {node.op} node '{node.label}'") if node else (None, "")


def _first_faulty(
    runtime: Runtime, settings: VerifySettings, model: Skeleton, nodes: list[Node], failure: Rerun
) -> Node | None:
    """Gives the runtime ever shorter beginnings of the model."""
    least = worst(failure.differences.values()).relative * _LEAST_SHARE

    def fails(count: int) -> bool:
        head = set(nodes[:count])
        made = [value for node in nodes[:count] for value in node.outputs]
        ends = [value.name for value in made if not head.issuperset(value.readers)]
        part = extract(model, (), ends)
        feeds = {name: failure.run.probe.feeds[name] for name in required_input_names(part.proto.graph)}
        try:
            with as_file(part) as file:
                runtime.open(file)
                found = runtime.run(feeds)
        except RunError:
            return failure.error is not None
        if failure.error:
            return False
        pairs = zip(reference.evaluate(part, feeds), found, strict=False)
        difference = worst(measure(expected, actual, END_TO_END) for expected, actual in pairs)
        return not difference.agrees and (bool(difference.unlike) or difference.relative >= least)

    with settings.runtime() as reference:
        try:
            index = bisect_left(range(1, len(nodes) + 1), True, key=fails)
        except (RunError, UsageError):  # some beginning cannot be cut out, or has no reference
            return None
    return nodes[index] if index < len(nodes) else None
