"""The default policy: contiguous views on any axis, and elementwise ops in place, wherever the peak does not rise.

Tensors of one size are first chained into cells, which never costs memory. Then cells are put inside larger ones,
which may: the larger cell has to live as long as all that it holds.
"""

from bisect import bisect_right

from optimizer.graph import Node, Value
from optimizer.memory.edges import Edge, is_marked_copy
from optimizer.memory.layout import compact_size, is_contiguous, offset_of, shape_of
from optimizer.memory.liveness import LiveBytes
from optimizer.memory.views import Link, Views
from optimizer.ops.registry import OPS
from optimizer.ops.traits import is_training

_MAX_CELLS_COMPARED = 512
_RAISES_PEAK = "a view would keep the larger tensor in memory for longer, and raise the peak"


class _Cell:
    """Tensors that take the very same bytes."""

    __slots__ = ("anchor", "external", "first", "inner", "last", "lent_until", "offset", "root", "span", "writes")

    def __init__(self, anchor: Value, first: int, last: int, external: str | None) -> None:
        self.anchor = anchor
        """The tensor that the others are views of."""
        self.first, self.last = first, last
        self.external = external
        self.writes: list[int] = []
        """The steps that overwrite the cell."""
        self.lent_until = -1
        """Up to this step the cell can be a view at no cost, so overwriting it would only force a copy."""
        self.root, self.offset = self, 0
        self.inner = [self]
        """For a root, all the cells in it."""
        self.span = first, last
        """For a root, the steps during which one of them is live."""


def choose_views(views: Views) -> None:
    planner = _Planner(views)
    planner.chain_cells()
    planner.nest_cells()
    for value, cell in planner.cells.items():
        if value is not cell.anchor:
            views.links[value] = Link(cell.anchor, None)


def overwrite_between_views(views: Views) -> None:
    """Run elementwise ops in place where that disturbs none of another policy's views, and costs no memory."""
    moved = {value for edge in views.all_edges() for value in (edge.source, edge.result)}
    roots = {value: place.root for value, place in views.locate_all().items()}
    anchors: dict[Value, Value] = {}
    for step, node in reversed(list(enumerate(views.lifetimes.steps))):
        for source in _replaceable_inputs(views, node):
            is_free = source not in moved and source not in views.external and views.lifetimes.last[source] == step
            if is_free and compact_size(roots[node.output], None) == compact_size(source, None):
                anchors[source] = anchors.get(node.output, node.output)
                views.links[source] = Link(anchors[source], None)
                views.overwrites[node.output] = source
                break


def _replaceable_inputs(views: Views, node: Node) -> list[Value]:
    """The inputs that the node could write its result over, if nothing else needed them."""
    if not node.outputs or not can_run_in_place(node):
        return []
    result, planned = node.output, views.lifetimes.first
    if result not in planned or result.name in views.new_state or not views.element(result):
        return []
    return [
        source
        for source in node.inputs[: 1 if node.op == "BatchNormalization" else None]
        if source is not None and source in planned and source.graph is node.graph
        if source.shape == result.shape and views.element(source) == views.element(result)
    ]


def can_run_in_place(node: Node) -> bool:
    if node.op == "BatchNormalization":
        return not is_training(node)
    return OPS[node.op].in_place and not node.unfamiliar and not is_marked_copy(node)


