"""Dimensions: integers, or polynomials over symbols. Two dimensions compare equal only when that is proven."""

from __future__ import annotations

import itertools
from typing import TypeAlias

_Monomial: TypeAlias = tuple[str, ...]
_serial = itertools.count()


class Expr:
    """A dimension that is known only at run time. Arithmetic returns a plain int when the symbols cancel."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[_Monomial, int]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _normalized(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: dict[_Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + a * b
        return _normalized(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if isinstance(other, int) and not any(factor % other for m, factor in self.terms.items() if m):
            return _normalized({monomial: factor // other for monomial, factor in self.terms.items()})
        return symbol(f"({self})//({other})")

    def __repr__(self) -> str:
        parts = (
            "*".join(([str(factor)] if factor != 1 or not monomial else []) + list(monomial))
            for monomial, factor in sorted(self.terms.items(), reverse=True)
        )
        return " + ".join(parts)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> dict[_Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def _normalized(terms: dict[_Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def symbol(name: str) -> Expr:
    """The dimension that the model's inputs call `name`."""
    return Expr({(name,): 1})


def unknown() -> Expr:
    """A dimension that equals no other."""
    return symbol(f"?{next(_serial)}")
