"""Dimensions: integers, or polynomials over atoms. Two dimensions compare equal only when that is proven.

An atom is a size of a graph input, a number that only a run can tell, or a function of other dimensions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

MAX_WEIGHT = 120
"""An expression with more parts than this becomes an unknown, which keeps the cost of each operation bounded."""
MAX_FACTOR = 2**64
MAX_RANK = 64
UNNAMED = ("", "?", "None", "-1")
"""What exporters write for a size that has no name."""

T = TypeVar("T")
Kind: TypeAlias = Literal["input", "unknown", "floordiv", "min", "max", "broadcast"]
Monomial: TypeAlias = tuple["Atom", ...]
Bounds: TypeAlias = tuple[float, float]
"""Inclusive. Each is an int or infinite."""

_serials = itertools.count(1)
_by_age = attrgetter("serial")


class Atom:
    """A factor that cannot be taken apart. Equal atoms are the same object."""

    __slots__ = ("__weakref__", "args", "bounds", "kind", "name", "newest", "origin", "serial", "weight")

    def __init__(self, kind: Kind, bounds: Bounds, args: tuple[Dim, ...] = (), name: str = "") -> None:
        self.kind, self.bounds, self.args, self.name = kind, bounds, args, name
        self.origin: tuple[str, int] | None = None
        self.serial = next(_serials)
        parts = [arg for arg in args if isinstance(arg, Expr)]
        self.weight: int = 1 + sum(part.weight for part in parts)
        self.newest: int = self.serial if kind == "unknown" else max((part.newest for part in parts), default=0)

    def __repr__(self) -> str:
        if not self.args:
            return self.name if self.kind == "input" else f"?{self.serial}"
        if self.kind == "floordiv":
            return "({})".format("//".join(f"({arg})" if " " in str(arg) else str(arg) for arg in self.args))
        return f"{self.kind}({', '.join(sorted(map(str, self.args)))})"


class Expr:
    """A dimension that is known only at run time. Arithmetic returns a plain int when the symbols cancel."""

    __slots__ = ("_bounds", "_hash", "atom", "newest", "terms", "weight")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        weight, newest = len(terms), 0
        for monomial in terms:
            for atom in monomial:
                weight += atom.weight
                newest = max(newest, atom.newest)
        self.weight = weight
        self.newest = newest
        """The serial number of the youngest unknown in it; 0 if input sizes settle it."""
        self._hash = hash(frozenset(terms.items()))
        self._bounds: Bounds | None = None
        self.atom = monomial[0] if len(terms) == len(monomial) == terms[monomial] == 1 else None
        """The atom, if the expression is nothing more."""

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            return self if other == 1 else polynomial({m: factor * int(other) for m, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(left + right, key=_by_age))
            terms[monomial] = terms.get(monomial, 0) + a * b
        return polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = sorted((not m, "*".join(sorted(map(repr, m))), factor) for m, factor in self.terms.items())
        texts = (f"{factor}*{text}" if text and factor != 1 else text or str(factor) for _, text, factor in parts)
        return " + ".join(texts).replace("+ -1*", "- ").replace("+ -", "- ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]

_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()


def symbol(name: str) -> Expr:
    """The size of the first axis that the model's inputs call `name`."""
    return from_atom(_atoms.setdefault(name, Atom("input", (0, math.inf), name=name)))


def unnamed_symbol(input_name: str, axis: int) -> Expr:
    """The size of an input's axis that has no name of its own. It is called `input[axis]`."""
    atom = _atoms.setdefault((input_name, axis), Atom("input", (0, math.inf), name=f"{input_name}[{axis}]"))
    atom.origin = input_name, axis
    return from_atom(atom)


def unknown(low: float = 0, high: float = math.inf) -> Expr:
    """A number that equals no other: by default, a size."""
    return from_atom(Atom("unknown", (low, high)))


