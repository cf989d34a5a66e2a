"""The public functions. Their keywords mirror the command's options."""

from __future__ import annotations

import gc
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, Unpack

from optimizer import report as facts
from optimizer.collisions import inputs_of, refuse_collisions
from optimizer.errors import VERDICT_ERRORS, InconclusiveError, OptError, explained
from optimizer.io.load import ModelSource
from optimizer.io.staging import Staging
from optimizer.job import Job, execute_plan
from optimizer.keywords import BenchKeywords, CompareKeywords, InspectKeywords, OptimizeKeywords, PlanKeywords
from optimizer.pipeline import load_target
from optimizer.prepare import build_checked, check_shapes, edit_both, edit_interface, with_declared_state
from optimizer.result import Result, load_any
from optimizer.rewrite import Pass
from optimizer.runtime.child import Runtime
from optimizer.settings import Settings, refuse_model_name

AnyModel: TypeAlias = ModelSource | Result


class Comparison(NamedTuple):
    """True if the models were found equivalent."""

    verdict: str
    message: str
    report: facts.Report

    @property
    def equivalent(self) -> bool:
        return self.verdict == "passed"

    def __bool__(self) -> bool:
        return self.equivalent


def optimize(
    model: AnyModel, passes: Sequence[str | Pass] | str | Pass | None = None, **settings: Unpack[OptimizeKeywords]
) -> Result:
    """Run `passes`, or the target's pipeline, and verify the result.

    Raises an `OptError` whose `exit_code` is the command's and whose `report` says how far the job got.
    """
    return optimize_with(model, {"passes": passes, **settings}, ["passes", *OptimizeKeywords.__annotations__])


def optimize_with(model: AnyModel, keywords: Mapping[str, Any], honoured: Collection[str] | None = None) -> Result:
    """The command has a few more keywords than the API."""
    report = facts.blank_report(_name(model))
    with _attaching(report), _collector_paused(), ExitStack() as resources:
        return Job(Settings.from_keywords(keywords, honoured), report, resources).run(model)


def compare(first: AnyModel, second: AnyModel, **settings: Unpack[CompareKeywords]) -> Comparison:
    """Whether two models have the same interface and compute the same. Raises only if it cannot start."""
    return compare_with(first, second, settings, CompareKeywords.__annotations__)


def compare_with(
    first: AnyModel, second: AnyModel, keywords: Mapping[str, Any], honoured: Collection[str] | None = None
) -> Comparison:
    from optimizer.verify import Verification
    from optimizer.verify.compare import compare_models

    report = facts.blank_comparison([_name(first), _name(second)])
    with _attaching(report):
        parsed = Settings.from_keywords(keywords, honoured)
        one, other = load_any(first), load_any(second)
        refuse_collisions(inputs_of(parsed, one, other), [], [("the failing inputs", parsed.failing_inputs)])
        with one.unchanged(), other.unchanged():
            try:
                a, b = edit_both(one.skeleton, other.skeleton, parsed)
            except InconclusiveError as error:
                verification = Verification("inconclusive", str(error))
            else:
                verification = compare_models(a, b, parsed.for_verification(a.proto.graph), parsed.progress)
    report["verification"] = verification.to_json()
    if verification.verdict != "passed":
        report |= {"exit_code": VERDICT_ERRORS[verification.verdict].exit_code, "error": verification.message}
    return Comparison(verification.verdict, verification.message, report)


def bench(model: AnyModel, other: AnyModel | None = None, **settings: Unpack[BenchKeywords]) -> facts.Report:
    """Measured latency, start-up time and memory in the target's runtime. Two models take turns, and get a ratio."""
    from optimizer.measurement import bench_models

    parsed = Settings.from_keywords(settings, BenchKeywords.__annotations__)
    models = [model] if other is None else [model, other]
    return bench_models([load_any(each) for each in models], [_name(each) for each in models], parsed)


def inspect(model: AnyModel, **settings: Unpack[InspectKeywords]) -> facts.Report:
    """A model's interface, ops, size, MACs, peak activation memory, and the limits of the target that it breaks."""
    parsed = Settings.from_keywords(settings, InspectKeywords.__annotations__)
    target, loaded = load_target(parsed.target), load_any(model)
    skeleton, shapes = edit_interface(loaded.skeleton, parsed)
    ir = build_checked(skeleton, parsed)
    check_shapes(shapes, parsed._replace(verify=False))
    target, graph = with_declared_state(target, ir, parsed), ir.graph
    return {
        "format": facts.FORMAT,
        "model": _name(model),
        "target": target.name,
        "producer": f"{ir.header.producer_name} {ir.header.producer_version}".strip(),
        "ir_version": ir.ir_version,
        "opsets": ir.opsets,
        "inputs": [facts.describe_port(graph.inputs[value]) for value in graph.required_inputs],
        "outputs": [facts.describe_port(info) for info in graph.output_infos],
        "overridable_initializers": sum(value.const is None for value in graph.inputs) - len(graph.required_inputs),
        **facts.figures(ir, loaded.size, target),
        "violations": facts.describe_violations(ir, target),
    }


def plan(model: AnyModel, **settings: Unpack[PlanKeywords]) -> dict[str, Any]:
    """The memory plan of a model as it is, executed against onnxruntime unless `verify` is False."""
    return plan_with_facts(model, Settings.from_keywords(settings, PlanKeywords.__annotations__))[0]


def plan_with_facts(model: AnyModel, settings: Settings) -> tuple[dict[str, Any], facts.Report]:
    from optimizer.memory.plan_file import plan_to_json
    from optimizer.memory.planner import plan_memory

    target, loaded = load_target(settings.target), load_any(model)
    with ExitStack() as resources:
        staging = None
        if settings.output is not None:
            refuse_model_name(settings.output)
            staging = resources.enter_context(Staging(Path(settings.output)))
        written = [("the plan", settings.output), ("the failing inputs", settings.failing_inputs)]
        refuse_collisions(inputs_of(settings, loaded), [], written)
        skeleton, shapes = edit_interface(loaded.skeleton, settings)
        ir = build_checked(skeleton, settings)
        check_shapes(shapes, settings)
        planned = plan_memory(ir, with_declared_state(target, ir, settings))
        if settings.verify:
            from optimizer.verify import Verifier

            verification = settings.for_verification(skeleton.proto.graph)
            verifier = Verifier(skeleton, ir, verification, settings.progress)
            with loaded.unchanged(), verifier, Runtime() as runtime:
                execute_plan(planned, ir, verifier, runtime)
        content = plan_to_json(planned)
        if staging:
            staging.write_json(content)
            staging.commit()
    return content, facts.describe_plan(planned) | {
        "executed": settings.verify,
        "warnings": staging.warnings if staging else [],
    }


def _name(model: AnyModel) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None


@contextmanager
def _attaching(report: facts.Report) -> Iterator[None]:
    try:
        yield
    except OptError as error:
        error.report = facts.failed(report, error)
        raise
    except Exception as cause:
        failure = explained(cause)
        failure.report = facts.failed(report, failure)
        raise failure from cause


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is one large web of long-lived objects, which the collector would scan over and over for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
