"""Declaring rules and passes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from optimizer.graph import Graph, Model, Node, Refusal
from optimizer.rewrite.patch import Patch
from optimizer.runtime.child import Runtime
from optimizer.targets import Target

Options = TypeVar("Options")

NodeFunction = Callable[[Node], Patch | None] | Callable[[Node, "Context[Any]"], Patch | None]
GraphFunction = Callable[[Graph, "Context[Any]"], Iterable[Patch | Refusal]]


@dataclass
class Context(Generic[Options]):
    """What a rule may consult besides the graph. One lasts for as long as its pass is in use."""

    model: Model
    target: Target
    options: Options
    runtime: Runtime
    """The target's backend, in a child process that starts on first use."""
    figures: dict[str, Any] = field(default_factory=dict)
    """Measurements for the pass's entry in the report."""
    is_asked_for: bool = False
    """Whether the user named the pass, an opset or a target other than the default."""
    notes: list[str] = field(default_factory=list)
    """What the summary must say about the pass's results. Repeats are shown once."""
    cache: dict[object, Any] = field(default_factory=dict)
    """What analyses have found out during this sweep."""
    shared: dict[object, Any] = field(default_factory=dict)
    """What all the passes of a job keep between them, such as a budget."""


class Rule:
    """A function that proposes a patch. Its name is the function's, with hyphens."""

    def __init__(self, function: Callable[..., Any], ops: Collection[str] | None) -> None:
        self.function = function
        self.ops = ops
        """The root ops of a node rule, empty for every op; None for a graph rule."""
        self.name = function.__name__.strip("_").replace("_", "-")
        self.identity = " ".join((function.__doc__ or "").strip().partition("\n\n")[0].split())
        self.takes_context = function.__code__.co_argcount > 1
        self.names = {*(ops or ()), *(item for item in function.__code__.co_consts if isinstance(item, str))}
        """The ops and attributes that the function spells out, and so was written with in mind."""


def rule(*ops: str) -> Callable[[NodeFunction], Rule]:
    """Declare a rule that is tried on each node of these ops, or on every node if none is named.

    The function takes the node, and a `Context` if it wants one. It returns a patch, returns None if its pattern is
    not there, or raises `Refusal` if the pattern is there but a condition fails. It never changes the graph.
    """
    return lambda function: Rule(function, ops)


def graph_rule(function: GraphFunction) -> Rule:
    """Declare a rule that sees each graph whole, outer graphs first.

    It yields patches, each applied before the function resumes, and refusals that name their node.
    """
    return Rule(function, None)


@dataclass(frozen=True)
class Pass:
    """A named list of rules. The command line, `opt passes` and the reference page are generated from this."""

    name: str
    summary: str
    rules: Sequence[Rule]
    options: type[Any] | None = None
    """A dataclass whose fields are made with `option`."""
    origin: str = ""
    """The upstream pass that this one mirrors."""
    helps: str = ""
    """When it is worth running."""
    differences: str = ""
    """Where it departs from its origin."""
    example: tuple[str, str] | None = None
    """A sketch of a graph before and after."""
    lowering: bool = False
    """Whether the pass adapts the graph to hardware. Its nodes are marked, and only such a pass may remove them."""
    lossy: bool = False
    """Whether results may change by more than rounding. Such passes run last, and are measured on their own."""
    first_opset: int = 0
    """Below this opset all its rules refuse."""
