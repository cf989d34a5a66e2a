"""The ways in which a job can fail, each with its exit code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class OptError(Exception):
    """A failure that one message explains. `report` holds what was learnt before it."""

    exit_code = 2
    report: dict[str, Any] | None = None


class UsageError(OptError):
    """An option, profile or output path cannot be used."""


class ModelError(OptError):
    """A model cannot be read, or is not valid."""


class MismatchError(OptError):
    """The result computes something other than the original."""

    exit_code = 1


class InconclusiveError(OptError):
    """Equivalence could not be established."""

    exit_code = 3


class LimitError(OptError):
    """The memory budget or a limit of the target cannot be met."""

    exit_code = 4


def explained(error: Exception) -> OptError:
    """Any failure as one message. Left alone, it would exit 1, which means that the outputs differ."""
    from traceback import extract_tb

    if isinstance(error, OptError):
        return error
    if isinstance(error, MemoryError):
        return OptError("out of memory")
    if isinstance(error, OSError) and error.strerror:
        return OptError(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    place = extract_tb(error.__traceback__)[-1]
    return OptError(
        f"unexpected {type(error).__name__} at {place.filename}:{place.lineno}: {error}. "
        "If the model and the settings are valid, this is a fault in opt"
    )


VERDICT_ERRORS: dict[str, type[OptError]] = {"failed": MismatchError, "inconclusive": InconclusiveError}


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Name the subject in any usage error about it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from None


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the nearest known one."""
    from difflib import get_close_matches

    choices = sorted(set(known))
    if nearest := get_close_matches(name, choices, n=1):
        return UsageError(f"unknown {kind} '{name}'; did you mean '{nearest[0]}'?")
    listed = ", ".join(choices[:12]) + (", ..." if len(choices) > 12 else "")
    return UsageError(f"unknown {kind} '{name}'; " + (f"choose from {listed}" if choices else "there are none"))
