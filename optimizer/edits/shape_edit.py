"""What an edit of the input shapes asks of a graph that the file did not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from onnx import TensorShapeProto

from optimizer.edits.interface import required_input_names, with_sizes
from optimizer.errors import UsageError
from optimizer.graph.dims import UNNAMED
from optimizer.graph.proto.write import Skeleton
from optimizer.io.load import build_model
from optimizer.shapes import find_contradiction
from optimizer.shapes.declared import is_fixed

Place: TypeAlias = tuple[str, int]
"""An input and one of its axes."""


class Axis(NamedTuple):
    """An axis of an input. A size of None is dynamic."""

    place: Place
    old: int | None
    new: int | None
    name: str = ""

    @property
    def is_opened(self) -> bool:
        """Whether it now takes a size that the original refuses."""
        return self.old not in (None, self.new)

    @property
    def family(self) -> object:
        """Axes of one family are taken to change together."""
        return self.name or (self.old, self.new)

    def __str__(self) -> str:
        return f"axis {self.place[1]} of '{self.place[0]}'"


class ShapeEdit:
    def __init__(self, original: Skeleton, edited: Skeleton, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
        """`shapes` are those that the user gave, for the names in them."""
        self.original, self.edited = original, edited
        self.axes: list[Axis] = []
        required = set(required_input_names(edited.proto.graph))
        for old, new in zip(original.proto.graph.input, edited.proto.graph.input, strict=True):
            before, after = (info.type.tensor_type.shape.dim for info in (old, new))
            for index, dim in enumerate(after if new.name in required else ()):
                was = before[index] if before else TensorShapeProto.Dimension()
                given = shapes[new.name][index] if new.name in shapes else None
                name = given if isinstance(given, str) else was.dim_param
                self.axes.append(Axis((new.name, index), _size(was), _size(dim), "" if name in UNNAMED else name))
        self.opened = [axis for axis in self.axes if axis.is_opened]
        self.freed = [axis for axis in self.opened if axis.new is None]

    def at_old_sizes(self, changes: Mapping[Place, int | None]) -> Skeleton:
        """The graph with the opened axes as they were, but for these changes."""
        return with_sizes(self.edited, {**{axis.place: axis.old for axis in self.opened}, **changes})

    def freed_families(self) -> list[list[Axis]]:
        """The leading axis is a family apart, since sizes that are left unnamed may be equal by chance."""
        families: dict[object, list[Axis]] = {}
        for axis in self.freed:
            families.setdefault((axis.family, not axis.name and axis.place[1] == 0), []).append(axis)
        return list(families.values())

    def other_sizes(self, family: Sequence[Axis]) -> Iterator[dict[Place, int]]:
        """Sizes of all freed axes that move these off their old ones: alone, with their like, or with all others."""
        old = {axis.place: axis.old or 0 for axis in self.freed}
        seen = []
        for moved in (family, [axis for axis in self.freed if axis.old == family[0].old], self.freed):
            # Smaller comes first: it is cheaper, and a table of positions may end at the size that was fixed.
            for factor, step in ((0.5, 0), (2, 0), (1, 32)):
                sizes = old | {axis.place: math.ceil(old[axis.place] * factor) + step for axis in moved}
                # A size of 1 shows nothing, since it is broadcast to the size that is built in.
                if sizes not in seen and sizes[family[0].place] not in (0, 1, family[0].old):
                    seen.append(sizes)
                    yield sizes


def refuse_false_freedom(edit: ShapeEdit) -> None:
    """Refuse to declare fixed dimensions dynamic if the graph has their sizes built in, as a Reshape often does."""
    for family in edit.freed_families():
        tried = list(edit.other_sizes(family))
        contradictions = (find_contradiction(build_model(with_sizes(edit.edited, sizes))) for sizes in tried)
        if (first := next(contradictions, None)) and all(contradictions):
            raise UsageError(
                f"--input-shape: the graph has sizes built in, so {family[0]} cannot be made dynamic; "
                f"at size {tried[0][family[0].place]}, {first}"
            )


def _size(dim: TensorShapeProto.Dimension) -> int | None:
    return dim.dim_value if is_fixed(dim) else None
