"""The dynamic axes of a model's inputs, and the names that the model declares for them."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from onnx import ValueInfoProto

from optimizer.graph import Dim, Graph, Shape
from optimizer.graph.dims import UNNAMED, symbols, unnamed_symbol
from optimizer.shapes.declared import is_fixed

Sizes: TypeAlias = dict[str, int]
"""By declared name. An entry under an axis's own symbol, such as `x[1]`, sets that axis apart from its namesakes."""


class Axes:
    """A name on several inputs suggests equal sizes. It does not prove them."""

    def __init__(self, graph: Graph) -> None:
        self.shapes: dict[str, Shape | None] = {}
        """Of each input that has to be fed, with a symbol of its own for each dynamic axis."""
        self.members: dict[str, list[str]] = {}
        """The symbols of the axes that go by each name. An axis without a name goes by its symbol."""
        self._owners: dict[str, str] = {}
        """For each symbol that inference uses, that of the first axis which it stands for."""
        for value in graph.required_inputs:
            tensor = graph.inputs[value].type.tensor_type
            labels = [dim.dim_param for dim in tensor.shape.dim]
            shape: list[Dim] = []
            for axis, dim in enumerate(tensor.shape.dim):
                shape.append(dim.dim_value if is_fixed(dim) else unnamed_symbol(value.name, axis))
                for own in symbols(shape[-1]):
                    # A name that one input repeats, as in [dynamic, 3, dynamic, dynamic], often means "any size".
                    is_named = dim.dim_param.strip() not in UNNAMED and labels.count(dim.dim_param) == 1
                    self.members.setdefault(dim.dim_param if is_named else own, []).append(own)
                    for inferred in symbols(value.shape[axis]) if value.shape else ():
                        self._owners.setdefault(inferred, own)
            self.shapes[value.name] = tuple(shape) if tensor.HasField("shape") else None
        self.shared = {name: members for name, members in self.members.items() if len(members) > 1}
        self._names = {own: name for name, members in self.members.items() for own in members}

    def symbols(self, dim: Dim) -> list[str]:
        """The symbols of the axes that a dimension depends on."""
        return [self._owners.get(inferred, inferred) for inferred in symbols(dim)]

    def names(self, dim: Dim) -> list[str]:
        """The names of the sizes that a dimension depends on."""
        return list(dict.fromkeys(self._names.get(own, own) for own in self.symbols(dim)))

    def has_namesakes(self, own: str) -> bool:
        return self._names.get(own) in self.shared

    def resolved(self, sizes: Sizes) -> Mapping[str, int]:
        """The sizes as `dims.evaluate` needs them."""
        return _Resolved(sizes, self._names, self._owners)

    def sizes_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        """The first of these inputs that has a name sets its size for the inputs that are left out."""
        sizes: Sizes = {}
        for name, shape in shapes.items():
            for dim, size in zip(self.shapes.get(name) or (), shape, strict=False):
                for own in symbols(dim):
                    sizes.setdefault(self._names[own], size)
                    sizes[own] = size
        return sizes

    def are_unequal(self, sizes: Sizes) -> bool:
        """Whether two axes of one name differ."""
        return any(sizes.get(own, sizes[name]) != sizes[name] for name, each in self.shared.items() for own in each)


def declared_sizes(info: ValueInfoProto, sizes: Mapping[str, int]) -> list[int | None] | None:
    """The shape that is declared, at these sizes of the inputs."""
    tensor = info.type.tensor_type
    shape = [dim.dim_value if dim.dim_value > 0 else sizes.get(dim.dim_param) for dim in tensor.shape.dim]
    return shape if tensor.HasField("shape") else None


class _Resolved(Mapping[str, int]):
    def __init__(self, sizes: Sizes, names: Mapping[str, str], owners: Mapping[str, str]) -> None:
        self._sizes, self._names, self._owners = sizes, names, owners

    def __getitem__(self, key: str) -> int:
        own = self._owners.get(key, key)
        return self._sizes[own if own in self._sizes else self._names[own]]

    def __iter__(self) -> Iterator[str]:
        return iter({*self._sizes, *self._names, *self._owners})

    def __len__(self) -> int:
        return sum(1 for _ in self)
