"""Walking a graph of any items."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


class CycleError(Exception):
    """Its argument is an item that needs itself."""


def in_dependency_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they need, depth first, each after what it needs."""
    placed: dict[T, None] = {}
    for root in roots:
        if root in placed or not (missing := [item for item in needs(root) if item not in placed]):
            placed[root] = None  # most orders are right already
            continue
        path = {root: iter(missing)}
        while path:
            for item in next(reversed(path.values())):
                if item in path:
                    raise CycleError(item)
                if item not in placed:
                    path[item] = iter(needs(item))
                    break
            else:
                placed[path.popitem()[0]] = None
    return list(placed)


def reachable(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they lead to, nearest first."""
    found = list(seen := dict.fromkeys(roots))
    for item in found:
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen[neighbour] = None
                found.append(neighbour)
    return found
