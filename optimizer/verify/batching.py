"""Proving that two models which agree on single samples agree on a batch of them."""

from collections.abc import Mapping

from optimizer.graph import Value
from optimizer.graph.proto.declarations import is_disproved
from optimizer.graph.proto.write import Skeleton
from optimizer.io.load import build_model
from optimizer.shapes import find_contradiction


def are_batched_alike(first: Skeleton, second: Skeleton, batch: Mapping[str, int]) -> bool:
    """`batch` has the one dynamic axis of each input."""
    axes = _stacking_axes(first, batch)
    return axes is not None and axes == _stacking_axes(second, batch)


def _stacking_axes(skeleton: Skeleton, batch: Mapping[str, int]) -> list[int | None] | None:
    """For each output, the axis along which the results of single samples follow each other. None if unproven.

    The file is read afresh and at fixed sizes, so nothing that the rules assumed or inferred enters the proof.
    """
    from optimizer.edits.interface import with_sizes
    from optimizer.edits.samples import MARKED_SIZE, SampleFlow

    many = build_model(with_sizes(skeleton, dict.fromkeys(batch.items(), MARKED_SIZE)))
    axes = SampleFlow(many, batch, 1).stacking_axes()
    if None in axes or find_contradiction(many):
        return None
    one = build_model(with_sizes(skeleton, dict.fromkeys(batch.items(), 1)))
    declared = {info.name: info for info in (*skeleton.proto.graph.value_info, *skeleton.proto.graph.output)}

    def scales(single: Value, value: Value) -> bool:
        """Whether all that depends on the number of samples is a multiple of it."""
        if value.static_shape is None or (value.name in declared and is_disproved(declared[value.name], value)):
            return False
        per_sample = [
            facts and tuple(n // MARKED_SIZE if isinstance(n, int) and n % MARKED_SIZE == 0 else n for n in facts)
            for facts in (value.shape, value.data)
        ]
        return [single.shape, single.data] == per_sample

    pairs = zip(one.graph.values(), many.graph.values(), strict=True)
    return axes if all(scales(*pair) for pair in pairs if pair[0].name and pair[0].const is None) else None
