"""What `optimize` returns."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from optimizer.collisions import inputs_of, refuse_collisions
from optimizer.errors import ModelError
from optimizer.graph.blobs import SourceFile
from optimizer.graph.proto.write import Skeleton
from optimizer.io.layout import inline_pieces, join_pieces, to_model_proto
from optimizer.io.load import Loaded, ModelSource, load
from optimizer.io.write import ModelStaging, stored_size
from optimizer.report import Report
from optimizer.settings import PathLike, Settings


class Result:
    """An optimized model. Its untouched weights are still in the source's files, or in those that it was written to."""

    def __init__(
        self, report: Report, plan: dict[str, Any] | None, skeleton: Skeleton, source: Loaded, written: list[SourceFile]
    ) -> None:
        self.report = report
        self.plan = plan
        """The memory plan as it would be written, if one was asked for."""
        self._skeleton = skeleton
        self._source = source
        self._copies = [written] if written else []

    def save(self, path: PathLike) -> None:
        """Write the model atomically, with a data file beside it if it needs one."""
        skeleton, holder = self._intact_content()
        inputs = inputs_of(Settings(), self._source, holder)
        refuse_collisions(inputs, [path], [])
        with ModelStaging(Path(path), holder, inputs) as staging:
            staging.write_model(skeleton)
            staging.commit()
        self._copies.append(staging.files)

    def to_proto(self) -> ModelProto:
        """The model with all its weights in memory."""
        return to_model_proto((self._intact_copy() or self._intact_content())[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds all the weights, since it may be opened where or when the files are gone."""
        return _unpickled, (self.report, self.plan, join_pieces(inline_pieces(self._intact_content()[0])))

    def _intact_content(self) -> tuple[Skeleton, Loaded]:
        try:
            for file in self._skeleton.blobs.files:
                file.check_unchanged()
        except ModelError as error:
            if copy := self._intact_copy():
                return copy
            raise ModelError(f"the result's weights are gone, and no saved copy of it is intact: {error}") from None
        return self._skeleton, self._source

    def _intact_copy(self) -> tuple[Skeleton, Loaded] | None:
        for files in self._copies:
            with suppress(ModelError):
                copy = load(files[0].path)
                for file in files:
                    file.check_unchanged()
                return copy.skeleton, copy
        return None


def _unpickled(report: Report, plan: dict[str, Any] | None, model: bytes) -> Result:
    loaded = load(model)
    return Result(report, plan, loaded.skeleton, loaded, [])


def load_any(source: ModelSource | Result) -> Loaded:
    if not isinstance(source, Result):
        return load(source)
    skeleton, holder = source._intact_content()
    return replace(holder, skeleton=skeleton, size=stored_size(skeleton, holder, "model.onnx"), is_result=True)
