"""What a change to a graph would do, worked out before anything changes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from optimizer.graph import Model, Node, Value
from optimizer.ops.traits import MEASURES

_MOST_SURVIVORS = 64  # more than any pattern has; keeps a pass linear where a patch drops an operand


class Redirection(NamedTuple):
    old: Value
    new: Value
    uses: list[tuple[Node, int]]


@dataclass
class Effect:
    model: Model
    redirections: list[Redirection]
    added: list[Node]
    unused: list[Node | Value]

    @property
    def dead(self) -> dict[Node, None]:
        """The nodes that would go."""
        return self._dry_run[0]

    @property
    def use_changes(self) -> Counter[Value]:
        """How many uses each value would gain."""
        return self._dry_run[1]

    @cached_property
    def bypassed(self) -> list[Node]:
        """The nodes between the replaced values and what their replacements read, whether or not they stay.

        Those that only fed a size or a dropped branch are not among them.
        """
        still_read = {*(value for node in self.added for value in node.inputs), *(r.new for r in self.redirections)}
        nodes = [*dict.fromkeys(_producers(each.old for each in self.redirections if each.old not in still_read))]
        seen, survivors = set(nodes), 0
        for node in nodes:
            survivors += node not in self.dead
            if node.op not in MEASURES and not node.subgraphs and (node in self.dead or survivors < _MOST_SURVIVORS):
                sources = _producers(value for value in node.inputs if value not in still_read)
                nodes += [source for source in dict.fromkeys(sources) if source not in seen]
                seen.update(sources)
        return nodes

    @cached_property
    def _dry_run(self) -> tuple[dict[Node, None], Counter[Value]]:
        change: Counter[Value] = Counter(value for node in self.added for value in node.reads())
        for old, new, uses in self.redirections:
            change[old] -= len(uses)
            change[new] += len(uses)
        pending = _producers(each.old for each in self.redirections)
        pending += [item for item in self.unused if isinstance(item, Node)]
        moved = {(reader, old): new for old, new, uses in self.redirections for reader, _ in uses}
        dead: dict[Node, None] = {}
        while pending:
            node = pending.pop()
            if node not in dead and not any(len(value.uses) + change[value] for value in node.outputs):
                dead[node] = None
                change.subtract(reads := [moved.get((node, value), value) for value in node.reads()])
                pending += _producers(reads)
        return dead, change


def _producers(values: Iterable[Value | None]) -> list[Node]:
    return [value.producer for value in values if value is not None and value.producer is not None]