@lru_cache(maxsize=1024)
def from_atom(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def application(kind: Kind, args: tuple[Dim, ...], limits: Bounds) -> Dim:
    """A function of `args` that has no simpler form."""
    if limits[0] == limits[1]:
        return int(limits[0])
    atom = Atom(kind, limits, args)
    if atom.weight > MAX_WEIGHT:
        return unknown(*limits)
    return from_atom(_atoms.setdefault((kind, args if kind == "floordiv" else frozenset(args)), atom))


def terms_of(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def polynomial(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    result = Expr(terms)
    if result.weight > MAX_WEIGHT or max(map(abs, terms.values())) > MAX_FACTOR:
        return unknown(*bounds(result))
    return result


def bounds(dim: Dim) -> Bounds:
    """Limits that hold in every run. They need not be tight."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        low: float = 0
        high: float = 0
        for monomial, factor in dim.terms.items():
            term: Bounds = factor, factor
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
                term = _loosened(min(corners), max(corners))
            low, high = low + term[0], high + term[1]
        dim._bounds = low, high
    return dim._bounds


def _loosened(low: float, high: float) -> Bounds:
    """Keeps bounds within what can be added to an infinite float."""
    huge = MAX_FACTOR**2
    return -math.inf if low < -huge else min(low, huge), math.inf if high > huge else max(high, -huge)


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial whose product with `divisor` is `dividend`, if there is one."""

    def order(monomial: Monomial) -> tuple[int, list[int]]:
        return len(monomial), [-atom.serial for atom in monomial]

    if divisor == 0:
        return None
    leading = max(terms_of(divisor), key=order)
    quotient: Dim = 0
    for _ in range(MAX_WEIGHT):
        if dividend == 0:
            return quotient
        highest = max(terms_of(dividend), key=order)
        factor, remainder = divmod(terms_of(dividend)[highest], terms_of(divisor)[leading])
        rest, unmatched = cancelled(highest, leading)
        if remainder or unmatched:
            break
        step = polynomial({tuple(rest): factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return None


def cancelled(factors: Sequence[T], divisors: Sequence[T]) -> tuple[list[T], list[T]]:
    """What is left of each side of a fraction once equal items have cancelled."""
    rest, unmatched = list(factors), []
    for divisor in divisors:
        if divisor in rest:
            rest.remove(divisor)
        else:
            unmatched.append(divisor)
    return rest, unmatched


def _floordiv(dividend: Dim, divisor: Dim) -> Dim:
    """Holds wherever the divisor is not 0."""
    if not isinstance(divisor, Expr):
        return _divide_by_number(dividend, int(divisor))
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    for atom in next(iter(divisor.terms)):
        top, bottom = exact_quotient(dividend, from_atom(atom)), exact_quotient(divisor, from_atom(atom))
        if top is not None and bottom is not None:
            return top // bottom
    low, high = bounds(dividend)
    limits = (0, high) if low >= 0 and bounds(divisor)[0] >= 0 else (-math.inf, math.inf)
    return application("floordiv", (dividend, divisor), limits)


def _divide_by_number(dividend: Dim, divisor: int) -> Dim:
    if divisor < 0:
        return -dividend // -divisor
    if divisor == 1:
        return dividend
    terms = terms_of(dividend)
    whole = polynomial({m: factor // divisor for m, factor in terms.items() if not m or factor % divisor == 0})
    rest = {m: factor if m else factor % divisor for m, factor in terms.items() if factor % divisor}
    if not any(rest):
        return whole
    common = math.gcd(divisor, *(factor for monomial, factor in rest.items() if monomial))
    inner, divisor = polynomial({m: factor // common for m, factor in rest.items()}), divisor // common
    offset = terms_of(inner).get((), 0)
    nested = inner - offset
    if isinstance(nested, Expr) and (atom := nested.atom) and atom.kind == "floordiv":
        top, bottom = atom.args
        if isinstance(bottom, int) and bottom * divisor <= MAX_FACTOR:
            return whole + (top + offset * bottom) // (bottom * divisor)
    low, high = (limit if math.isinf(limit) else limit // divisor for limit in bounds(inner))
    return whole + application("floordiv", (inner, divisor), (low, high))


def leaves(dim: Dim) -> list[Atom]:
    """The input sizes and unknowns that a dimension is made of, once each."""
    if not isinstance(dim, Expr):
        return []
    found: dict[Atom, None] = {}
    for atom in itertools.chain.from_iterable(dim.terms):
        found.update(dict.fromkeys([leaf for arg in atom.args for leaf in leaves(arg)] if atom.args else [atom]))
    return list(found)


def symbols(dim: Dim) -> list[str]:
    """The names of the input sizes that a dimension depends on, sorted."""
    return sorted(atom.name for atom in leaves(dim) if atom.kind == "input")


def origins(dim: Dim) -> dict[str, tuple[str, int]]:
    """The graph input and axis behind each of `symbols(dim)` that the model leaves unnamed."""
    return dict(sorted((atom.name, atom.origin) for atom in leaves(dim) if atom.origin))


def depends_on_data(dim: Dim) -> bool:
    """Whether the sizes of the inputs are not known to settle the dimension."""
    return isinstance(dim, Expr) and dim.newest > 0


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    """The dimension at these input sizes. None if it needs more than those, or if no run can have them."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            if (number := _evaluate_atom(atom, sizes)) is None:
                return None
            factor *= number
        total += factor
    return total


def _evaluate_atom(atom: Atom, sizes: Mapping[str, int]) -> int | None:
    if not atom.args:
        return sizes.get(atom.name) if atom.kind == "input" else None
    args = [number for arg in atom.args if (number := evaluate(arg, sizes)) is not None]
    if len(args) < len(atom.args):
        return None
    if atom.kind == "floordiv":
        return args[0] // args[1] if args[1] else None
    if atom.kind == "broadcast":
        stretched = set(args) - {1} or {1}
        return stretched.pop() if len(stretched) == 1 else None
    return min(args) if atom.kind == "min" else max(args)


def plainest(*equal_dims: Dim) -> Dim:
    """The first of the simplest: numbers, then functions of input sizes, then those of the oldest unknowns."""
    return min(equal_dims, key=lambda dim: (dim.newest, dim.weight) if isinstance(dim, Expr) else (0, 0))


def unknown_shape(rank: int | None) -> Shape | None:
    return None if rank is None or rank > MAX_RANK else tuple(unknown() for _ in range(rank))


def with_dim(shape: Sequence[Dim], axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])
