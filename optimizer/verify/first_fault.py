"""Finding the node at which another runtime starts to fail, by giving it ever shorter beginnings of the model."""

from bisect import bisect_left

from optimizer.edits.extract import extract
from optimizer.edits.interface import required_input_names
from optimizer.errors import UsageError
from optimizer.graph import Node
from optimizer.graph.proto.write import Skeleton
from optimizer.io.load import build_model
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import RunError
from optimizer.runtime.files import as_file
from optimizer.verify.runs.records import Rerun
from optimizer.verify.settings import VerifySettings
from optimizer.verify.tolerance import END_TO_END, measure, worst

_LEAST_SHARE = 0.1
"""A tensor is wrong once its error is this share of the outputs', so that mere rounding is not blamed."""


def first_faulty_node(runtime: Runtime, settings: VerifySettings, model: Skeleton, failure: Rerun) -> Node | None:
    """None if the runtime does not even take the model's inputs, or the fault needs the whole model."""
    nodes = [node for node in build_model(model).graph.nodes if node.op != "Constant"]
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
