"""The default command: `opt MODEL`."""

import gc
import os
import shlex
from contextlib import ExitStack, suppress
from typing import Any

import click

from optimizer.errors import OptError, UsageError, unknown_name
from optimizer.runtime import launch

from . import options
from .terminal import progress, show, show_error

WOULD_CHANGE = 5
_BY_SEVERITY = (0, WOULD_CHANGE, 4, 3, 2, 1)

_EPILOG = """\b
Other commands:
  opt bench A [B]     Latency, start-up time and memory in the target's runtime
  opt compare A B     Are two models equivalent?
  opt inspect MODEL   Interface, ops, size, MACs, peak memory, target limits
  opt plan MODEL      Static memory plan of a model as it is
  opt passes [NAME]   List the passes, or explain one

\b
Exit codes:
  0 written and verified   2 bad usage or model     4 budget or limit not met
  1 outputs differ         3 could not be verified  5 --check: would change
"""


@click.command(epilog=_EPILOG, no_args_is_help=True)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "-o", "--output", type=options.PATH, help="Where to write; a folder for several models. Default: MODEL.opt.onnx."
)
@click.option(
    "-p",
    "--pass",
    "passes",
    multiple=True,
    metavar="NAME[:KEY=VALUE...]",
    shell_complete=options.complete_passes,
    help="Run these passes and no others, in order. Repeat it or use commas.",
)
@click.option(
    "--skip", multiple=True, metavar="NAME", shell_complete=options.complete_passes, help="Leave out a pass or a rule."
)
@options.target_options
@click.option("--strict", is_flag=True, help="Exit 4 if the result breaks a limit of the target.")
@options.shape_options
@click.option("--inputs", multiple=True, metavar="NAME,...", help="Cut the model so that it starts at these tensors.")
@click.option("--outputs", multiple=True, metavar="NAME,...", help="Cut the model so that it ends at these tensors.")
@click.option("--freeze-initializers", is_flag=True, help="Make weights that are also graph inputs constant.")
@click.option("--opset", type=int, metavar="N", help="Convert to this opset, spelling out the ops that it lacks.")
@click.option("--memory-budget", metavar="SIZE|min", help="Reorder and tile until activation memory fits, e.g. 32MB.")
@click.option("--plan", type=options.PATH, metavar="FILE.json", help="Also write the result's memory plan.")
@options.report_option
@click.option("--explain", is_flag=True, help="Print each rewrite, and each near miss with its reason.")
@click.option("--check", is_flag=True, help="Write no model; exit 5 if it would change.")
@options.verify_option
@options.verification_options
@options.quiet_option
@options.config_option
@click.version_option(package_name="onnx-opt", message="opt %(version)s")
@click.pass_context
def optimize(
    context: click.Context,
    /,
    models: tuple[str, ...],
    reports: tuple[str, ...],
    explain: bool,
    check: bool,
    quiet: bool,
    **settings: Any,
) -> None:
    """Optimize ONNX models, check with onnxruntime that each computes the same, and only then write it."""
    settings["passes"] = settings["passes"] or None
    if check:
        settings |= {"verify": False, "plan": None}
    if settings["verify"]:
        launch.prestart()
    from optimizer.report import blank_report, failed

    from .paths import command_inputs, plan_outputs
    from .reports import ReportFiles
    from .summary import show_batch, show_outcome

    with ExitStack() as resources:
        settings["command_inputs"] = inputs = command_inputs(models, settings, reports)
        try:  # first, since it makes the output folder, in which the reports may go too
            _refuse_mistyped_command(context, models[0])
            _refuse_output_as_argument(context, models)
            jobs, earlier_results = (
                ([(m, None) for m in models], []) if check else plan_outputs(models, settings, inputs)
            )
        except UsageError as error:
            with suppress(UsageError):
                refused = [failed(blank_report(model), error) for model in models]
                ReportFiles(reports, resources).write_optimization(refused, error.exit_code)
            raise
        files = ReportFiles(reports, resources)
        for model in () if quiet else earlier_results:
            show(f"{model} is left as it is, since it has the name of another model's result")
        outcomes = []
        for model, destination in jobs:
            with progress(model, not quiet) as on_progress:
                report = _run(model, {**settings, "output": destination, "progress": on_progress}, files.wants_timeline)
            if report["verification"].get("failing_inputs"):
                settings["failing_inputs"] = None  # those of a later model go to a temporary file, not over these
            if check and report["changed"] and not report["error"]:
                report["exit_code"] = WOULD_CHANGE
            if not quiet:
                show_outcome(report, explain, named_passes=bool(settings["passes"]), check=check)
            elif report["exit_code"] == WOULD_CHANGE:
                show(f"{model} would change", err=True)
            if message := report["error"]:
                show_error(message if len(models) == 1 or model in message else f"{model}: {message}")
            outcomes.append(report)
            if len(outcomes) < len(jobs):
                gc.collect()
        exit_code = max((report["exit_code"] for report in outcomes), key=_BY_SEVERITY.index)
        if len(jobs) > 1 and not quiet:
            show_batch(outcomes)
        files.write_optimization(outcomes, exit_code)
    context.exit(exit_code)


def _run(model: str, settings: dict[str, Any], timeline: bool) -> dict[str, Any]:
    from optimizer import api

    try:
        return api.optimize_with(model, {**settings, "timeline": timeline}).report
    except OptError as error:
        assert error.report is not None
        return error.report


def _refuse_output_as_argument(context: click.Context, models: tuple[str, ...]) -> None:
    """Other optimizers are called as `TOOL IN OUT`."""
    has_output = context.get_parameter_source("output") is click.core.ParameterSource.COMMANDLINE
    if len(models) == 2 and not has_output and os.path.isfile(models[0]) and not os.path.isfile(models[1]):
        first, second = map(shlex.quote, models)
        raise UsageError(
            f"there is no model file {second}, and each argument is an input; "
            f"to write the result there, use `opt {first} -o {second}`"
        )


def _refuse_mistyped_command(context: click.Context, word: str) -> None:
    root = context.find_root().command
    if word.isalpha() and not os.path.lexists(word) and isinstance(root, click.Group):
        if word in root.commands:
            raise UsageError(f"a command comes before its options: write `opt {word} ...`")
        raise UsageError(f"there is no file '{word}', and it is an {unknown_name('command', word, root.commands)}")
