"""Searching for an order of a graph's nodes that needs little memory.

The search uses a simple cost model, in which a reshaped tensor is its source and an elementwise op reuses an input that
dies there. Whether an order really is better is for the planner to say.
"""

from collections.abc import Iterable
from heapq import nsmallest
from itertools import pairwise

import numpy as np

from optimizer.graph import Array, Graph, Model, Value
from optimizer.graph.order import in_dependency_order
from optimizer.memory.allocator import DEFAULT_STEPS
from optimizer.memory.lifetimes import Orders
from optimizer.memory.liveness import advance, last_uses
from optimizer.memory.policies import find_views
from optimizer.memory.policies.cpu import can_run_in_place
from optimizer.memory.regions import place_roots
from optimizer.memory.views import Views
from optimizer.ops.traits import is_deterministic
from optimizer.targets.target import Target

_WINDOW = 48
"""The number of consecutive nodes whose orders are searched together."""
_BEAM = 48
_SPARE_WINDOWS = 16


def find_better_orders(model: Model, target: Target) -> tuple[Orders, int, int] | None:
    """New orders for some graphs, and the peak before and after. Neither the greedy nor the searched plan may grow."""
    views = find_views(model, target)
    proposals = {graph: _propose_orders(graph, views) for graph in model.graph.graphs()}
    candidates: list[Orders] = []
    for choice in zip(*proposals.values(), strict=True):
        proposed = {graph: [graph.nodes[i] for i in order] for graph, order in zip(proposals, choice, strict=True)}
        changed = {graph: nodes for graph, nodes in proposed.items() if nodes != graph.nodes}
        if changed and changed not in candidates:
            candidates.append(changed)
    if not candidates:
        return None
    given = place_roots(views, steps=0)
    reordered = [(orders, find_views(model, target, orders)) for orders in candidates]
    placed = [(place_roots(each, steps=0), orders, each) for orders, each in reordered]
    for placement, orders, each in sorted(placed, key=lambda item: (item[0].lower_bound, item[0].peak_bytes)):
        if placement.lower_bound >= given.lower_bound or placement.peak_bytes > given.peak_bytes:
            continue
        if placement.peak_bytes <= given.lower_bound or _searched_peak(each) <= _searched_peak(views):
            return orders, given.peak_bytes, placement.peak_bytes
    return None


def _searched_peak(views: Views) -> int:
    return place_roots(views, DEFAULT_STEPS).peak_bytes


def _propose_orders(graph: Graph, views: Views) -> list[list[int]]:
    """Promising orders, as indices into `graph.nodes`."""
    tasks = _Tasks(graph, views)
    given, deep = list(range(tasks.count)), tasks.depth_first()
    starts = [given, tasks.eager(given), deep, tasks.eager(deep)]
    best = min(starts[1:], key=lambda order: tasks.loads(order)[0].max(initial=0))
    return [tasks.refined(given), tasks.refined(best), deep]


