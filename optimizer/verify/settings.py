"""What verification can be told."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from optimizer.errors import UsageError
from optimizer.inputs.probes import InputSettings
from optimizer.runtime.child import DEFAULT_TIMEOUT, Runtime


class VerifySettings(NamedTuple):
    inputs: InputSettings = InputSettings()
    rtol: float | None = None
    atol: float | None = None
    custom_op_libraries: Sequence[Path] = ()
    timeout: float = DEFAULT_TIMEOUT
    """Seconds that the runtime may take to load a model, or to run it once."""
    failure_path: Path | None = None
    """Where to save the inputs that show a mismatch."""

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def runtime(self) -> Runtime:
        for library in self.custom_op_libraries:
            if not library.is_file():
                raise UsageError(f"--custom-op-library: {library} is not a file")
        return Runtime(None, self.timeout, self.custom_op_libraries, any_opset=True)
