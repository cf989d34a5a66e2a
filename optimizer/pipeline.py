"""Choosing the passes of a job, and running them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from optimizer.errors import UsageError, concerning, unknown_name
from optimizer.rewrite import Pass
from optimizer.rewrite.driver import Rewriter, Step
from optimizer.rewrite.options import build_options, normalized_name, parse_pass_requests
from optimizer.rewrite.registry import check_skipped, find_pass
from optimizer.runtime.launch import BACKENDS, all_backends
from optimizer.targets import Target
from optimizer.targets.forms import FORMS
from optimizer.targets.profile import INHERITED, read_target
from optimizer.targets.settings import as_table

LOWER = "lower-ops"


class Pipeline(NamedTuple):
    together: list[Step]
    """Steps that take turns until none has anything left to do."""
    in_order: list[Step]
    """Steps that follow one after another."""
    repeats: bool
    """Whether all of that is repeated until it changes nothing, so that a second run finds nothing either."""
    lossy: list[Step]
    """Steps that are no part of `run`. They follow it, once its result has been verified."""

    @property
    def steps(self) -> list[Step]:
        return [*self.together, *self.in_order, *self.lossy]

    def run(self, rewriter: Rewriter) -> None:
        for step in self.steps:
            step.swept_at = -1  # by the clock of an earlier rewriter
        for _ in rewriter.rounds():
            rewriter.settle_afresh(self.together)
            for step in self.in_order:
                rewriter.settle([step])
            if not self.repeats:
                break
        rewriter.refresh_shapes()


def load_target(name_or_path: str | os.PathLike[str]) -> Target:
    """A built-in target, or the profile in a TOML file."""
    target = read_target(name_or_path, _check_passes)
    if target.runtime and target.runtime not in BACKENDS and target.runtime not in all_backends():
        error = unknown_name("runtime", target.runtime, all_backends())
        raise UsageError(f"profile '{name_or_path}': key 'runtime': {error}")
    return target


def build_pipeline(target: Target, passes: Iterable[str | Pass] | None, opset: int | None = None) -> Pipeline:
    """The passes that were asked for, or the target's if `passes` is None. `opset` is the one asked for, if any."""
    together = _steps(target.pipeline if passes is None else (), target)
    in_order = _steps(target.passes if passes is None else list(passes), target)
    is_settled = LOWER in (*target.skip, *(step.definition.name for step in together + in_order))
    if passes is None and target.restricts_ops and not is_settled:
        # Before a device's passes, which expect its ops. After a runtime's, which may do better with a node.
        in_order.insert(len(in_order) if target.runtime else 0, *_steps([LOWER], target))
    lossy = [step for step in (*together, *in_order) if step.definition.lossy]
    together, in_order = ([step for step in steps if step not in lossy] for steps in (together, in_order))
    pipeline = Pipeline(together, in_order, passes is None, lossy)
    for step in pipeline.steps:
        step.is_asked_for = passes is not None or opset is not None or target.name != "cpu"
        if passes is None and not step.definition.lowering:
            step.avoid = target.lower if step.definition.name == LOWER else _avoided(target, opset)
    return pipeline


def lowering_pipeline(pipeline: Pipeline, target: Target) -> Pipeline:
    """What runs before a model goes down to an opset that lacks some of its ops. It shares the steps of `pipeline`."""
    steps = {step.definition.name: step for step in pipeline.steps}
    inlining = make_step(find_pass("inline-functions"), target, {"max-growth": "1TiB"})  # the conversion would anyway
    lowering = steps.get(LOWER) or make_step(find_pass(LOWER), target, {})
    return Pipeline([inlining, *pipeline.together], [lowering], True, [])


def _avoided(target: Target, opset: int | None) -> frozenset[str]:
    """Whoever names an opset but no runtime says that theirs has the ops of that opset."""
    avoided = set(target.avoid)
    if opset is not None and target.runtime is None:
        avoided &= FORMS.keys() - {"stacked-product"} if opset >= 23 else FORMS.keys()  # Attention reads such products
    return frozenset([*avoided, *target.lower])


def make_step(definition: Pass, target: Target, settings: Mapping[str, object]) -> Step:
    settings = {**target.options.get(definition.name, {}), **settings}
    return Step(definition, build_options(definition.name, definition.options, settings))


def _steps(passes: Sequence[str | Pass], target: Target) -> list[Step]:
    steps = []
    for entry in passes:
        if isinstance(entry, Pass):
            steps.append(make_step(entry, target, {}))
        else:
            steps += [make_step(find_pass(name), target, settings) for name, settings in parse_pass_requests([entry])]
    return steps


def _check_passes(settings: dict[str, Any]) -> None:
    """Check the passes and their options, and spell their names as the registry does."""

    for key in ("pipeline", "passes"):
        with concerning(f"key '{key}'"):
            for name, options in parse_pass_requests(entry for entry in settings.get(key, ()) if entry != INHERITED):
                build_options(name, find_pass(name).options, options)
    with concerning("key 'skip'"):
        settings["skip"] = sorted(check_skipped(settings.get("skip", ())))
    by_pass: dict[str, dict[str, object]] = {}
    for name, options in settings.get("options", {}).items():
        with concerning(f"key 'options.{name}'"):
            definition = find_pass(name)
            build_options(definition.name, definition.options, as_table(options))
        for key, setting in options.items():
            by_pass.setdefault(definition.name, {})[normalized_name(key)] = setting
    settings["options"] = by_pass