class _Planner:
    def __init__(self, views: Views) -> None:
        self._views = views
        self.cells: dict[Value, _Cell] = {}
        self._nestings: list[tuple[int, list[Edge]]] = []
        self._overwritten: set[_Cell] = set()
        """The roots in which some cell is overwritten."""

    def chain_cells(self) -> None:
        views = self._views
        for step, node in enumerate(views.lifetimes.steps):
            edges = views.edges.get(node)
            if edges and edges[0].kind == "reshape":
                self._chain_reshape(edges[0])
            elif edges:
                self._note_nesting(step, edges)
            else:
                self._chain_in_place(step, node)

    def nest_cells(self) -> None:
        """First take the views that lower the load around them, then those that stay under the peak that results."""
        if not self._nestings:
            return
        views = self._views
        cells = [self._cell(value) for value in views.lifetimes.first]
        blocks = ((*cell.span, self._size(cell)) for cell in dict.fromkeys(cells))
        load = LiveBytes(len(views.lifetimes.steps), blocks)
        # A crop first: if its result were in a Concat already, it could not be a view of its source.
        # Only a join into a graph output goes before that, since it takes its parts out of the arena altogether.
        waiting = sorted(self._nestings, key=lambda nesting: self._turn(nesting[1][0]))
        waiting = [(step, self._nest_some(step, edges, load, 0)) for step, edges in waiting]
        peak = load.peak()
        for step, edges in waiting:
            views.copies.update(dict.fromkeys(self._nest_some(step, edges, load, peak), _RAISES_PEAK))

    def _turn(self, edge: Edge) -> int:
        if edge.kind == "crop":
            return 1
        return 0 if self.cells[edge.whole].external == "output" else 2

    def _cell(self, value: Value) -> _Cell:
        cell = self.cells.get(value)
        if cell is None:
            times, external = self._views.lifetimes, self._views.external.get(value)
            cell = self.cells[value] = _Cell(value, times.first[value], times.last[value], external)
        return cell

    def _size(self, cell: _Cell) -> int:
        return 0 if cell.external else self._views.root_size(cell.anchor)

    def _join(self, cell: _Cell, value: Value) -> None:
        self.cells[value] = cell
        cell.last = max(cell.last, self._views.lifetimes.last[value])
        cell.span = cell.first, cell.last
        if value in self._views.external:
            cell.anchor, cell.external = value, "output"

    def _chain_reshape(self, edge: Edge) -> None:
        views = self._views
        if reason := views.obstacle(edge):
            views.copies[edge] = reason
        elif (cell := self._cell(edge.source)).external and edge.result in views.external:
            views.copies[edge] = f"'{edge.result.name}' is a graph output, and its source a graph {cell.external}"
        else:
            self._join(cell, edge.result)

    def _chain_in_place(self, step: int, node: Node) -> None:
        for source in _replaceable_inputs(self._views, node):
            cell = self._cell(source)
            if cell.last <= step and cell.lent_until < step and not cell.external:
                cell.writes.append(step)
                self._views.overwrites[node.output] = source
                self._join(cell, node.output)
                return

    def _note_nesting(self, step: int, edges: list[Edge]) -> None:
        views, possible = self._views, []
        for edge in edges:
            if reason := views.obstacle(edge):
                views.copies[edge] = reason
            elif not is_contiguous(shape_of(edge.part), views.root_strides(edge.whole), views.element(edge.part)):
                views.copies[edge] = f"'{edge.part.name}' would not be contiguous in '{edge.whole.name}'"
            else:
                possible.append(edge)
                if edge.kind == "crop":
                    source = self._cell(edge.source)
                    until = len(views.lifetimes.steps) if source.external else max(source.last, source.lent_until)
                    self._cell(edge.result).lent_until = until
        if possible:
            self._nestings.append((step, possible))

    def _nest_some(self, step: int, edges: list[Edge], load: LiveBytes, peak: int) -> list[Edge]:
        """Nest all of a node's edges, or else single ones. Returns those that would raise the load too far."""
        possible: dict[_Cell, Edge] = {}
        for edge in edges:
            part = self.cells[edge.part]
            twice = f"'{edge.part.name}' occurs twice, and can lie in one place only" if part in possible else None
            if reason := twice or self._why_not_nested(step, edge):
                self._views.copies[edge] = reason
            else:
                possible[part] = edge
        edges = list(possible.values())
        if not edges or self._nest(edges, load, peak):
            return []
        if len(edges) == 1:
            return edges
        edges.sort(key=lambda edge: (span := self.cells[edge.part].span)[1] - span[0])
        tried, untried = edges[:_MAX_CELLS_COMPARED], edges[_MAX_CELLS_COMPARED:]
        return [edge for edge in tried if not self._nest([edge], load, peak)] + untried

    def _why_not_nested(self, step: int, edge: Edge) -> str | None:
        part, whole = self.cells[edge.part], self.cells[edge.whole]
        if part.external:
            return f"'{edge.part.name}' lies in a graph {part.external}"
        if part.root is not part:
            return f"'{edge.part.name}' already lies in '{self._views.links[part.anchor].parent.name}'"
        if whole.root is part:
            return f"'{edge.whole.name}' already lies in '{edge.part.name}'"
        if len(part.inner) > _MAX_CELLS_COMPARED:
            return f"'{edge.part.name}' already holds more than {_MAX_CELLS_COMPARED} tensors"
        if self._would_clobber(step, edge):
            return f"an op that runs in place would overwrite '{edge.part.name}' or '{edge.whole.name}' too early"
        return None

    def _would_clobber(self, step: int, edge: Edge) -> bool:
        """Whether, once the two share bytes, either side would overwrite what the other or the caller still needs."""
        part, root = self.cells[edge.part], self.cells[edge.whole].root
        ours = [cell for cell in part.inner if cell.last > step]
        writes = any(cell.writes and cell.writes[-1] > step for cell in ours)
        if root.external == "input":
            return writes
        if len(root.inner) > _MAX_CELLS_COMPARED:
            return writes or root in self._overwritten
        shift = self._offset(edge)
        end = shift + self._extent(part)
        for theirs in root.inner:
            if theirs.last <= step or theirs.offset >= end:
                continue
            low, high = theirs.offset - shift, theirs.offset - shift + self._extent(theirs)
            for cell in ours if high > 0 else ():
                overlap = cell.offset < high and low < cell.offset + self._extent(cell)
                if overlap and (_writes_before_end(cell, theirs, step) or _writes_before_end(theirs, cell, step)):
                    return True
        return False

    def _extent(self, cell: _Cell) -> int:
        return compact_size(cell.anchor, self._views.memory.element_bytes)

    def _offset(self, edge: Edge) -> int:
        assert edge.starts is not None
        return self.cells[edge.whole].offset + offset_of(edge.starts, self._views.root_strides(edge.whole))

    def _nest(self, edges: list[Edge], load: LiveBytes, peak: int) -> bool:
        root = self.cells[edges[0].whole].root
        parts = [self.cells[edge.part] for edge in edges]
        first = min(cell.span[0] for cell in (root, *parts))
        last = max(cell.span[1] for cell in (root, *parts))
        size = self._size(root)
        changes = [(*part.span, -self._size(part)) for part in parts]
        changes += [(first, root.span[0] - 1, size), (root.span[1] + 1, last, size)]
        if not load.change_within(changes, peak):
            return False
        root.span = first, last
        for edge, part in zip(edges, parts, strict=True):
            shift = self._offset(edge)
            for cell in part.inner:
                cell.root, cell.offset = root, cell.offset + shift
            root.inner += part.inner
            if root.writes or any(cell.writes for cell in part.inner):
                self._overwritten.add(root)
            part.anchor = edge.part
            self._views.links[edge.part] = Link(edge.whole, edge.starts)
        return True


def _writes_before_end(writer: _Cell, other: _Cell, step: int) -> bool:
    index = bisect_right(writer.writes, step)
    return index < len(writer.writes) and writer.writes[index] <= other.last
