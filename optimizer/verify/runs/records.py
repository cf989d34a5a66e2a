"""A run of the original, and how another model did on the same inputs."""

from typing import Any, NamedTuple

from optimizer.inputs.probes import Probe
from optimizer.runtime.errors import RunError, brief
from optimizer.verify.tolerance import Difference


class Run(NamedTuple):
    probe: Probe
    outputs: dict[str, Any]


class Rerun(NamedTuple):
    """How the second model did on the inputs of one run of the original."""

    run: Run
    differences: dict[str, Difference]
    error: RunError | None = None
    built_in: dict[str, Difference] | None = None
    """The differences by the built-in tolerance, if the user set another."""

    @property
    def unloosened(self) -> "Rerun":
        """As it would stand if the user had not widened the tolerance."""
        return Rerun(self.run, self.built_in) if self.built_in and self.agrees else self

    @property
    def agrees(self) -> bool:
        return self.error is None and all(difference.agrees for difference in self.differences.values())

    def __str__(self) -> str:
        if self.error:
            return f"fails where the original runs ({brief(self.error)})"
        name, difference = next(item for item in self.differences.items() if not item[1].agrees)
        return f"gives other results: output '{name}' {difference}"
