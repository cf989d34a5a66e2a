"""What `opt passes` prints and the reference page holds, both made from the registry."""

import dataclasses
import textwrap
from typing import NamedTuple

from optimizer.errors import UsageError
from optimizer.pipeline import build_pipeline, load_target
from optimizer.rewrite import Pass
from optimizer.rewrite.options import normalized_name
from optimizer.rewrite.registry import all_passes, find_pass
from optimizer.targets import BUILT_IN

from .terminal import show, show_table


class OptionRow(NamedTuple):
    name: str
    default: str
    help: str


def show_passes() -> None:
    failures: list[UsageError] = []
    show_table(("Pass", "Runs", "Summary"), [(each.name, runs_in(each), each.summary) for each in all_passes(failures)])
    for failure in failures:
        show(f"warning: {failure}", err=True)


def show_pass(name: str) -> None:
    found = find_pass(name)
    show(f"{found.name}{' (lossy)' * found.lossy}: {found.summary}", "")
    notes = {"Runs": runs_in(found), "Helps": found.helps, "Origin": found.origin, "Differences": found.differences}
    for label, note in notes.items():
        if note:
            show(*textwrap.wrap(f"{label}: {note}", 100, subsequent_indent="  "))
    for label, sketch in zip(("Before", "After"), found.example or (), strict=False):
        show("", f"{label}:", *(f"  {line}" for line in sketch.splitlines()))
    if rows := option_rows(found):
        show("")
        show_table(("Option", "Default", "Meaning"), rows)
    show("")
    show_table(("Rule (for --skip)", "Identity"), [(rule.name, rule.identity) for rule in found.rules])


def markdown_reference() -> str:
    from .render import render

    return render("passes.md", passes=all_passes(), runs_in=runs_in, option_rows=option_rows)


def runs_in(definition: Pass) -> str:
    if definition.name in load_target("cpu").pipeline:
        return "by default"
    steps = {name: build_pipeline(load_target(name), None).steps for name in BUILT_IN}
    targets = [name for name in BUILT_IN if any(step.definition is definition for step in steps[name])]
    return f"--target {', '.join(targets)}" if targets else "on request"


def option_rows(definition: Pass) -> list[OptionRow]:
    return [
        OptionRow(normalized_name(field.name), _as_typed(field.default), field.metadata.get("help", ""))
        for field in (dataclasses.fields(definition.options) if definition.options else ())
    ]


def _as_typed(default: object) -> str:
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "unset" if default is None else str(default).lower()
