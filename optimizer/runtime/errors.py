"""The ways in which a runtime fails. A backend turns its runtime's own errors into these."""

from typing import Literal


class RunError(Exception):
    """A runtime refused a model or its inputs, crashed, or hung."""

    op: str | None = None
    """The type of the innermost node whose kernel failed."""
    node: str | None = None
    """The name of the node or input at fault, if the runtime tells."""
    blame: Literal["model", "runtime"] | None = None
    """Whether the model is invalid or the runtime lacks something, if the failure itself shows that."""


class NotInstalledError(RunError):
    """The runtime's package is missing. The message is the name of the module."""


class OptionError(RunError):
    """The runtime cannot do what an option asks, whatever the model."""


class MissingKernelError(RunError):
    """The runtime does not know an op, or has no kernel for its types."""


class NewerOpsetError(RunError):
    """The runtime loads no model of this opset."""

    newest: int


class LibraryError(RunError):
    """A library of custom ops cannot be loaded."""


class InvalidGraphError(RunError):
    """The runtime finds that a node does not fit its op."""


class OperandError(InvalidGraphError):
    """A node's operands have types or shapes that its op does not take."""


class BufferReuseError(RunError):
    """The runtime gave two tensors one buffer because their declared sizes have one name, and the sizes differ."""


class CrashError(RunError):
    """The child process died."""


class KilledError(CrashError):
    """The system ended the child process, as it does when memory runs out."""


class AbortedError(KilledError):
    """The child process was ended because its work is no longer needed."""


class HangError(RunError):
    """The child process was ended at the time limit."""


def brief(error: object) -> str:
    text = str(error)
    return text if len(text) <= 300 else f"{text[:300]}..."
