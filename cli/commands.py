"""The commands that write no model: bench, compare, inspect, plan and passes."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from optimizer.errors import LimitError, OptError
from optimizer.runtime import launch

from . import options
from .terminal import progress, show, show_error, show_verbatim


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("other", type=options.PATH, required=False)
@options.target_option
@click.option("--threads", type=int, metavar="N", help="Threads of the runtime. Default: its own choice.")
@click.option("--seconds", type=float, help="How long to time each model. Default: 1.")
@click.option("--profile", is_flag=True, help="Also list the ops that take the time.")
@options.shape_options
@options.run_options
@options.json_option
@options.config_option
def bench(model: str, other: str | None, as_json: bool, **settings: Any) -> None:
    """Measure latency, start-up time and memory in the target's runtime, each model in a fresh process.

    Two models take turns on the same inputs, and get a ratio.
    """
    launch.prestart()
    import json

    from optimizer import api

    from .timings import show_timings

    with progress(model, not as_json) as on_progress:
        measured = api.bench(model, other, progress=on_progress, **settings)
    if as_json:
        show_verbatim(json.dumps(measured, indent=1) + "\n")
    else:
        show_timings(measured)


@click.command()
@click.argument("first", metavar="A", type=options.PATH)
@click.argument("second", metavar="B", type=options.PATH)
@options.shape_options
@options.verification_options
@options.report_option
@options.quiet_option
@options.config_option
@click.pass_context
def compare(
    context: click.Context, /, first: str, second: str, reports: tuple[str, ...], quiet: bool, **settings: Any
) -> None:
    """Check that two models have the same interface and compute the same.

    Exits 0 if they do, 1 if they differ, and 3 if that could not be established.
    """
    launch.prestart()
    from optimizer import api

    from .paths import command_inputs
    from .reports import ReportFiles
    from .summary import show_comparison

    with ExitStack() as resources:
        settings["command_inputs"] = command_inputs([first, second], settings, reports)
        files = ReportFiles(reports, resources)
        try:
            with progress("comparing", not quiet) as on_progress:
                report = api.compare_with(first, second, {**settings, "progress": on_progress}).report
        except OptError as error:
            assert error.report is not None
            report = error.report
        if not quiet:
            show_comparison(report)
        if report["error"]:
            show_error(report["error"])
        files.write_comparison(report)
    context.exit(report["exit_code"])


@click.command()
@click.argument("model", type=options.PATH)
@options.target_options
@click.option("--strict", is_flag=True, help="Exit 4 if the model breaks a limit of the target.")
@options.shape_options
@options.json_option
@options.config_option
def inspect(model: str, strict: bool, as_json: bool, **settings: Any) -> None:
    """Show a model's interface, ops, size, MACs, peak activation memory, and the target limits that it breaks."""
    import json

    from optimizer import api

    from .summary import show_inspection

    facts = api.inspect(model, **settings)
    if as_json:
        show_verbatim(json.dumps(facts, indent=1) + "\n")
    else:
        show_inspection(facts)
    if strict and facts["violations"]:
        raise LimitError(
            f"the model breaks the limits of target {facts['target']} at {len(facts['violations'])} places"
        )


@click.command()
@click.argument("model", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, help="Where to write. Default: MODEL.plan.json.")
@options.target_options
@options.shape_options
@click.option("--explain", is_flag=True, help="Print each copy that remains, with its reason.")
@options.verify_option
@options.verification_options
@options.quiet_option
@options.config_option
def plan(model: str, output: str | None, explain: bool, quiet: bool, **settings: Any) -> None:
    """Write the static memory plan of a model as it is, after executing it against onnxruntime."""
    if settings["verify"]:
        launch.prestart()
    from optimizer.api import plan_with_facts
    from optimizer.settings import Settings

    from .paths import command_inputs
    from .summary import memory_lines

    output = output or f"{model.removesuffix('.onnx')}.plan.json"
    settings["command_inputs"] = command_inputs([model], settings)
    with progress(model, not quiet) as on_progress:
        given = Settings.from_keywords({**settings, "output": Path(output), "progress": on_progress})
        _, facts = plan_with_facts(model, given)
    if not quiet:
        for warning in facts["warnings"]:
            show(f"warning: {warning}", err=True)
        show(f"{model} -> {output}", *memory_lines(facts, explain))


@click.command()
@click.argument("name", required=False, shell_complete=options.complete_passes)
@click.option("--markdown", is_flag=True, help="Print the whole reference as Markdown.")
def passes(name: str | None, markdown: bool) -> None:
    """List the passes, or explain one: its origin, options, rules, and a before and after."""
    from . import reference

    if markdown:
        show_verbatim(reference.markdown_reference())
    elif name:
        reference.show_pass(name)
    else:
        reference.show_passes()
