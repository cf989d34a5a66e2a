"""Comparing dimensions, and the functions that rest on comparisons."""

from functools import lru_cache, partial

from optimizer.graph.dims import Dim, Expr, Kind, application, bounds, from_atom

_PROOF_DEPTH = 3
_remembered = lru_cache(maxsize=4096)  # the layers of a model ask the same few questions


@_remembered
def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` is proven."""
    return _is_nonnegative(large - small, _PROOF_DEPTH)


def _is_nonnegative(dim: Dim, depth: int) -> bool:
    """Where the bounds do not tell, puts the arguments of one min, max or quotient in its place."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not depth or not isinstance(dim, Expr):
        return low >= 0
    for monomial, factor in dim.terms.items():
        if len(monomial) != 1 or not (atom := monomial[0]).args:
            continue
        rest = dim - from_atom(atom) * factor
        if atom.kind == "floordiv":
            top, bottom = atom.args
            least = top - bottom + 1 if factor > 0 else top
            if isinstance(bottom, int) and _is_nonnegative(rest * bottom + least * factor + bottom - 1, depth - 1):
                return True
        else:
            one_suffices = atom.kind == ("max" if factor > 0 else "min")
            if (any if one_suffices else all)(_is_nonnegative(rest + arg * factor, depth - 1) for arg in atom.args):
                return True
    return False


def arguments(kind: Kind, dim: Dim) -> tuple[Dim, ...]:
    """What `dim` is the min, max or broadcast of, which is itself if it is no such thing."""
    if not isinstance(dim, Expr):
        return (dim,)
    offset = 0 if kind == "broadcast" else dim.terms.get((), 0)
    rest = dim - offset if offset else dim
    atom = rest.atom if isinstance(rest, Expr) else None
    return tuple(arg + offset for arg in atom.args) if atom and atom.kind == kind else (dim,)


def _extreme(kind: Kind, a: Dim, b: Dim) -> Dim:
    def beats(one: Dim, other: Dim) -> bool:
        return at_most(one, other) if kind == "min" else at_most(other, one)

    if beats(a, b):
        return a
    if beats(b, a):
        return b
    kept = list(arguments(kind, a))
    for candidate in arguments(kind, b):
        if not any(beats(other, candidate) for other in kept):
            kept = [*(other for other in kept if not beats(candidate, other)), candidate]
    pick = min if kind == "min" else max
    lows, highs = zip(*map(bounds, kept), strict=True)
    return kept[0] if len(kept) == 1 else application(kind, tuple(kept), (pick(lows), pick(highs)))


minimum = partial(_extreme, "min")
maximum = partial(_extreme, "max")


@_remembered
def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int) or _absorbs(a, b):
        return a
    if _absorbs(b, a):
        return b
    args = tuple(dict.fromkeys(arguments("broadcast", a) + arguments("broadcast", b)))
    present = set(args)
    args = tuple(
        arg for arg in args if not any(_is_cap_of(arg, size) for size in present.intersection(arguments("min", arg)))
    )
    lows, highs = zip(*map(bounds, args), strict=True)
    return args[0] if len(args) == 1 else application("broadcast", args, (max(min(lows), 0), max(highs)))


def _absorbs(size: Dim, other: Dim) -> bool:
    """Whether `size` is never 1 while `other` is something else."""
    return bounds(size)[0] > 1 or _is_cap_of(other, size)


def _is_cap_of(capped: Dim, size: Dim) -> bool:
    """Whether `capped` is min(size, limit) for a limit of at least 1."""
    args = arguments("min", capped)
    return len(args) > 1 and size in args and all(arg == size or bounds(arg)[0] >= 1 for arg in args)
