"""What the commands print."""

from collections.abc import Iterator
from typing import Any

from optimizer.report import Report
from optimizer.units import format_size

from .figures import before_and_after, file_notes, format_error, measure, status, transition
from .terminal import show, show_table

_MOST_LINES = 8
"""Of one kind, without --explain."""


def show_outcome(report: Report, explain: bool, named_passes: bool, check: bool) -> None:
    for warning in report["warnings"]:
        show(f"warning: {warning}", err=True)
    if explain and report["rewrites"]:
        show(*(_rewrite_line(number, rewrite) for number, rewrite in enumerate(report["rewrites"], start=1)))
    if report["after"]["nodes"] is None:
        return
    if check:
        title = "would change" if report["changed"] else "would not change"
    else:
        title = f"-> {report['output']}" if report["output"] else "(not written)"
    lines = [f"{report['model']} {title}"]
    lines += [
        f"  {row.label:<12}{row.before:>11} -> {row.after:<11} {row.change}".rstrip()
        for row in before_and_after(report)
    ]
    lines += (f"  {note}" for note in file_notes(report))
    lines += _pass_lines(report, explain, named_passes)
    lines += memory_lines(report["memory"], explain) if report["memory"] else ()
    lines += _limited([f"  limit broken at {_violation(each)}" for each in report["violations"]], explain)
    lines += (f"  hint: {hint}" for hint in report["hints"])
    if report["verification"]["verdict"] == "passed":
        lines.append(f"  verified: {report['verification']['message']}")
    elif report["output"]:
        lines.append("  not verified (--no-verify)")
    if report["deployment"] and report["deployment"]["verdict"] == "passed":
        lines.append(f"  the result {report['deployment']['message']}")
    show(*lines)


def memory_lines(memory: Report, explain: bool) -> Iterator[str]:
    regions = ", ".join(f"{name} {format_size(size)}" for name, size in memory["regions"].items())
    budget = f"; budget {format_size(memory['budget'])}" if memory.get("budget") is not None else ""
    yield f"  plan: {regions}; lower bound {format_size(memory['lower_bound'])}{budget}"
    if memory["copied_bytes"] or memory["saved_bytes"]:
        yield f"  copies: {format_size(memory['copied_bytes'])}; views save {format_size(memory['saved_bytes'])}"
    if explain:
        for copy in memory["copies"]:
            yield f"    copy at {copy['node']} ({format_size(copy['bytes'])}): {copy['reason']}"
    if uncounted := memory["uncounted"]:
        yield (
            f"  the peak is at least {format_size(memory['peak_bytes'])}: "
            f"{len(uncounted)} of the intermediates, such as {uncounted[0]}, have no known size and are left out"
        )
    elif unplanned := memory["unplanned"]:
        yield f"  unplanned, with a size known only at run time: {len(unplanned)} tensors, such as {unplanned[0]}"
    if memory["executed"]:
        yield "  the plan was executed in real buffers, and agrees with onnxruntime"


def show_batch(reports: list[Report]) -> None:
    show("")
    keys = ("nodes", "bytes", "peak_activation_bytes")
    rows = [
        (each["model"], *(transition(each, key) for key in keys), status(each), each["exit_code"]) for each in reports
    ]
    show_table(("Model", "Nodes", "Size", "Peak memory", "Result", "Exit"), rows)


def show_comparison(report: Report) -> None:
    verification = report["verification"]
    rows = [
        (each["name"], format_error(each["max_abs_error"]), format_error(each["max_rel_error"]), each["status"])
        for each in verification["outputs"]
    ]
    if rows:
        show_table(("Output", "Largest absolute error", "Largest relative error", "Result"), rows)
    if verification["verdict"] == "passed":
        show(f"equivalent: {verification['message']}")


def show_inspection(facts: Report) -> None:
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in facts["opsets"].items())
    unknown = " (it depends on dynamic sizes; pass --input-shape or --dim)"
    show(
        str(facts["model"]),
        f"  IR version {facts['ir_version']}; opsets {opsets}"
        + f"; made by {facts['producer']}" * bool(facts["producer"]),
        f"  size         {measure(facts, 'bytes')}",
        f"  nodes        {measure(facts, 'nodes')}",
        f"  MACs         {measure(facts, 'macs')}",
        f"  peak memory  {measure(facts, 'peak_activation_bytes')}"
        + unknown * (facts["peak_activation_bytes_at_least"] is None),
        "",
    )
    ports = [
        (kind, port["name"], port["type"], _shape(port["shape"]))
        for kind in ("input", "output")
        for port in facts[f"{kind}s"]
    ]
    show_table(("", "Name", "Type", "Shape"), ports)
    if count := facts["overridable_initializers"]:
        show(f"and {count} inputs with a default; --freeze-initializers makes them constants")
    show("")
    show_table(("Op", "Count"), facts["ops"].items())
    if facts["violations"]:
        show("", f"Limits of target {facts['target']} that are broken:")
        show(*(f"  {_violation(each)}" for each in facts["violations"]))
    elif facts["target"] != "cpu":
        show("", f"No limit of target {facts['target']} is broken.")


def _pass_lines(report: Report, explain: bool, named_passes: bool) -> Iterator[str]:
    """Whoever names a pass wants to know why it left something alone."""
    if not (explain or named_passes):
        applied = [f"{each['name']} {each['applied']}" for each in report["passes"] if each["applied"]]
        yield f"  rewrites: {', '.join(applied) or 'none needed'}"
        return
    for each in report["passes"]:
        if each["applied"] or each["missed"]:
            left_alone = f", {len(each['missed'])} left alone" if each["missed"] else ""
            yield f"  {each['name']}: {each['applied']} applied{left_alone}"
        elif named_passes:
            yield f"  {each['name']}: nothing matches its pattern; `opt passes {each['name']}` shows what it looks for"
        misses = [f"    {miss['node']}: {miss['reason']}" + f" [{miss['rule']}]" * explain for miss in each["missed"]]
        yield from _limited(misses, explain)


def _limited(lines: list[str], explain: bool) -> list[str]:
    if explain or len(lines) <= _MOST_LINES:
        return lines
    return [*lines[:_MOST_LINES], f"    ... and {len(lines) - _MOST_LINES} more; --explain lists them all"]


def _rewrite_line(number: int, rewrite: Report) -> str:
    note = f": {rewrite['note']}" if rewrite["note"] else ""
    nodes = f"-{rewrite['removed']} +{rewrite['added']} nodes"
    return f"{number:>5}. {rewrite['pass']}/{rewrite['rule']} at {rewrite['node']} ({nodes}){note}"


def _violation(violation: Report) -> str:
    return f"{violation['node']} ({violation['op']}): {violation['reason']}"


def _shape(shape: list[Any] | None) -> str:
    return "any" if shape is None else f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"
