"""Whether the original itself turns rounding errors into differences as large as those seen."""

from collections.abc import Sequence
from typing import Any

from optimizer.graph import Model, Node, Value
from optimizer.graph.tensor import is_float
from optimizer.graph.wiring import Wiring, as_it_is, as_it_was, reads
from optimizer.ops.traits import MEASURES
from optimizer.verify.local.check import LocalCheck, draws_for, rounding_error
from optimizer.verify.runs.interpreter import Failure
from optimizer.verify.runs.records import Rerun
from optimizer.verify.tolerance import Difference, measure, worst

_MAX_NOISY_VALUES = 24
_DRAWS = 4
_MARGIN = 10
"""Chaotic outputs scatter, so one draw can land this many times nearer than another."""


def output_differences(
    local: LocalCheck, model: Model, rerun: Rerun, wiring: Wiring, **options: Any
) -> dict[str, Difference]:
    """Compare a state of the graph with what the original's file gave."""
    outputs = [value for value in wiring(model.graph.sink) if value]
    expected = local.baseline.search.outputs_afresh(rerun.run)
    _, contents = next(local.interpreter(rerun.run.probe, wiring, **options).compute([outputs]))
    return {
        info.name: Difference(False, unlike="cannot be computed")
        if isinstance(content, Failure)
        else measure(expected[info.name], content, local.baseline.tolerance)
        for info, content in zip(model.graph.output_infos, contents, strict=True)
    }


def first_unexplained(local: LocalCheck, model: Model, failing: list[Rerun], places: Sequence[Value]) -> Rerun | None:
    """The first rerun whose differences rounding does not account for. Of those that are alike, the worst decides."""
    failing = [rerun for rerun in failing if not _steps_explain(local, model, rerun)]
    by_size = sorted(failing, key=lambda rerun: worst(rerun.differences.values()).relative)
    kinds = {tuple((each.agrees, each.unlike) for each in rerun.differences.values()): rerun for rerun in by_size}
    return next((rerun for rerun in kinds.values() if not _rounding_explains(local, model, rerun, places)), None)


def _steps_explain(local: LocalCheck, model: Model, rerun: Rerun) -> bool:
    """Whether the outputs agree once no tile's last digit can tip a rounding step."""
    if not (pins := local.pins(rerun.run.probe)):
        return False
    return all(each.agrees for each in output_differences(local, model, rerun, as_it_is, pins=pins).values())


def _rounding_explains(local: LocalCheck, model: Model, rerun: Rerun, places: Sequence[Value]) -> bool:
    """Put errors no larger than rounding into the original, at its inputs and at some of `places`, and watch it move.

    This excuses nothing by itself. It is asked only once every change has been confirmed on its own.
    """
    measured = {local.claims[index].old: error for index, error in local.errors.items() if error}
    candidates = [value for value in dict.fromkeys(places) if value.const is None and value.graph is model.graph]
    candidates = [value for value in candidates if is_float(value.dtype) or not value.dtype]
    data = _computed_from_elements(model, local.baseline.nodes)
    # Resize's scales and their kin are exact, and a scale of 0.999 would lose a channel.
    candidates = [value for value in candidates if value in data or (value.rank or 0) > 1]
    inexact = [value for value in candidates if value in measured]
    chosen = [*model.graph.required_inputs, *_spread(inexact), *_spread(candidates)]
    noise = {value: max(4 * rounding_error(value.dtype), 2 * measured.get(value, 0.0)) for value in chosen}
    unexplained = {name: seen for name, seen in rerun.differences.items() if not seen.agrees}
    for draw in range(max([_DRAWS, *(draws_for(rerun.run.outputs[name]) for name in unexplained)])):
        moved = output_differences(local, model, rerun, as_it_was, noise=noise, draw=draw)
        unexplained = {name: seen for name, seen in unexplained.items() if not _is_as_large(moved[name], seen)}
        if not unexplained:
            return True
    return False


def _computed_from_elements(model: Model, nodes: list[Node]) -> set[Value]:
    """The original's values that depend on more than constants and sizes."""
    found = set(model.graph.inputs)
    for node in nodes:
        if node.op not in MEASURES and not found.isdisjoint(reads(node, as_it_was)):
            found.update(node.outputs)
    return found


def _spread(values: list[Value]) -> list[Value]:
    return values[:: len(values) // _MAX_NOISY_VALUES + 1]


def _is_as_large(moved: Difference, seen: Difference) -> bool:
    if seen.unlike or moved.unlike:
        overflows = "NaN" in moved.unlike and not seen.unlike
        return overflows or "shape" in moved.unlike or moved.unlike == seen.unlike
    return moved.absolute * _MARGIN >= seen.absolute
