"""One model's way through the tool: load, edit, exact passes, verify, lossy passes, measure, write."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import defs

from optimizer import report as facts
from optimizer.collisions import inputs_of, refuse_collisions
from optimizer.errors import VERDICT_ERRORS, InconclusiveError, LimitError, MismatchError, ModelError, UsageError
from optimizer.graph import Model
from optimizer.graph.proto.read import initializer_names
from optimizer.graph.proto.write import Skeleton, model_to_skeleton
from optimizer.hints import hints
from optimizer.io.load import Loaded, ModelSource, build_model, load
from optimizer.io.staging import Staging
from optimizer.io.write import ModelStaging, stored_size
from optimizer.ops.registry import PLUGIN_FAULTS
from optimizer.ops.traits import ACTIVATIONS
from optimizer.opsets import converted, needs_lowering, opset_for
from optimizer.pipeline import Pipeline, build_pipeline, load_target, lowering_pipeline, make_step
from optimizer.prepare import build_checked, check_shapes, edit_interface, with_declared_state
from optimizer.result import Result, load_any
from optimizer.rewrite import Pass
from optimizer.rewrite.driver import Rewriter, Step
from optimizer.rewrite.registry import check_skipped, find_pass
from optimizer.runtime.child import Runtime
from optimizer.runtime.launch import REFERENCE
from optimizer.settings import Settings
from optimizer.shapes import find_contradiction
from optimizer.targets import Target
from optimizer.units import format_size, parse_size

if TYPE_CHECKING:
    from optimizer.memory.plan import Plan
    from optimizer.verify import Verification, Verifier
    from optimizer.verify.deployment import Stored


class Job:
    """Fills in `report` as it goes, so that a failure leaves what was known by then."""

    def __init__(self, settings: Settings, report: facts.Report, resources: ExitStack) -> None:
        self._settings = self._verification = settings
        self._report = report
        self._resources = resources
        self._progress = settings.progress or (lambda _: None)
        self._target = load_target(settings.target)
        if settings.opset is not None:
            self._target = self._target._replace(opset=settings.opset)
        # Mistakes are named before any work. The default passes hold none, so they load while the original runs.
        is_default = settings.passes is None and settings.target == "cpu"
        self._pipeline = None if is_default else build_pipeline(self._target, settings.passes, self._target.opset)
        self._skip = check_skipped(settings.skip, [each for each in settings.passes or () if isinstance(each, Pass)])
        if self._pipeline:  # a pass that is there in spite of the profile's `skip` was named again
            self._skip |= set(self._target.skip) - {step.definition.name for step in self._pipeline.steps}
        self._budget = None if settings.memory_budget is None else str(settings.memory_budget).strip().lower()
        self._budget_bytes = parse_size(str(settings.memory_budget)) if self._budget not in (None, "min") else None
        self._children = resources.enter_context(ExitStack())
        self._runtime = self._children.enter_context(Runtime())
        self._deployed: Runtime | None = None
        if self._target.runtime and settings.verify:
            self._deployed = self._children.enter_context(settings.deployed_runtime(self._target.runtime))
            self._deployed.start()
            if self._target.runtime != REFERENCE:
                self._deployed.require_installed()
        self._earlier: Verification | None = None
        self._steps: list[Step] = []
        self._rewriters: list[Rewriter] = []
        lossy = [step.definition.name for step in self._pipeline.lossy] if self._pipeline else []
        if set(lossy) - self._skip and settings.verify and settings.rtol is settings.atol is None:
            raise UsageError(f"the pass {lossy[0]} is lossy; say how far the outputs may move with --rtol or --atol")
        report["target"] = self._target.name

    def run(self, source: ModelSource | Result) -> Result:
        self._progress("loading")
        loaded = load_any(source)
        model_file, plan_file = self._stage(loaded)
        with loaded.unchanged():
            skeleton, plan = self._optimize(loaded, model_file)
        self._children.close()  # they map the files that are about to be renamed, which Windows does not allow
        content = _plan_content(plan) if plan else None
        if content and plan_file:
            plan_file.write_json(content)
        with plan_file.committed_unless_failing() if plan_file else nullcontext():
            if model_file:  # last, so that no failure follows it
                model_file.commit()
                self._describe_output(model_file)
        self._report["warnings"] += plan_file.warnings if plan_file else []
        return Result(self._report, content, skeleton, loaded, model_file.files if model_file else [])

    def _optimize(self, loaded: Loaded, model_file: ModelStaging | None) -> tuple[Skeleton, Plan | None]:
        settings, report = self._settings, self._report
        reference, shapes = edit_interface(loaded.skeleton, settings)
        weights = initializer_names(graph := reference.proto.graph)
        if any(node.op_type in ACTIVATIONS and weights.issuperset(node.input) for node in graph.node):
            self._runtime.start()  # folding may need it, and it starts in about the time that inference takes
        model = build_checked(reference, settings)
        self._target = with_declared_state(self._target, model, settings)
        # Fixing dynamic sizes asks nothing new of the graph, and verification runs it at them anyway.
        may_wait = shapes and not shapes.opened and all(value.shape is not None for value in model.graph.outputs)
        finding = "" if may_wait else check_shapes(shapes, settings)
        lossy = [
            step for step in (self._pipeline.lossy if self._pipeline else ()) if step.definition.name not in self._skip
        ]
        if lossy:  # the user's tolerance is for the lossy stage alone
            self._verification = settings._replace(rtol=None, atol=None)
        verifier = self._start_verifier(reference, model)
        report["before"] = facts.figures(model, loaded.size, self._target)
        edited = reference is not loaded.skeleton and reference.proto != loaded.skeleton.proto
        pipeline = self._pipeline or build_pipeline(self._target, None, self._target.opset)
        self._steps = pipeline.steps
        original = reference, None if edited or loaded.is_result else loaded.path
        opset = opset_for(model, self._target, settings.passes is None)
        if needs_lowering(model, self._target, opset):
            reference, verifier, start = self._lower(model, opset, pipeline, reference, verifier)
            model, edited = build_model(start), True
        elif opset != model.opset:
            model, edited = build_model(converted(reference, opset)), True
        with self._rewriting(model, reference, verifier) as rewriter:
            pipeline.run(rewriter)
            fitting = None if lossy else self._fit_memory(rewriter)
        if lossy:
            reference, edited = self._run_lossy(lossy, rewriter, verifier), edited or bool(report["rewrites"])
            verifier = self._start_verifier(reference, model := build_model(reference))
            with self._rewriting(model, reference, verifier) as rewriter:
                fitting = self._fit_memory(rewriter)
        skeleton = model_to_skeleton(model)
        plan = self._plan(model)
        report["changed"] = edited or model.changed
        size = stored_size(skeleton, loaded, model_file.destination.name if model_file else "model.onnx")
        report["after"] = facts.figures(model, size, self._target, plan)
        report["violations"] = facts.describe_violations(model, self._target)
        if settings.timeline:
            from optimizer.memory.planner import plan_memory

            is_plannable = report["after"]["peak_activation_bytes_at_least"] is not None
            report["timeline"] = (plan or plan_memory(model, self._target, 0)).timeline() if is_plannable else None
        self._enforce_limits(plan, fitting)

        if model_file:
            self._progress("writing")
            model_file.is_read_next = verifier is not None
            model_file.write_model(skeleton)
        if verifier:
            self._progress("verifying")
            written = load(model_file.path).skeleton if model_file else skeleton
            verification = verifier.check(written, model, rewriter.log)
            if may_wait and verification.verdict == "inconclusive" and not verification.runs:
                check_shapes(shapes, settings)
            if finding and verification.verdict == "passed":
                verification.message += f"; {finding}"
            if not lossy or verification.verdict != "passed":
                self._accept(verification)
            self._check_deployment(verifier, (written, model_file.path if model_file else None), original)
            if plan and settings.plan:
                self._progress("executing the memory plan")
                execute_plan(plan, model, verifier, self._runtime)
                report["memory"]["executed"] = True
        return skeleton, plan

    def _lower(
        self, model: Model, opset: int, pipeline: Pipeline, reference: Skeleton, verifier: Verifier | None
    ) -> tuple[Skeleton, Verifier | None, Skeleton]:
        """Spell out what an older opset lacks, and verify that.

        Returns the new reference, its verifier and its conversion. A log of rewrites cannot reach across a
        conversion, so what follows is verified against the lowered model.
        """
        lowering = lowering_pipeline(pipeline, self._target)
        self._steps = list(dict.fromkeys([*pipeline.steps, *lowering.in_order]))
        with self._rewriting(model, reference, verifier, self._target._replace(opset=opset)) as rewriter:
            lowering.run(rewriter)
        start = lowered = model_to_skeleton(model)
        try:
            start = converted(lowered, opset, lowering.in_order[0].missed)
        except UsageError:
            if self._target.opset is not None:  # or else the nodes that remain are reported as breaking a limit
                raise
        if verifier:
            self._progress("verifying")
            self._accept(earlier := verifier.check(lowered, model, rewriter.log))
            self._earlier = earlier
            verifier.baseline.close()
        return lowered, self._start_verifier(lowered, build_model(lowered)), start

    def _check_deployment(self, verifier: Verifier, result: Stored, original: Stored) -> None:
        if (runtime := self._deployed) is None:
            return
        from optimizer.verify.deployment import check_deployment

        self._progress(f"running the result in {runtime.name}")
        self._report["deployment"] = outcome = check_deployment(runtime, verifier, result, original)._asdict()
        if outcome["verdict"] != "passed":
            raise MismatchError(outcome["message"])

    def _stage(self, loaded: Loaded) -> tuple[ModelStaging | None, Staging | None]:
        output, plan, enter = self._settings.output, self._settings.plan, self._resources.enter_context
        inputs, model_file = inputs_of(self._settings, loaded), None
        refuse_collisions(inputs, [output], [("the plan", plan), ("the failing inputs", self._settings.failing_inputs)])
        if output is not None:
            may_replace = not inputs.is_another_model(output, loaded.path)
            model_file = enter(ModelStaging(Path(output), loaded, inputs, may_replace))
        return model_file, None if plan is None or isinstance(plan, bool) else enter(Staging(Path(plan)))

    def _describe_output(self, written: ModelStaging) -> None:
        report, path, files = self._report, written.destination, written.files
        report["output"] = str(path)
        report["data_file"] = str(path.with_name(files[1].path.name)) if files[1:] else None
        report["left_data_files"] = list(map(str, written.left))
        report["after"]["bytes"] = sum(file.size for file in files)
        report["warnings"] += written.warnings

    def _start_verifier(self, reference: Skeleton, model: Model) -> Verifier | None:
        if not self._settings.verify:
            return None
        verifier = self._new_verifier(reference, model)
        # Checking each rewrite on its own would vouch for a model that can never run.
        if (contradiction := find_contradiction(model)) and verifier.baseline.first_run() is None:
            raise ModelError(f"the model is invalid: {contradiction}")
        return verifier

    def _new_verifier(self, reference: Skeleton, model: Model) -> Verifier:
        from optimizer.verify import Verifier

        settings = self._verification.for_verification(reference.proto.graph)
        return self._children.enter_context(Verifier(reference, model, settings, self._settings.progress))

    @contextmanager
    def _rewriting(
        self, model: Model, reference: Skeleton, verifier: Verifier | None, target: Target | None = None
    ) -> Iterator[Rewriter]:
        """Afterwards the report says what all passes have done so far, even if one has failed."""
        steps, skip, warnings = self._steps, self._skip, []
        if obstacle := _obstacle_to_rewriting(model):
            skip |= {"fit-memory", *(step.definition.name for step in steps)}
            warnings.append(f"no pass ran: {obstacle}")
        self._rewriters.append(Rewriter(model, target or self._target, self._runtime, skip, self._settings.progress))
        try:
            yield self._rewriters[-1]
        except MismatchError:  # rules may rely on the model being valid
            (verifier or self._new_verifier(reference, build_model(reference))).baseline.refuse_invalid()
            raise
        finally:
            self._report["passes"] = facts.describe_passes(steps)
            self._report["rewrites"] = facts.describe_rewrites([x for each in self._rewriters for x in each.log])
            self._report["hints"] = [
                *dict.fromkeys(note for step in steps for note in step.notes),
                *hints(steps, self._target),
            ]
            self._report["warnings"] = [
                *warnings,
                *PLUGIN_FAULTS,
                *(x for each in self._rewriters for x in each.faults),
            ]

    def _fit_memory(self, rewriter: Rewriter) -> Step | None:
        if self._budget is None:
            return None
        self._steps.append(fitting := make_step(find_pass("fit-memory"), self._target, {"budget": self._budget}))
        rewriter.settle([fitting])
        rewriter.refresh_shapes()
        return fitting

    def _run_lossy(self, steps: list[Step], done: Rewriter, verifier: Verifier | None) -> Skeleton:
        """Verify what the exact passes have `done`, run the lossy ones, and measure their result against that."""
        exact = model_to_skeleton(done.model)
        if verifier:
            self._accept(verifier.check(exact, done.model, done.log))
        with self._rewriting(build_model(exact), exact, verifier) as rewriter:
            Pipeline([], steps, False, []).run(rewriter)
        result = model_to_skeleton(rewriter.model)
        if verifier:
            from optimizer.verify.compare import compare_models
            from optimizer.verify.verdict import Coverage

            settings = self._settings.for_verification(exact.proto.graph)
            measured, proof = compare_models(exact, result, settings, self._progress), self._report["verification"]
            measured.message = f"the exact passes: {proof['message']}; the lossy ones: {measured.message}"
            measured.coverage = Coverage(**proof["coverage"])
            self._accept(measured)
        return result

    def _plan(self, model: Model) -> Plan | None:
        if not self._settings.plan and self._budget is None:
            return None
        from optimizer.memory.planner import plan_memory

        self._progress("planning memory")
        # The allocator's search can take seconds, so it runs only where its result matters.
        plan = None if self._settings.plan else plan_memory(model, self._target, steps=0)
        if plan is None or (self._budget_bytes is not None and plan.peak_bytes > self._budget_bytes):
            plan = plan_memory(model, self._target)
        self._report["memory"] = {"budget": self._budget_bytes, **facts.describe_plan(plan)}
        return plan

    def _enforce_limits(self, plan: Plan | None, fitting: Step | None) -> None:
        if plan and plan.uncounted and self._budget_bytes is not None:
            (name, reason), others = plan.uncounted[0], len(plan.uncounted) - 1
            raise LimitError(
                f"the memory budget of {format_size(self._budget_bytes)} cannot be met: the peak is at least "
                f"{format_size(plan.peak_bytes)}, and the size of '{name}'{f' and {others} more' if others else ''} "
                f"is unknown: {reason}. --memory-budget min fits what is known"
            )
        if plan and fitting and self._budget_bytes is not None and plan.peak_bytes > self._budget_bytes:
            blocker = fitting.figures.get("blocker")
            raise LimitError(
                f"the memory budget of {format_size(self._budget_bytes)} cannot be met: the best reached is "
                f"{format_size(plan.peak_bytes)} ({plan.peak_bytes} bytes)" + (f"; {blocker}" if blocker else "")
            )
        if self._settings.strict and (violations := self._report["violations"]):
            first, others = violations[0], len(violations) - 1
            raise LimitError(
                f"the result breaks a limit of target {self._target.name} at node '{first['node']}': {first['reason']}"
                + (f" (and {others} more)" if others else "")
            )

    def _accept(self, verification: Verification) -> None:
        if self._earlier and verification.verdict == "passed":
            verification.add_stage_before(self._earlier, "lowering")
            self._earlier = None
        self._report["verification"] = verification.to_json()
        if verification.verdict != "passed":
            raise VERDICT_ERRORS[verification.verdict](verification.message)


def _plan_content(plan: Plan) -> dict[str, Any]:
    from optimizer.memory.plan_file import plan_to_json

    return plan_to_json(plan)


def _obstacle_to_rewriting(model: Model) -> str | None:
    if model.opset > (newest := defs.onnx_opset_version()):  # any op may mean something else there
        return f"the model has opset {model.opset}, and the installed onnx knows up to {newest}"
    if model.header.training_info:
        return "the model has training_info, which may update any weight and read any inner value"
    return None


def execute_plan(plan: Plan, model: Model, verifier: Verifier, runtime: Runtime) -> None:
    from optimizer.verify.plans.execute import verify_plan

    if (run := verifier.baseline.first_run()) is None:
        verifier.baseline.refuse_invalid()
        problem = f"the memory plan cannot be executed: {verifier.baseline.obstacle('the model')}"
        raise InconclusiveError(f"{problem}. --no-verify accepts the static check alone")
    verify_plan(model, plan, run.probe.feeds, runtime)
