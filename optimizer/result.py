"""What `optimize` returns."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from optimizer.graph.to_proto import Skeleton
from optimizer.io.layout import to_model_proto
from optimizer.io.load import Loaded, load
from optimizer.io.write import Staging

if TYPE_CHECKING:
    from optimizer.memory.plan import Plan
    from optimizer.report import Report
    from optimizer.settings import PathLike


class Result:
    """An optimized model. Its untouched weights are still in the source's files, which must stay until it is saved."""

    def __init__(self, report: Report, plan: Plan | None, content: tuple[Skeleton, Loaded] | Path) -> None:
        self.report = report
        self.memory_plan = plan
        self._content = content

    @property
    def plan(self) -> dict[str, Any] | None:
        """The memory plan as it would be written, if one was asked for."""
        return self.memory_plan.to_json() if self.memory_plan else None

    def save(self, path: PathLike) -> None:
        """Write the model atomically, with a data file beside it if it needs one."""
        skeleton, source = self._skeleton_and_source()
        with Staging(Path(path)) as staging:
            staging.write_model(skeleton, source)
            staging.commit()
        if source.is_stored_at(Path(path)):  # the weights that we pointed to have just been replaced
            self._content = Path(path).absolute()

    def to_proto(self) -> ModelProto:
        """The model with all its weights in memory."""
        return to_model_proto(self._skeleton_and_source()[0])

    def _skeleton_and_source(self) -> tuple[Skeleton, Loaded]:
        if isinstance(self._content, Path):
            written = load(self._content)
            self._content = written.skeleton, written
        return self._content
