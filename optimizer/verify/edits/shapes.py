"""After an edit of its input shapes, a model must run, declare its outputs rightly, and compute the same."""

from collections.abc import Iterator, Sequence

from optimizer.edits.batches import Batch, find_batches, refuse_mixed_batches
from optimizer.edits.interface import with_sizes
from optimizer.edits.shape_edit import Axis, Place, ShapeEdit
from optimizer.errors import InconclusiveError, UsageError
from optimizer.io.load import build_model
from optimizer.runtime.errors import CrashError, HangError, RunError
from optimizer.shapes import find_contradiction
from optimizer.verify.edits.batch import BatchCheck
from optimizer.verify.edits.runner import Runner
from optimizer.verify.settings import VerifySettings
from optimizer.verify.tolerance import measure


def check_shape_edit(edit: ShapeEdit, settings: VerifySettings) -> str:
    """Raises a `UsageError` if the edit is wrong, and an `InconclusiveError` if it may be. Returns what was shown."""
    with settings.runtime() as runtime:
        runner = Runner(edit, settings, runtime)
        try:
            return _check(runner)
        except InconclusiveError:
            if not edit.opened:  # the edit asks nothing new of the graph, so the original's excuses hold
                return ""
            refuse_mixed_batches(edit)
            raise


def _check(runner: Runner) -> str:
    edit, findings = runner.edit, []
    batches = [batch for batch in find_batches(edit) if batch.axes[0].new != 0] if edit.opened else []
    for batch in batches:
        if sizes := _check_batch(runner, batch):
            listed = ", ".join(map(str, sizes))
            findings.append(f"a batch of {listed} on {batch.axes[0]} equals the original's samples")
    refuse_mixed_batches(edit)  # runs that agree may have stayed below the threshold at which the samples mix
    for family in edit.freed_families():
        name, index = family[0].place
        if all(shapes[name][index] == family[0].old for shapes in runner.edited_runs):
            _run_at_another_size(runner, family)
    if not runner.edited_runs:
        try:
            runner.first_run(edit.edited, runner.probes({}))
        except RunError as error:
            raise runner.refusal(error, "the model cannot run at the input shapes given") from None
    if edit.opened and edit.opened == edit.freed:
        _compare_at_old_sizes(runner)
    return "; ".join(dict.fromkeys(findings)) or ("the model runs at the new sizes" if edit.opened else "")


def _check_batch(runner: Runner, batch: Batch) -> list[int]:
    try:
        return BatchCheck(runner, batch).run()
    except RunError as error:
        failure = error
    # Axes that were given different names may still have to be equal.
    if (wider := batch.joined(runner.edit.opened)) != batch and not isinstance(failure, CrashError | HangError):
        return _check_batch(runner, wider)
    raise runner.refusal(failure, f"--input-shape: the model cannot run with another batch on {batch.axes[0]}")


def _run_at_another_size(runner: Runner, family: Sequence[Axis]) -> None:
    error = None
    for sizes in _sizes_to_try(runner, family):
        try:
            runner.first_run(runner.edit.edited, runner.probes(sizes))
        except RunError as failure:
            error = error or failure
            if isinstance(failure, HangError) or not runner.loads:
                break
        else:
            return
    what = f"--input-shape: {family[0]} cannot be made dynamic, as the model ran at no other size"
    raise runner.refusal(error or RunError("its shapes do not fit"), f"{what} (--test-shape can name one)")


def _sizes_to_try(runner: Runner, family: Sequence[Axis]) -> Iterator[dict[Place, int]]:
    if runner.pinned.get(family[0].place, family[0].old) != family[0].old:
        yield {}
    for sizes in runner.edit.other_sizes(family):
        if not find_contradiction(build_model(with_sizes(runner.edit.edited, sizes))):
            yield sizes


def _compare_at_old_sizes(runner: Runner) -> None:
    edit = runner.edit
    try:
        run = runner.first_run(edit.original, runner.probes({axis.place: axis.old or 0 for axis in edit.opened}))
    except RunError:  # then there is nothing to agree with
        return
    try:
        outputs = runner.run(edit.edited, run.probe)
    except RunError as error:
        raise runner.refusal(error, "--input-shape: the model no longer runs at its old sizes") from None
    for name, expected in run.outputs.items():
        if not (difference := measure(expected, outputs[name], runner.tolerance)).agrees:
            raise UsageError(f"--input-shape: at the old sizes, output '{name}' {difference}")
