"""Checking that a batch gives what the original gives for its samples."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from optimizer.edits.batches import Batch
from optimizer.errors import InconclusiveError
from optimizer.graph import Array, Node
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.tensor import holds_floats, onnx_dtype
from optimizer.inputs.probes import Probe
from optimizer.inputs.random_values import Style
from optimizer.ops.traits import is_deterministic
from optimizer.runtime.errors import CrashError, HangError, RunError
from optimizer.verify.edits.runner import Runner, unchecked
from optimizer.verify.edits.stacking import are_distinct, keeps_apart, measure_batch
from optimizer.verify.local.check import rounding_error
from optimizer.verify.tolerance import Difference, measure

_MAX_GROUPS = 64
"""Each is a run of the original."""
_MAX_SUSPECTS = 32
"""Each is a tensor that both models hand out."""
_CHAOS_MARGIN = 10


class _BatchRun(NamedTuple):
    """One batch, and the original's runs on its groups of samples."""

    model: Skeleton
    size: int
    whole: Probe
    groups: list[Probe]
    actual: dict[str, Any]
    parts: list[dict[str, Any]]


class BatchCheck:
    def __init__(self, runner: Runner, batch: Batch) -> None:
        self._runner, self._edit, self._batch = runner, runner.edit, batch
        self._axes = dict(axis.place for axis in batch.axes)
        self._flow = batch.flow(runner.edit)
        self._unsettled: dict[str, str] = {}
        """The outputs that are yet to be shown right, each with what stood in the way."""
        self._outputs = self._flow.outputs

    def run(self) -> list[int]:
        """Returns the batch sizes that were compared, or none if the axis is no batch.

        Raises a `RunError` if the model does not run with the batch, and an `OptError` if it is wrong or may be.
        """
        self._outputs = self._batched_outputs()
        self._unsettled = dict.fromkeys(self._outputs, "")
        if not self._outputs:
            return []
        group, new = self._batch.group, self._batch.axes[0].new
        sizes = [2 * group if new is None else min(new, _MAX_GROUPS * group)]
        self._judge(self._try(sizes[0], 0, "plain"))
        for turn, size in enumerate((2 * group + 1, 7 * group) if new is None and self._runner.is_cheap else (), 1):
            with suppress(RunError):  # a model may want whole groups
                self._judge(self._try(size, turn, "plain"))
                sizes.append(size)
        if self._unsettled:
            with suppress(RunError):
                self._judge(self._try(sizes[0], 3, "wide"))
        for output, obstacle in self._unsettled.items():
            if cause := self._flow.mixing(output, folded_only=self._batch.doubt == "if apart"):
                raise self._batch.refusal(output, cause)
            raise InconclusiveError(unchecked(f"the samples may mix in output '{output}', which {obstacle}"))
        return sizes

    def _batched_outputs(self) -> list[str]:
        if self._batch.doubt == "if apart":
            return self._apart_in_the_original(self._axes, self._batch.group)
        if self._batch.doubt == "if first axis mixes":
            first = next(axis for axis in self._edit.axes if axis.place == (self._batch.axes[0].place[0], 0))
            alike = [axis for axis in self._edit.axes if axis.place[1] == 0 and axis.old == first.old]
            if self._apart_in_the_original(dict(axis.place for axis in alike), first.old or first.new or 3):
                return []
        return self._outputs

    def _apart_in_the_original(self, axes: dict[str, int], size: int) -> list[str]:
        """The outputs in which the slices along these axes are samples. Where runs cannot tell, shapes do."""
        runner, original = self._runner, self._edit.original
        sizes = self._old_sizes() | dict.fromkeys(axes.items(), 2 * size)
        error = None
        for probe in runner.probes(sizes, batch=axes):
            orders = [range(size), range(size, 2 * size), [size - 1, *range(size - 1)], [size, *range(1, size)]]
            try:
                runs = [runner.run(original, _taken(probe, axes, order)) for order in orders]
            except RunError as failure:
                error = error or failure
                if isinstance(failure, CrashError | HangError) or not runner.loads:
                    break
                continue
            return [name for name in self._outputs if self._is_apart(name, [run[name] for run in runs], size)]
        raise runner.obstacle(error or RunError("its inputs are too large"))

    def _is_apart(self, output: str, results: list[Any], size: int) -> bool:
        is_regular = all(isinstance(each, np.ndarray) and each.shape == results[0].shape for each in results)
        if is_regular and not self._is_random(output) and are_distinct(results, self._runner.tolerance):
            return keeps_apart(results, size, self._runner.tolerance)
        is_followed = self._batch.doubt == "if apart"  # or else the flow is that of another axis
        return not is_followed or self._flow.mixing(output) == self._flow.mixing(output, folded_only=True)

    def _old_sizes(self) -> dict[tuple[str, int], int]:
        return {axis.place: axis.old or 0 for axis in self._edit.opened}

    def _try(self, size: int, turn: int, style: Style) -> _BatchRun:
        runner, batch, edit = self._runner, self._batch, self._edit
        sizes = self._old_sizes() | batch.at(size)
        is_taken = all(axis.new in (None, sizes[axis.place]) for axis in edit.axes if axis.place in sizes)
        model = edit.edited if is_taken else edit.at_old_sizes(batch.at(size))
        count = max(-(-size // batch.group), 2)
        drawn: list[Probe] = []

        def whole(probe: Probe) -> Probe:
            drawn[:] = [probe]
            return _taken(probe, self._axes, range(size))

        probes = runner.probes(sizes | batch.at(count * batch.group), turn, style, self._axes)
        run = runner.first_run(model, map(whole, probes))
        starts = range(0, count * batch.group, batch.group)
        groups = [_taken(drawn[0], self._axes, range(start, start + batch.group)) for start in starts]
        try:
            parts = [runner.run(edit.original, group) for group in groups]
        except RunError as error:
            raise runner.obstacle(error) from None
        return _BatchRun(model, size, run.probe, groups, run.outputs, parts)

    def _judge(self, batch_run: _BatchRun) -> None:
        """Settle the outputs that this run shows to be right, and refuse if it shows one to be wrong."""
        for output in self._outputs:
            difference = self._measure(batch_run, output)
            is_shown = difference.agrees and self._is_distinct(batch_run, output)
            if difference.agrees and (
                output not in self._unsettled or (is_shown and holds_floats(batch_run.actual[output]))
            ):
                self._unsettled.pop(output, None)
            elif obstacle := self._look_inside(batch_run, output, difference, is_shown):
                if output in self._unsettled or not (difference.agrees or self._is_random(output)):
                    self._unsettled[output] = obstacle
            else:
                self._unsettled.pop(output, None)

    def _look_inside(self, batch_run: _BatchRun, output: str, difference: Difference, is_shown: bool) -> str | None:
        """An output that is flat, discrete, random or chaotic is judged by the tensors that it is computed from.

        Returns what keeps it from being settled.
        """
        flow = self._flow
        if not difference.agrees and (cause := flow.mixing(output, folded_only=self._batch.doubt == "if apart")):
            raise self._batch.refusal(output, cause)
        frontier = [value.name for value in flow.frontier(output)]
        suspects = {value.name: node for node in flow.suspects(output)[:_MAX_SUSPECTS] for value in node.outputs}
        suspects = {} if difference.agrees else {name: node for name, node in suspects.items() if name}
        suspects |= {value.name: value.producer for value in flow.frontier(output) if value.producer}
        inside = self._with_inner_values(batch_run, list(suspects))
        wrong = [name for name in suspects if not self._measure(inside, name).agrees]
        is_clear = all(name not in wrong and self._is_distinct(inside, name) for name in frontier)
        noise = None
        if not difference.agrees or wrong:
            noise = self._noise(batch_run, output, difference)
        if any(name in wrong for name in frontier) and not noise:
            cause = flow.mixing(output) or f"they first differ at {_named(suspects[wrong[0]])}"
            raise self._batch.refusal(output, cause if difference.agrees else f"it {difference}, and {cause}")
        if difference.agrees:
            hint = "is the same for all of them; pass --input-data with samples that give different results"
            return None if is_clear or is_shown else hint
        if noise and is_clear:
            return None
        if noise:
            doubtful = next(name for name in frontier if name in wrong or not self._is_distinct(inside, name))
            return f"{noise}, so no run can clear {_named(suspects[doubtful])}"
        if difference.unlike:
            raise self._batch.refusal(output, f"it {difference}")
        return f"{difference}, though no node is seen to mix them; pass --rtol if that is rounding"

    def _with_inner_values(self, batch_run: _BatchRun, names: list[str]) -> _BatchRun:
        if set(names) <= set(batch_run.actual):
            return batch_run
        try:
            actual = self._runner.run(batch_run.model, batch_run.whole, names)
            parts = [self._runner.run(self._edit.original, group, names) for group in batch_run.groups]
        except RunError as error:
            raise self._runner.obstacle(error) from None
        return batch_run._replace(actual=actual, parts=parts)

    def _noise(self, batch_run: _BatchRun, output: str, seen: Difference) -> str | None:
        """Why the output may differ although no samples mix."""
        if self._is_random(output):
            return "is random"
        if seen.agrees or seen.unlike:
            return None
        rng = np.random.default_rng(0)

        def nudged(fed: Array) -> Array:
            error = 4 * rounding_error(onnx_dtype(fed.dtype)) * rng.choice((-1, 1), fed.shape)
            return np.asarray(fed * (1 + error)).astype(fed.dtype)

        with suppress(RunError):
            feeds = batch_run.groups[0].feeds
            changes = {name: nudged(feeds[name]) for name in self._axes if holds_floats(feeds[name])}
            probe = batch_run.groups[0]._replace(feeds=feeds | changes)
            result = self._runner.run(self._edit.original, probe)[output]
            moved = measure(batch_run.parts[0][output], result, self._runner.tolerance)
            if moved.unlike or moved.absolute * _CHAOS_MARGIN >= seen.absolute:
                return "amplifies rounding"
        return None

    def _is_random(self, output: str) -> bool:
        return self._runner.seeds.are_needed and not all(map(is_deterministic, self._flow.upstream(output)))

    def _measure(self, batch_run: _BatchRun, name: str) -> Difference:
        parts = [part[name] for part in batch_run.parts]
        return measure_batch(parts, batch_run.actual[name], batch_run.size, self._batch.group, self._runner.tolerance)

    def _is_distinct(self, batch_run: _BatchRun, name: str) -> bool:
        return are_distinct([part[name] for part in batch_run.parts], self._runner.tolerance)


def _named(node: Node) -> str:
    return f"the {node.op} node '{node.label}'"


def _taken(probe: Probe, axes: dict[str, int], samples: Sequence[int]) -> Probe:
    taken = {name: np.take(probe.feeds[name], samples, axis) for name, axis in axes.items()}
    return probe._replace(feeds=probe.feeds | taken)
