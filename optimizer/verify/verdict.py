"""The outcome of a verification."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from optimizer.inputs.datasets import Feeds, save_feeds

Verdict: TypeAlias = Literal["passed", "failed", "inconclusive"]
_BY_DISTANCE = ("identical", "agrees", "amplifies rounding", "differs")


@dataclass
class Coverage:
    """How many rewrites were checked in each way. Each counts once, under the first way that applies."""

    proven: int = 0
    local: int = 0
    end_to_end: int = 0
    uncovered: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Verification:
    verdict: Verdict = "inconclusive"
    message: str = ""
    outputs: list[dict[str, Any]] = field(default_factory=list)
    runs: int = 0
    """On how many sets of inputs both models ran."""
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    interface: list[str] = field(default_factory=list)
    """How the inputs and outputs differ."""
    culprit: dict[str, Any] | None = None
    failing_inputs: str | None = None

    def conclude(self, verdict: Verdict, message: str) -> Self:
        self.verdict, self.message = verdict, message
        return self

    def fail_on(self, feeds: Feeds, path: Path | None, message: str) -> Self:
        """Conclude that these inputs show a mismatch, and save them."""
        saved = self.failing_inputs = save_feeds(feeds, path)
        return self.conclude("failed", message + (f". The inputs are saved in {saved}" if saved else ""))

    def note_ignored(self, arrays: list[str]) -> Self:
        if arrays:
            self.message += f"; ignored in --input-data, as no input of the model: {listed(arrays)}"
        return self

    def note_amplification(self) -> None:
        for output in self.outputs:
            if output["status"] == "differs":
                output["status"] = "amplifies rounding"

    def add_stage_before(self, earlier: "Verification", stage: str) -> None:
        """Speak for a stage that led to this one's reference as well. The errors of the two add up."""
        self.message = f"{stage}: {earlier.message}; the rest: {self.message}"
        ours, theirs = self.coverage, earlier.coverage
        self.coverage = Coverage(*(getattr(ours, way) + getattr(theirs, way) for way in vars(ours)))
        for own, before in zip(self.outputs, earlier.outputs, strict=False):
            own["status"] = max(own["status"], before["status"], key=_BY_DISTANCE.index)
            for key in ("max_abs_error", "max_rel_error"):
                own[key] = None if None in (own[key], before[key]) else own[key] + before[key]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
