"""Report files: JSON, Markdown and HTML."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from optimizer.errors import UsageError
from optimizer.io.staging import Staging
from optimizer.report import FORMAT, Report

from .terminal import show

_KINDS = {".json": "json", ".md": "md", ".markdown": "md", ".html": "html", ".htm": "html"}


class ReportFiles:
    """Reserves the files before the work starts, so that a bad path costs no time."""

    def __init__(self, paths: Sequence[str], resources: ExitStack) -> None:
        self._files: list[tuple[str, Staging]] = []
        for path in map(Path, dict.fromkeys(paths)):
            if path.suffix.lower() not in _KINDS:
                raise UsageError(f"--report: cannot tell the format of {path}; end its name in .json, .md or .html")
            self._files.append((_KINDS[path.suffix.lower()], resources.enter_context(Staging(path))))

    @property
    def wants_timeline(self) -> bool:
        return any(kind == "html" for kind, _ in self._files)

    def write_optimization(self, reports: list[Report], exit_code: int) -> None:
        plain = [{key: entry for key, entry in report.items() if key != "timeline"} for report in reports]
        document = plain[0] if len(plain) == 1 else {"format": FORMAT, "exit_code": exit_code, "models": plain}
        self._write(document, reports=reports, comparison=None)

    def write_comparison(self, report: Report) -> None:
        self._write(report, reports=[], comparison=report)

    def _write(self, document: Report, **variables: Any) -> None:
        for kind, file in self._files:
            if kind == "json":
                file.write_json(document)
            else:
                from .render import render

                file.write_text(render(f"report.{kind}", **variables))
            file.commit()
            for warning in file.warnings:
                show(f"warning: {warning}", err=True)
