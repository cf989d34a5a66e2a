"""What a runtime has to do to serve as a backend. A backend lives in the child process, and imports little of ours."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from optimizer.runtime.errors import RunError


class LoadOptions(NamedTuple):
    optimizes: bool = False
    """Whether the runtime runs the model as it would for its users. If not, each node runs as it is written."""
    reuses_buffers: bool = True
    threads: int | None = None
    libraries: Sequence[str] = ()
    """They hold the kernels of custom ops."""


class Backend(Protocol):
    """Holds one model at a time.

    Tensors are arrays, sequences lists, maps dicts, and an empty optional is None. A tensor of a type that numpy lacks
    is the tuple (ONNX type, shape, bytes).
    """

    def load(self, model: bytes, folder: str | None, options: LoadOptions) -> None:
        """`folder` is where the locations of external data start."""

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """The outputs, in the model's order."""

    def unload(self) -> None: ...

    def explain(self, error: Exception) -> RunError:
        """What one of the other methods raised, as a typed error with a message of one line."""
