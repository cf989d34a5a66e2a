"""Which of the axes that an edit opens are a batch. A model does not say, so names, readers and position decide."""

import re
from typing import Literal, NamedTuple, TypeAlias

from optimizer.edits.samples import MARKED_SIZE, SampleFlow
from optimizer.edits.shape_edit import Axis, Place, ShapeEdit
from optimizer.errors import UsageError
from optimizer.graph import Value
from optimizer.io.load import build_model
from optimizer.ops.traits import RECURRENT
from optimizer.shapes import find_contradiction

_BATCH_NAME = re.compile(r"batch|^bs$", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"seq|len|time|frame|step|token|point|node|height|width|^[thw]$", re.IGNORECASE)

Doubt: TypeAlias = Literal["if apart", "if first axis mixes"]
"""An axis is a batch only for outputs in which the original keeps its slices apart, or only if axis 0 is none."""


class Batch(NamedTuple):
    axes: list[Axis]
    """At most one of each input. The first is opened."""
    doubt: Doubt | None = None

    @property
    def group(self) -> int:
        """How many samples the original takes at once."""
        return self.axes[0].old or 1

    def at(self, size: int) -> dict[Place, int]:
        return {axis.place: size for axis in self.axes}

    def joined(self, others: list[Axis]) -> "Batch":
        axes = {axis.place[0]: axis for axis in self.axes}
        for axis in others:
            if axis.old in (None, self.group):
                axes.setdefault(axis.place[0], axis)
        return self._replace(axes=list(axes.values()))

    def flow(self, edit: ShapeEdit) -> SampleFlow:
        model = build_model(edit.at_old_sizes(self.at(MARKED_SIZE * self.group)))
        return SampleFlow(model, dict(axis.place for axis in self.axes), self.group)

    def refusal(self, output: str, cause: str) -> UsageError:
        how = "one by one" if self.group == 1 else f"in groups of {self.group}"
        return UsageError(
            f"--input-shape: with another batch on {self.axes[0]}, output '{output}' is not what the original gives "
            f"for the samples {how}: {cause}. If that axis is no batch, call it 'length'"
        )


def find_batches(edit: ShapeEdit) -> list[Batch]:
    roles = _recurrent_roles(edit)
    found: list[Batch] = []
    for axis in edit.opened:
        if axis.old and _is_batch(axis, roles):
            _add(found, Batch([axis]), edit, roles)
    for axis in edit.opened:
        (name, index), is_length = axis.place, _is_length(axis, roles)
        own = [other for other in edit.axes if other.place[0] == name]
        if axis.old and index == 0 and not is_length:
            _add(found, Batch([axis], None if axis.old == 1 else "if apart"), edit, roles)
        elif axis.old == 1 and index == 1 and len(own) > 2 and not is_length and not _is_batch(own[0], roles):
            if _is_length(own[0], roles):
                _add(found, Batch([axis]), edit, roles)
            elif own[0].old != 1:
                _add(found, Batch([axis], "if first axis mixes"), edit, roles)
    return found


def _add(found: list[Batch], batch: Batch, edit: ShapeEdit, roles: dict[Place, str]) -> None:
    """With the axes of other inputs that change along with it, unless its input has a batch already."""
    [first] = batch.axes
    taken = {axis.place[0] for each in found if each.doubt != "if apart" for axis in each.axes}
    if first.place[0] in taken or any(first in each.axes for each in found):
        return

    def goes_along(axis: Axis) -> bool:
        if axis.is_opened:
            return axis.family == first.family and (bool(axis.name) or not _is_length(axis, roles))
        is_leading = axis.place[1] == 0 and axis.new is not None and not _is_length(axis, roles)
        fits = axis.new in (None, first.new) and (is_leading or _is_batch(axis, roles))
        return axis.old is None and (fits or (bool(axis.name) and axis.name == first.name))

    others = [axis for axis in edit.axes if axis.place[0] not in taken and goes_along(axis)]
    found.append(batch.joined(sorted(others, key=lambda axis: not _is_batch(axis, roles))))