class _Tasks:
    """Nodes and buffers by number."""

    def __init__(self, graph: Graph, views: Views) -> None:
        nodes = graph.nodes
        self.count = len(nodes)
        self.sizes: list[int] = []
        self.readers: list[list[int]] = []
        """For each buffer. One that must outlast the graph is also read by the task `count`."""
        self.reads: list[list[int]] = []
        self.made = [0] * self.count
        """The bytes that each task allocates."""
        self.wasted = [0] * self.count
        """Those of them that nothing reads."""
        self.in_place = [views.memory.policy == "cpu" and can_run_in_place(node) for node in nodes]
        self.before: list[list[int]] = []
        self.after: list[list[int]] = [[] for _ in nodes]
        buffer_of: dict[Value, int] = {}
        for task, node in enumerate(nodes):
            values = [value for value in node.reads() if value.graph is graph]
            self.before.append(list({value.producer.position: None for value in values if value.producer}))
            self.reads.append(list({buffer_of[value]: None for value in values if value in buffer_of}))
            for buffer in self.reads[task]:
                self.readers[buffer].append(task)
            edges = views.edges.get(node)
            if edges and edges[0].kind == "reshape" and not edges[0].obstacle:
                if edges[0].source in buffer_of:
                    buffer_of[node.output] = buffer_of[edges[0].source]
                continue
            for value in node.outputs:
                if value in views.lifetimes.first and value not in views.external:
                    size = views.root_size(value)
                    buffer_of[value] = len(self.sizes)
                    self.sizes.append(size)
                    self.readers.append([])
                    self.made[task] += size
                    self.wasted[task] += 0 if value.uses else size
        self.kept = {buffer_of[value]: None for value in graph.outputs if value in buffer_of}
        for buffer in self.kept:
            self.readers[buffer].append(self.count)
        for earlier, later in _hidden_dependencies(graph, views):
            if earlier not in self.before[later]:
                self.before[later].append(earlier)
        for task, producers in enumerate(self.before):
            for producer in producers:
                self.after[producer].append(task)

    def loads(self, order: list[int]) -> tuple[Array, Array]:
        """The bytes in use while each step runs, and those live before it."""
        last = last_uses([*(self.reads[task] for task in order), self.kept])
        during, before, live = [], [], 0
        for step, task in enumerate(order):
            before.append(live)
            load, live = self._step(task, live, [self.sizes[each] for each in self.reads[task] if last[each] == step])
            during.append(load)
        return np.array(during, np.int64), np.array(before, np.int64)

    def _step(self, task: int, live: int, dying: list[int]) -> tuple[int, int]:
        made = self.made[task]
        return advance(live, made, self.wasted[task], sum(dying), made if self.in_place[task] and made in dying else 0)

    def depth_first(self) -> list[int]:
        """Finish one input before starting the next, beginning with the one that needs most beyond its result."""
        need = [0] * self.count
        inputs: list[list[int]] = []
        for task in range(self.count):
            inputs.append(sorted(self.before[task], key=lambda producer: self.made[producer] - need[producer]))
            held = 0
            for producer in inputs[task]:
                need[task] = max(need[task], held + need[producer])
                held += self.made[producer]
            need[task] = max(need[task], held + self.made[task])
        return in_dependency_order((task for task in range(self.count) if not self.after[task]), inputs.__getitem__)

    def eager(self, order: list[int]) -> list[int]:
        """The order with each task moved forward to where it is ready and frees as much as it takes."""
        missing = [len(producers) for producers in self.before]
        waiting = [len(readers) for readers in self.readers]
        done: dict[int, None] = {}
        for due in order:
            pending = [due]
            while pending:
                task = pending.pop()
                if task in done or task == self.count or missing[task]:
                    continue
                freed = sum(self.sizes[buffer] for buffer in self.reads[task] if waiting[buffer] == 1)
                if task != due and freed < self.made[task]:
                    continue
                done[task] = None
                for buffer in self.reads[task]:
                    waiting[buffer] -= 1
                    if waiting[buffer] == 1:
                        pending += (reader for reader in self.readers[buffer] if reader not in done)
                for successor in self.after[task]:
                    missing[successor] -= 1
                pending += (successor for successor in self.after[task] if not missing[successor])
        return list(done)

    def refined(self, order: list[int]) -> list[int]:
        """Search the window around the peak, for as long as that lowers it."""
        order = list(order)
        during, before = self.loads(order)
        position = [0] * self.count + [self.count]
        for step, task in enumerate(order):
            position[task] = step
        for _ in range(_SPARE_WINDOWS + self.count // 16 if order else 0):
            top = int(during.argmax())
            for lead in (_WINDOW // 2, _WINDOW - 4, 4):
                start = max(min(top - lead, self.count - _WINDOW), 0)
                path = self._search(order[start : start + _WINDOW], position, int(before[start]), int(during[top]))
                if path:
                    break
            else:
                break
            for step, (task, load, live) in enumerate(path, start):
                order[step], position[task], during[step], before[step] = task, step, load, live
        return order

    def _search(self, window: list[int], position: list[int], live: int, limit: int) -> list[tuple[int, int, int]]:
        """A beam search over the sets of finished tasks, for an order of the window that stays under `limit`."""
        bits = {task: 1 << index for index, task in enumerate(window)}
        end = position[window[-1]]
        needs = {task: sum(bits.get(producer, 0) for producer in self.before[task]) for task in window}
        readers = {
            buffer: sum(bits.get(reader, 0) for reader in self.readers[buffer])
            for buffer in {buffer: None for task in window for buffer in self.reads[task]}
            if all(position[reader] <= end for reader in reversed(self.readers[buffer]))
        }
        frees = {task: [(readers[b], self.sizes[b]) for b in self.reads[task] if b in readers] for task in window}
        # For each set: its peak, the bytes live after it, its ready tasks, and the steps that led to it.
        states: dict[int, tuple[int, int, list[int], tuple[tuple[int, int, int], ...]]]
        states = {0: (0, live, [task for task in window if not needs[task]], ())}
        unlocks = {task: [other for other in window if needs[other] & bits[task]] for task in window}
        for _ in window:
            moves: dict[int, tuple[int, int, int, int, int]] = {}
            for done, (peak, live, ready, _) in states.items():
                for task in ready:
                    now = done | bits[task]
                    load, left = self._step(task, live, [size for mask, size in frees[task] if mask & now == mask])
                    if load < limit and (now not in moves or max(peak, load) < moves[now][0]):
                        moves[now] = max(peak, load), left, done, task, load
            previous, states = states, {}
            for now in nsmallest(_BEAM, moves, key=lambda now: (*moves[now][:2], now)):
                peak, left, done, task, load = moves[now]
                _, live, ready, path = previous[done]
                ready = [other for other in ready if other != task]
                ready += (other for other in unlocks[task] if needs[other] & now == needs[other])
                states[now] = peak, left, ready, (*path, (task, load, live))
        return [step for *_, path in states.values() for step in path]


def _hidden_dependencies(graph: Graph, views: Views) -> Iterable[tuple[int, int]]:
    """Orders that the graph's edges do not show: among ops that may have side effects, and of state."""
    yield from pairwise(node.position for node in graph.nodes if not is_deterministic(node))
    if graph.owner is None:
        values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
        for output, source in views.target.state:
            writer = values[output].producer
            for reader in values[source].readers if writer else ():
                if writer and reader.graph is graph and reader in graph.members and reader.position < writer.position:
                    yield reader.position, writer.position
