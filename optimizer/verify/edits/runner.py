"""Running the original and the edited model at chosen sizes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from optimizer.edits.interface import required_input_names, with_sizes
from optimizer.edits.shape_edit import Place, ShapeEdit
from optimizer.errors import InconclusiveError, ModelError, OptError, UsageError
from optimizer.graph.proto.write import Skeleton
from optimizer.inputs.datasets import Datasets
from optimizer.inputs.probes import InputSettings, Probe, Prober
from optimizer.inputs.random_values import Style
from optimizer.io.load import build_model
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import CrashError, HangError, LibraryError, MissingKernelError, RunError, brief
from optimizer.shapes.declared import is_fixed
from optimizer.verify.interface import declared_inputs, is_invalid
from optimizer.verify.runs.piecewise import Piecewise
from optimizer.verify.runs.records import Run
from optimizer.verify.runs.seeds import Seeds
from optimizer.verify.runs.session import Session
from optimizer.verify.settings import VerifySettings
from optimizer.verify.tolerance import END_TO_END

_ATTEMPTS = 40


class Runner:
    def __init__(self, edit: ShapeEdit, settings: VerifySettings, runtime: Runtime) -> None:
        self.edit = edit
        self.tolerance = END_TO_END._replace(rtol=settings.rtol, atol=settings.atol)
        self.seeds = Seeds(edit.original.proto, settings.inputs.seed)
        self.is_cheap = False
        """Whether the model was quick at the last sizes that inputs were drawn for."""
        self.edited_runs: list[dict[str, list[int]]] = []
        """The shapes that the edited model itself ran on."""
        self._generated = InputSettings(seed=settings.inputs.seed)
        self._runtime = runtime
        self._open: tuple[Skeleton, Sequence[str], Session | Piecewise] | None = None
        proto = edit.edited.proto
        self._given = Datasets(settings.inputs.data, declared_inputs(proto), required_input_names(proto.graph)).feeds
        arrays = {name: fed for feeds in self._given[:1] for name, fed in feeds.items() if isinstance(fed, np.ndarray)}
        shapes = {**{name: fed.shape for name, fed in arrays.items()}, **settings.inputs.shapes}
        self.pinned = {
            axis.place: shapes[name][index]
            for axis in edit.axes
            for name, index in [axis.place]
            if axis.new is None and index < len(shapes.get(name, ()))
        }
        """The sizes of dynamic axes that the user's inputs and test shapes have."""

    @property
    def loads(self) -> bool:
        """Whether the last model that was to run could be loaded."""
        return self._open is not None

    def probes(
        self, sizes: Mapping[Place, int], turn: int = 0, style: Style = "plain", batch: Mapping[str, int] | None = None
    ) -> Iterator[Probe]:
        """Inputs of these sizes, filled with the user's as far as those reach, which are stacked along `batch`."""
        return self._probes(with_sizes(self.edit.edited, {**self.pinned, **sizes}), turn, style, batch or {})

    def _probes(self, sized: Skeleton, turn: int, style: Style, batch: Mapping[str, int]) -> Iterator[Probe]:
        model = build_model(sized)
        self._prober = prober = Prober(model, model.graph.walk(), self._generated)
        self.is_cheap = prober.is_cheap
        for probe in itertools.islice(prober.attempts(turn, style, []), _ATTEMPTS):
            feeds = {name: self._overlaid(name, fed, batch.get(name)) for name, fed in probe.feeds.items()}
            yield probe._replace(feeds=feeds)

    def _overlaid(self, name: str, drawn: Any, batch_axis: int | None) -> Any:
        given = [feeds[name] for feeds in self._given if name in feeds]
        if not given or not isinstance(drawn, np.ndarray):
            return given[0] if given else drawn
        result, starts = drawn.copy(), [0] * drawn.ndim
        for array in given[:1] if batch_axis is None else given:
            if array.ndim == drawn.ndim:
                lengths = [
                    max(min(a, b - start), 0) for a, b, start in zip(array.shape, drawn.shape, starts, strict=True)
                ]
                place = tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))
                result[place] = array[tuple(map(slice, lengths))]
                if batch_axis is not None:
                    starts[batch_axis] += lengths[batch_axis]
        return result

    def first_run(self, model: Skeleton, probes: Iterator[Probe]) -> Run:
        """Raises the first error if the model runs on none."""
        error = None
        for probe in probes:
            try:
                return Run(probe, self.run(model, probe))
            except (CrashError, HangError):
                raise
            except RunError as failure:
                error = error or failure
                if not self.loads:
                    break
        raise error or InconclusiveError(unchecked("inputs of those sizes are too large to generate"))

    def run(self, model: Skeleton, probe: Probe, inner: Sequence[str] = ()) -> dict[str, Any]:
        """The outputs, and the values named in `inner`. Random ops start their draws afresh."""
        if self._open is None or self._open[0] is not model or self._open[1] != inner or self.seeds.are_needed:
            self._open = None
            self._open = model, inner, self._session(self.seeds.stamped(_exposing(model, inner)))
        session = self._open[2]
        outputs = session.run(probe)
        if isinstance(session, Piecewise) and session.lost_precision:
            self.tolerance = self.tolerance._replace(float64_share=1.0)
        if model is self.edit.edited:
            self._check_declarations(outputs)
            self.edited_runs.append({n: list(f.shape) for n, f in probe.feeds.items() if isinstance(f, np.ndarray)})
        return outputs

    def _session(self, model: Skeleton) -> Session | Piecewise:
        session = Session(self._runtime, model)
        try:
            session.open()
        except RunError as error:
            if isinstance(error, LibraryError):
                raise UsageError(f"--custom-op-library: {brief(error)}") from None
            if not isinstance(error, MissingKernelError):
                raise
            return Piecewise(self._runtime, model, self.seeds, self._prober, may_make_up=False)
        return session

    def original_error(self) -> RunError | None:
        """Why the original does not run, at any sizes that it takes."""
        try:
            self.first_run(self.edit.original, self._probes(self.edit.original, 0, "plain", {}))
        except RunError as error:
            return error
        return None

    def refusal(self, error: RunError, what: str) -> OptError:
        """For a run at new sizes that failed. The edit is to blame if the original runs."""
        if isinstance(error, CrashError | HangError):
            return self.obstacle(error)
        if own := self.original_error():
            return self.obstacle(own)
        return UsageError(f"{what}: {brief(error)}")

    def obstacle(self, error: RunError) -> OptError:
        """For a run that failed through no fault of the edit."""
        if isinstance(error.__cause__, MissingKernelError):
            remedy = "pass --custom-op-library with the model's kernels"
        elif isinstance(error, HangError):
            remedy = "pass a longer --timeout"
        elif not self.loads and is_invalid(self.edit.original.proto, error):
            return ModelError(f"the model is invalid: {brief(error)}")
        else:
            remedy = "pass --input-data with real inputs"
        return InconclusiveError(unchecked(f"the model does not run ({brief(error)}); {remedy}"))

    def _check_declarations(self, outputs: Mapping[str, Any]) -> None:
        """Only what the edit wrote counts: the original's own declarations may be stale."""
        for old, new in zip(self.edit.original.proto.graph.output, self.edit.edited.proto.graph.output, strict=True):
            content = outputs[new.name]
            is_checked = isinstance(content, np.ndarray) and (self.edit.opened or _fits(old, content))
            if is_checked and not _fits(new, content):
                declared = [dim.dim_value if is_fixed(dim) else "?" for dim in new.type.tensor_type.shape.dim]
                raise UsageError(
                    f"at the input shapes given, output '{new.name}' has the shape {list(content.shape)}, "
                    f"which does not fit what the model lets it declare: [{', '.join(map(str, declared))}]"
                )


def unchecked(cause: str) -> str:
    return f"the new input shapes could not be verified: {cause}. --no-verify skips the check"


def _fits(info: ValueInfoProto, content: Any) -> bool:
    dims = info.type.tensor_type.shape.dim
    return not info.type.tensor_type.HasField("shape") or (
        len(dims) == content.ndim
        and all(not is_fixed(dim) or dim.dim_value == size for dim, size in zip(dims, content.shape, strict=True))
    )


def _exposing(model: Skeleton, inner: Sequence[str]) -> Skeleton:
    if not inner:
        return model
    copy, outputs = model.copy(), {info.name for info in model.proto.graph.output}
    copy.proto.graph.output.extend(ValueInfoProto(name=name) for name in inner if name not in outputs)
    return copy