def _is_batch(axis: Axis, roles: dict[Place, str]) -> bool:
    is_read_as_one = roles.get(axis.place) == "batch" and not _LENGTH_NAME.search(axis.name)
    return is_read_as_one or bool(_BATCH_NAME.search(axis.name))


def _is_length(axis: Axis, roles: dict[Place, str]) -> bool:
    return not _is_batch(axis, roles) and (roles.get(axis.place) == "time" or bool(_LENGTH_NAME.search(axis.name)))


def _recurrent_roles(edit: ShapeEdit) -> dict[Place, str]:
    """The input axes that a recurrent op takes for its batch, and those that it takes for time beside such a one."""
    if not any(node.op_type in RECURRENT for node in edit.edited.proto.graph.node):
        return {}
    ranks = {name: index + 1 for name, index in (axis.place for axis in edit.axes)}
    leading = {axis.place: None for axis in edit.axes if axis.place[1] < min(2, ranks[axis.place[0]] - 1)}
    graph = build_model(edit.at_old_sizes(leading | {axis.place: None for axis in edit.opened})).graph
    places: dict[object, list[Place]] = {}
    for value in graph.required_inputs:
        for index, dim in enumerate(value.shape or ()):
            if not isinstance(dim, int):
                places.setdefault(dim, []).append((value.name, index))
    roles: dict[Place, str] = {}
    for node in graph.nodes:
        if node.op in RECURRENT:
            time = 1 if node.attr("layout") else 0
            for operand in (node.input(), *node.inputs[5:7]):
                shape = operand.shape if operand and operand.rank == 3 else None
                if shape and (batch := places.get(shape[1 - time])):
                    roles |= dict.fromkeys(batch, "batch")
                    if operand is node.input():
                        roles = dict.fromkeys(places.get(shape[time], ()), "time") | roles
    return roles


def refuse_mixed_batches(edit: ShapeEdit) -> None:
    """Refuse an edit if shapes alone show that the samples of its batch do not stay apart."""
    for batch in find_batches(edit):
        if batch.doubt != "if first axis mixes" and batch.axes[0].new != 0:
            flow = batch.flow(edit)
            for output in flow.outputs:
                if cause := flow.mixing(output, folded_only=batch.doubt is not None):
                    raise batch.refusal(output, cause)


def refuse_split_samples(edit: ShapeEdit) -> None:
    """Refuse a size at which a Reshape to [-1, n] cuts each sample into several, and an output has a row for each."""
    resized = [axis for axis in edit.opened if axis.place[1] and axis.old != 1 and not _is_batch(axis, {})]
    inputs = {axis.place[0] for axis in resized}
    batch = next((a for a in edit.axes if a.place[1] == 0 and a.place[0] in inputs and not _is_length(a, {})), None)
    if batch is None or not any(node.op_type == "Reshape" for node in edit.edited.proto.graph.node):
        return
    count = batch.old or batch.new or 1
    sizes = {axis.place: 2 * (axis.old or 0) if axis.new is None else axis.new for axis in resized}
    old, new = (build_model(edit.at_old_sizes({batch.place: count, **changes})) for changes in ({}, sizes))

    def is_split(before: Value, after: Value) -> bool:
        rows = [value.shape[0] if value.shape else None for value in (before, after)]
        return rows[0] == count and isinstance(rows[1], int) and rows[1] != count

    outputs = zip(new.graph.output_infos, old.graph.outputs, new.graph.outputs, strict=True)
    output = next((info.name for info, before, after in outputs if is_split(before, after)), None)
    if output is None or find_contradiction(new):
        return
    for before, after in zip(old.graph.nodes, new.graph.nodes, strict=True):
        is_reshape = after.op == "Reshape" and (after.input().shape or ())[:1] == (count,)
        if is_reshape and is_split(before.output, after.output):
            raise UsageError(
                f"--input-shape: the Reshape node '{after.label}' has the size of a sample built in, so with another "
                f"size on {resized[0]}, output '{output}' no longer has one row for each sample. "
                f"If {batch} is no batch, call it 'length'"
            )
