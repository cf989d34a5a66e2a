"""What a runtime has to do to serve as a backend. A backend lives in the child process, and imports little of ours."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from optimizer.runtime.errors import RunError


class ModelFile(NamedTuple):
    path: str
    inputs: Sequence[str]
    """The names of those without a default, in the model's order."""
    outputs: Sequence[str]


class LoadOptions(NamedTuple):
    optimizes: bool = False
    """Whether the runtime runs the model as it would for its users. If not, each node runs as it is written."""
    reuses_buffers: bool = True
    threads: int | None = None
    libraries: Sequence[str] = ()
    """They hold the kernels of custom ops."""


PROFILED_RUNS = 5
"""After one that warms up."""


class Backend(ABC):
    """Holds one model at a time. Its module imports the runtime, so a missing one shows as ModuleNotFoundError.

    Tensors are arrays, sequences lists, maps dicts, and an empty optional is None. A tensor of a type that numpy lacks
    is the tuple (ONNX type, shape, bytes).
    """

    @abstractmethod
    def open(self, model: ModelFile, options: LoadOptions) -> None:
        """Load a model as the runtime's users would, at the precision of its own types."""

    @abstractmethod
    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """The outputs, in the model's order."""

    def profile(self, model: ModelFile, options: LoadOptions, feeds: dict[str, Any]) -> Iterable[tuple[str, float]]:
        """The runtime's name for the op of each kernel, and the seconds that it takes in a run."""
        raise RunError("it cannot tell the time of each op")

    def explain(self, error: Exception) -> RunError:
        """What one of the other methods raised, as a typed error with a message of one line."""
        return RunError(" ".join(str(error).split()) or type(error).__name__)
