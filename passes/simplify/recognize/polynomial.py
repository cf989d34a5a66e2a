"""Polynomials with real coefficients over numbered atoms. Powers may be negative."""

from __future__ import annotations

from typing import TypeAlias

Monomial: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of an atom and its power, sorted."""


class Polynomial:
    """Terms that cancel stay, with a zero: in floating point `x + y - y` is not `x`."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, float]) -> None:
        self.terms = terms

    @staticmethod
    def of(operand: Polynomial | float) -> Polynomial:
        return operand if isinstance(operand, Polynomial) else Polynomial({(): operand} if operand else {})

    def __add__(self, other: Polynomial | float) -> Polynomial:
        terms = dict(self.terms)
        for monomial, factor in Polynomial.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0.0) + factor
        return Polynomial(terms)

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        if not isinstance(other, Polynomial):
            return Polynomial({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: dict[Monomial, float] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = _product(left, right)
                terms[monomial] = terms.get(monomial, 0.0) + a * b
        return Polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self + other * -1.0

    def inverse(self) -> Polynomial:
        """The reciprocal of a single term."""
        [(monomial, factor)] = self.terms.items()
        return Polynomial({tuple((atom, -power) for atom, power in monomial): 1 / factor})

    @property
    def constant(self) -> float:
        return self.terms.get((), 0.0)

    def coefficient(self, term: Polynomial) -> float:
        """The number by which the first term of `term` is multiplied in this polynomial."""
        monomial, factor = next(iter(term.terms.items()))
        return self.terms.get(monomial, 0.0) / factor


def _product(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return tuple(sorted(powers.items()))
