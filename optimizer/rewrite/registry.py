"""Finding passes, built-in and third-party alike, through entry points."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from optimizer.errors import UsageError, unknown_name
from optimizer.rewrite.declare import Pass, Rule
from optimizer.rewrite.options import normalized_name

GROUP = "onnx_opt.passes"
"""Each entry point in this group names a Pass or a list of them."""

_DROPPED_RULES = ("group-normalization-from-instances", "lp-normalization-from-norm")
"""Settings files may still skip these."""


def find_pass(name: str) -> Pass:
    """Imports families one by one until the pass turns up, so a run pays only for those that it uses."""
    failures: list[UsageError] = []
    for candidate in _passes(failures):
        if normalized_name(candidate.name) == normalized_name(name):
            return candidate
    error = unknown_name("pass", name, (candidate.name for candidate in _passes([])))
    raise UsageError(" Note that ".join(map(str, [error, *failures])))


def find_rule(name: str) -> Rule:
    """A rule of another pass, to be listed in one's own."""
    for candidate in _passes([]):
        for rule in candidate.rules:
            if rule.name == name:
                return rule
    raise unknown_name("rule", name, (rule.name for each in all_passes() for rule in each.rules))


def all_passes(failures: list[UsageError] | None = None) -> list[Pass]:
    """Every pass that loads; the first of each name. Why the others did not is added to `failures`."""
    found: dict[str, Pass] = {}
    for candidate in _passes([] if failures is None else failures):
        found.setdefault(candidate.name, candidate)
    return list(found.values())


def check_skipped(names: Iterable[str], extra: Iterable[Pass] = ()) -> frozenset[str]:
    """The names of passes and rules to skip, each of which must exist."""
    skipped = [normalized_name(name) for text in names for name in text.split(",") if name.strip()]
    if skipped:
        passes = [*all_passes(), *extra]
        known = {each.name for each in passes} | {rule.name for each in passes for rule in each.rules}
        for name in skipped:
            if name not in known and name not in _DROPPED_RULES:
                raise unknown_name("pass or rule", name, known)
    return frozenset(skipped)


@cache
def _entry_points() -> list[EntryPoint]:
    def priority(entry: EntryPoint) -> tuple[bool, bool, str]:
        return not entry.module.startswith("onnx_opt_passes."), entry.name != "simplify", entry.value

    return sorted(entry_points(group=GROUP), key=priority)


def _passes(failures: list[UsageError]) -> Iterator[Pass]:
    for entry in _entry_points():
        try:
            loaded = entry.load()
            passes = [loaded] if isinstance(loaded, Pass) else list(loaded)
            if not all(isinstance(candidate, Pass) for candidate in passes):
                raise TypeError("it is neither a Pass nor a list of them")
        except Exception as error:  # one broken plugin must not take the others with it
            failures.append(UsageError(f"the passes of '{entry.value}' could not be loaded: {error}"))
        else:
            yield from passes
