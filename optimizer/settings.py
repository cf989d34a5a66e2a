"""Everything that a job can be told. Each field is a keyword of the API and an option of the command."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from onnx import GraphProto

from optimizer.edits.shape_syntax import DimSettings, ShapeSettings, parse_shapes
from optimizer.errors import UsageError, unknown_name
from optimizer.runtime.child import DEFAULT_TIMEOUT, Runtime

if TYPE_CHECKING:
    from optimizer.graph import Array
    from optimizer.io.inputs import Inputs
    from optimizer.rewrite import Pass
    from optimizer.verify import VerifySettings

PathLike: TypeAlias = str | os.PathLike[str]

_LISTS = ("passes", "skip", "inputs", "outputs", "input_data", "custom_op_libraries")


class Settings(NamedTuple):
    output: PathLike | None = None
    passes: Sequence[str | Pass] | None = None
    skip: Sequence[str] = ()
    target: PathLike = "cpu"
    strict: bool = False
    state: Mapping[str, str] | Sequence[str] | str = ()
    memory_budget: int | str | None = None
    plan: PathLike | bool | None = None

    input_shapes: ShapeSettings = ()
    dims: DimSettings = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    freeze_initializers: bool = False
    opset: int | None = None

    verify: bool = True
    input_data: Sequence[PathLike | Mapping[str, Array]] = ()
    test_shapes: ShapeSettings = ()
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    timeout: float | None = None
    custom_op_libraries: Sequence[PathLike] = ()
    failing_inputs: PathLike | None = None

    threads: int | None = None
    seconds: float = 1.0
    profile: bool = False

    timeline: bool = False
    """Whether the report gets the live bytes and the buffers at each step, which the HTML report plots."""
    progress: Callable[[str], None] | None = None
    command_inputs: Inputs | None = None
    """What else is read by the command that the job is a part of, such as the other models of a batch."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], honoured: Collection[str] | None = None) -> Settings:
        """Checks what can be checked without a model. One item may stand for a list of one, None for the default."""
        for key in keywords:
            if key not in cls._fields:
                raise unknown_name("keyword", key, honoured or cls._fields)
            if honoured and key not in honoured:
                raise UsageError(f"the keyword '{key}' would have no effect here; choose from {', '.join(honoured)}")
        given: dict[str, Any] = {
            key: _listed(item) if key in _LISTS else item for key, item in keywords.items() if item is not None
        }
        settings = cls(**given)
        for name in ("rtol", "atol", "seed", "timeout", "threads", "seconds"):
            number, may_be_zero = getattr(settings, name), name not in ("timeout", "threads")
            if number is not None and not (0 <= number < math.inf and (number or may_be_zero)):
                raise UsageError(f"--{name} must be finite and {'not negative' if may_be_zero else 'positive'}")
        if not isinstance(settings.plan, bool | None):
            refuse_model_name(settings.plan)
        if (path := settings.failing_inputs) and os.path.isfile(path) and Path(path).suffix.lower() != ".npz":
            raise UsageError(f"--failing-inputs: {path} is not a .npz file, and would be overwritten")
        return settings

    def state_pairs(self) -> list[tuple[str, str]]:
        if isinstance(self.state, Mapping):
            return list(self.state.items())
        pairs = []
        for text in [self.state] if isinstance(self.state, str) else self.state:
            for pair in text.split(","):
                output, _, input_name = map(str.strip, pair.partition("="))
                if not output or not input_name:
                    raise UsageError(f"--state: cannot read '{pair}'; write it as OUTPUT=INPUT")
                pairs.append((output, input_name))
        return pairs

    def deployed_runtime(self, name: str) -> Runtime:
        return Runtime(name, self.timeout or DEFAULT_TIMEOUT, [Path(path) for path in self.custom_op_libraries])

    def for_verification(self, graph: GraphProto) -> VerifySettings:
        import tempfile

        from optimizer.inputs.probes import InputSettings
        from optimizer.verify import VerifySettings

        failing = self.failing_inputs or Path(tempfile.gettempdir(), f"opt-failing-inputs-{os.urandom(4).hex()}.npz")
        shapes = _test_shapes(self.test_shapes, graph) if self.test_shapes else {}
        settings = VerifySettings(
            inputs=InputSettings(self.input_data, shapes, self.seed),
            rtol=self.rtol,
            atol=self.atol,
            custom_op_libraries=[Path(path) for path in self.custom_op_libraries],
            failure_path=Path(failing),
        )
        return settings if self.timeout is None else settings._replace(timeout=self.timeout)


def refuse_model_name(plan: PathLike) -> None:
    """`opt --plan a.onnx b.onnx` would otherwise replace a model with JSON."""
    if Path(plan).suffix.lower() == ".onnx":
        raise UsageError(f"cannot write a memory plan to {plan}, which is the name of a model; end it in .json")


def _listed(item: Any) -> list[Any]:
    return list(item) if isinstance(item, Iterable) and not isinstance(item, str | Mapping) else [item]


def _test_shapes(given: ShapeSettings, graph: GraphProto) -> dict[str, tuple[int, ...]]:
    from optimizer.edits.interface import check_rank, required_input_names

    shapes = parse_shapes(given, required_input_names(graph), "--test-shape")
    for info in graph.input:
        if (shape := shapes.get(info.name)) is None:
            continue
        check_rank(info, shape, "--test-shape")
        if not all(isinstance(size, int) for size in shape):
            raise UsageError(f"--test-shape: every dimension of '{info.name}' must be a number")
        for axis, (dim, size) in enumerate(zip(info.type.tensor_type.shape.dim, shape, strict=False)):
            if dim.dim_value > 0 and dim.dim_value != size:
                raise UsageError(
                    f"--test-shape: axis {axis} of '{info.name}' is fixed at {dim.dim_value}; use --input-shape"
                )
    return {name: tuple(int(size or 0) for size in shape) for name, shape in shapes.items()}
