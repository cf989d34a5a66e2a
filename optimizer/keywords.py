"""The keywords that each function of the API honours. None stands for the default."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypedDict

from optimizer.edits.shape_syntax import DimSettings, ShapeSettings
from optimizer.graph import Array
from optimizer.settings import PathLike

Texts: TypeAlias = str | Sequence[str] | None
InputData: TypeAlias = PathLike | Mapping[str, Array]


class _Edits(TypedDict, total=False):
    input_shapes: ShapeSettings | None
    dims: DimSettings | None
    inputs: Texts
    outputs: Texts
    freeze_initializers: bool | None


class InspectKeywords(_Edits, total=False):
    target: PathLike | None
    state: Mapping[str, str] | Texts


class CompareKeywords(_Edits, total=False):
    input_data: InputData | Sequence[InputData] | None
    test_shapes: ShapeSettings | None
    rtol: float | None
    atol: float | None
    seed: int | None
    timeout: float | None
    custom_op_libraries: PathLike | Sequence[PathLike] | None
    failing_inputs: PathLike | None
    progress: Callable[[str], None] | None


class BenchKeywords(TypedDict, total=False):
    target: PathLike | None
    threads: int | None
    seconds: float | None
    profile: bool | None
    input_shapes: ShapeSettings | None
    dims: DimSettings | None
    input_data: InputData | Sequence[InputData] | None
    seed: int | None
    timeout: float | None
    custom_op_libraries: PathLike | Sequence[PathLike] | None
    progress: Callable[[str], None] | None


class PlanKeywords(InspectKeywords, CompareKeywords, total=False):
    output: PathLike | None
    verify: bool | None


class OptimizeKeywords(PlanKeywords, total=False):
    skip: Texts
    strict: bool | None
    opset: int | None
    memory_budget: int | str | None
    plan: PathLike | bool | None
