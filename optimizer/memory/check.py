"""The static check of a plan. It looks at addresses and lifetimes only, not at how they were chosen."""

from optimizer.errors import MismatchError
from optimizer.graph import Value
from optimizer.memory.allocator import Buffer, find_overlap
from optimizer.memory.layout import compact_size, is_contiguous, offset_of, shape_of
from optimizer.memory.plan import Plan


def check_plan(plan: Plan) -> None:
    """Raise MismatchError if a tensor leaves its buffer, is not where its node expects it, or is overwritten."""
    ranges = {value: _byte_range(plan, value) for value in plan.tensors}
    _check_bounds(plan, ranges)
    _check_roots(plan)
    _check_views(plan)
    _check_overwrites(plan, ranges)


def _fail(problem: str) -> MismatchError:
    return MismatchError(f"the memory plan is wrong: {problem}")


def _byte_range(plan: Plan, value: Value) -> tuple[int, int]:
    address, shape, element = plan.tensors[value], shape_of(value), plan.views.element(value)
    if not element or 0 in shape:
        return address.offset, address.offset + compact_size(value, None)
    return address.offset, address.offset + offset_of(shape, address.strides) - sum(address.strides) + element


def _check_bounds(plan: Plan, ranges: dict[Value, tuple[int, int]]) -> None:
    times = plan.views.lifetimes
    for value, (low, high) in ranges.items():
        address = plan.tensors[value]
        root = plan.roots[address.root]
        if address.region != root.region or low < root.offset or high > root.offset + root.size:
            raise _fail(f"'{value.name}' reaches outside its buffer")
        if times.first[value] < root.first or times.last[value] > root.last:
            raise _fail(f"'{value.name}' outlives its buffer")
    for root in plan.roots.values():
        if root.offset < 0 or root.offset + root.size > plan.regions[root.region].size:
            raise _fail(f"'{root.value.name}' reaches outside the region '{root.region}'")


def _check_roots(plan: Plan) -> None:
    new_state = {pair.output for pair in plan.state if not pair.staged and pair.output is not pair.input}
    for region in plan.regions:
        roots = [root for root in plan.roots.values() if root.region == region and root.value not in new_state]
        persistent = region in ("input", "output", "state")
        buffers = [Buffer(0, 1, root.size) if persistent else root.as_buffer() for root in roots]
        if pair := find_overlap(buffers, [root.offset for root in roots]):
            one, other = (roots[index].value.name for index in pair)
            raise _fail(f"'{one}' and '{other}' overlap in '{region}' while both are live")


def _check_views(plan: Plan) -> None:
    for edge in plan.views.all_edges():
        if edge in plan.views.copies:
            continue
        part, whole = plan.tensors[edge.part], plan.tensors[edge.whole]
        if edge.starts is None:
            element = plan.views.element(edge.part)
            agree = part.offset == whole.offset and all(
                is_contiguous(shape_of(value), plan.tensors[value].strides, element)
                for value in (edge.source, edge.result)
            )
        else:
            pairs = zip(shape_of(edge.part), part.strides, whole.strides, strict=True)
            agree = part.offset == whole.offset + offset_of(edge.starts, whole.strides)
            agree &= all(size == 1 or ours == theirs for size, ours, theirs in pairs)
        if not agree or part.root is not whole.root:
            raise _fail(f"'{edge.part.name}' is not at its place in '{edge.whole.name}'")


def _check_overwrites(plan: Plan, ranges: dict[Value, tuple[int, int]]) -> None:
    members: dict[Value, list[Value]] = {plan.tensors[value].root: [] for value in plan.views.overwrites}
    for value, address in plan.tensors.items():
        if address.root in members:
            members[address.root].append(value)
    first, last = plan.views.lifetimes.first, plan.views.lifetimes.last
    for values in members.values():
        bounds = {bound: index for index, bound in enumerate(sorted({end for v in values for end in ranges[v]}))}
        # For each stretch of the buffer between two bounds, the tensor so far that needs it longest.
        holders: list[Value | None] = [None] * len(bounds)
        for value in sorted(values, key=first.__getitem__):
            for stretch in range(bounds[ranges[value][0]], bounds[ranges[value][1]]):
                holder = holders[stretch]
                if holder and value in plan.views.overwrites and last[holder] > first[value]:
                    raise _fail(f"'{value.name}' overwrites '{holder.name}', which is still needed")
                if holder is None or last[holder] < last[value]:
                    holders[stretch] = value
    for value in plan.views.overwrites:
        _check_in_place(plan, ranges, value)


def _check_in_place(plan: Plan, ranges: dict[Value, tuple[int, int]], result: Value) -> None:
    """Each input of the node must lie exactly under its result, or be clear of it."""
    address, (low, high) = plan.tensors[result], ranges[result]
    if address.region == "input":
        raise _fail(f"'{result.name}' overwrites a graph input")
    for source in result.producer.reads() if result.producer else ():
        if source in ranges and plan.tensors[source].root is address.root and ranges[source] != (low, high):
            start, end = ranges[source]
            if start < high and low < end:
                raise _fail(f"'{result.name}' overwrites '{source.name}' while its node still reads it")
