"""Writing to the terminal. Text from a model never reaches it as control codes."""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import click

_PROGRESS_DELAY_SECONDS = 0.6


def printable(text: object) -> str:
    """Spell out control characters, line breaks among them."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(*lines: str, err: bool = False) -> None:
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    text = "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
    with suppress(OSError):  # a log that cannot be written changes neither the work nor its exit code
        show_verbatim(f"{text}\n", err)


def show_verbatim(text: str, err: bool = False) -> None:
    """A reader that has left, such as `head`, is no failure."""
    try:
        click.echo(text, nl=False, err=err)
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # or Python would fail again when it flushes at exit
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def show_error(message: str) -> None:
    show(f"error: {message}", err=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(title, overflow="fold") for title in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=None if sys.stdout.isatty() else 10_000).print(table)
    show(*(click.unstyle(line).rstrip() for line in text.getvalue().splitlines()))


@contextmanager
def progress(title: str, enabled: bool = True) -> Iterator[Callable[[str], None] | None]:
    """A spinner that names the current stage. It appears only on a terminal, and only once the work takes a while."""
    if not enabled or not sys.stderr.isatty():
        yield None
        return
    stages = ["starting"]

    def start() -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots")

        def frame() -> Spinner:
            spinner.update(text=Text(printable(f"{title}: {stages[-1]}")))
            return spinner

        display.enter_context(
            Live(console=Console(stderr=True), get_renderable=frame, transient=True, refresh_per_second=8)
        )

    with ExitStack() as display:
        timer = threading.Timer(_PROGRESS_DELAY_SECONDS, start)
        timer.start()
        try:
            yield stages.append
        finally:
            timer.cancel()
            timer.join()
