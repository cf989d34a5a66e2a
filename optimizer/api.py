"""The public functions. Each takes a path or a ModelProto, and keywords that mirror the command's options."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from optimizer import report as facts
from optimizer.collisions import inputs_of, refuse_collisions
from optimizer.errors import VERDICT_ERRORS, InconclusiveError, OptError, explained
from optimizer.io.load import ModelSource, load
from optimizer.io.staging import Staging
from optimizer.job import Job, execute_plan
from optimizer.prepare import build_checked, check_shapes, edit_both, edit_interface, with_declared_state
from optimizer.result import Result
from optimizer.rewrite import Pass
from optimizer.runtime.child import Runtime
from optimizer.settings import Settings, refuse_model_name
from optimizer.targets import load_target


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


def optimize(model: ModelSource, passes: Sequence[str | Pass] | str | None = None, **settings: Any) -> Result:
    """Run `passes`, or the target's pipeline, and verify the result. See `Settings` for the keywords.

    Raises an `OptError` whose `exit_code` is the command's and whose `report` says how far the job got.
    """
    report = facts.blank_report(_name(model))
    with _attaching(report), _collector_paused(), ExitStack() as resources:
        return Job(Settings.from_keywords({"passes": passes, **settings}), report, resources).run(model)


def compare(first: ModelSource, second: ModelSource, **settings: Any) -> Comparison:
    """Whether two models have the same interface and compute the same. Raises only if it cannot start."""
    from optimizer.verify import Verification
    from optimizer.verify.compare import compare_models

    report = facts.blank_comparison([_name(first), _name(second)])
    with _attaching(report):
        parsed = Settings.from_keywords(settings)
        one, other = load(first), load(second)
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


def inspect(model: ModelSource, **settings: Any) -> facts.Report:
    """A model's interface, ops, size, MACs, peak activation memory, and the limits of the target that it breaks."""
    parsed = Settings.from_keywords(settings)
    target, loaded = load_target(parsed.target), load(model)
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


def plan(model: ModelSource, **settings: Any) -> dict[str, Any]:
    """The memory plan of a model as it is, executed against onnxruntime unless `verify` is False."""
    return plan_with_facts(model, Settings.from_keywords(settings))[0]


def plan_with_facts(model: ModelSource, settings: Settings) -> tuple[dict[str, Any], facts.Report]:
    from optimizer.memory.plan import plan_memory

    target, loaded = load_target(settings.target), load(model)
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
            verifier = resources.enter_context(Verifier(skeleton, ir, verification, settings.progress))
            with loaded.unchanged():
                execute_plan(planned, ir, verifier, resources.enter_context(Runtime()))
        content = planned.to_json()
        if staging:
            staging.write_json(content)
            staging.commit()
    return content, facts.describe_plan(planned) | {
        "executed": settings.verify,
        "warnings": staging.warnings if staging else [],
    }


def _name(model: ModelSource) -> str | None:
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
