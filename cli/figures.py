"""Figures of a report in words, for the terminal and for report files alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

from optimizer.units import format_size

STATUS = {0: "ok", 1: "outputs differ", 2: "error", 3: "not verified", 4: "limit not met", 5: "would change"}


class Row(NamedTuple):
    label: str
    before: str
    after: str
    change: str


def format_count(count: int) -> str:
    for size, suffix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= size:
            return f"{count / size:.2f} {suffix}"
    return f"{count:,}"


def format_error(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}"


_MEASURES: dict[str, tuple[str, Callable[[int], str]]] = {
    "nodes": ("nodes", format_count),
    "bytes": ("size", format_size),
    "peak_activation_bytes": ("peak memory", format_size),
    "macs": ("MACs", format_count),
}


def measure(figures: dict[str, Any], key: str) -> str:
    spelt = _MEASURES[key][1]
    if figures[key] is not None:
        return spelt(figures[key])
    return f"at least {spelt(figures[f'{key}_at_least'])}" if _has(figures, key) else "unknown"


def _has(figures: dict[str, Any], key: str) -> bool:
    return figures[key] is not None or figures.get(f"{key}_at_least") is not None


def transition(report: dict[str, Any], key: str) -> str:
    if not _has(report["after"], key):
        return measure(report["before"], key) if _has(report["before"], key) else "-"
    return f"{measure(report['before'], key)} -> {measure(report['after'], key)}"


def before_and_after(report: dict[str, Any]) -> list[Row]:
    """One row for each measure that is known."""
    before, after = report["before"], report["after"]
    rows = [
        Row(label, measure(before, key), measure(after, key), _change(before[key], after[key]))
        for key, (label, _) in _MEASURES.items()
        if _has(before, key) or _has(after, key)
    ]
    if after["opset"] not in (None, before["opset"]):
        rows.append(Row("opset", str(before["opset"]), str(after["opset"]), ""))
    return rows


def op_changes(report: dict[str, Any]) -> list[tuple[str, int, int]]:
    """Each op with its counts before and after, those that changed most first."""
    before, after = report["before"]["ops"] or {}, report["after"]["ops"]
    rows = [(op, before.get(op, 0), after.get(op, 0)) for op in before | after] if after is not None else []
    return sorted(rows, key=lambda row: (-abs(row[1] - row[2]), -row[1], row[0]))


def file_notes(report: dict[str, Any]) -> list[str]:
    notes = [f"the weights are in {report['data_file']}"] if report["data_file"] else []
    if left := report["left_data_files"]:
        others = f" and {len(left) - 1} more are" if len(left) > 2 else f" and {left[1]} are" if left[1:] else " is"
        notes.append(f"the old {left[0]}{others} left in place for any model that still reads from there")
    return notes


def status(report: dict[str, Any]) -> str:
    if report["exit_code"]:
        return STATUS[report["exit_code"]]
    return "verified" if report["verification"]["verdict"] == "passed" else "ok, verification skipped"


def _change(before: int | None, after: int | None) -> str:
    if not before or after is None or abs(after / before - 1) < 0.0005:
        return ""
    return f"{after / before - 1:+.1%}"
