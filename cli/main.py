"""The entry point. Nothing heavy is imported until a command runs, so that `--help` is instant."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

import click
from click.shell_completion import CompletionItem

from optimizer.errors import explained

from .commands import bench, compare, inspect, passes, plan
from .optimize import optimize
from .terminal import show_error


class _Context(click.Context):
    @property
    def command_path(self) -> str:
        return super().command_path.rstrip()  # the default command has no name


class _Commands(click.Group):
    """Whatever does not start with the name of a command is a call of the default one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not (args[0] in self.commands if args else ctx.resilient_parsing):
            args = ["", *args]
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        return ("", optimize, args[1:]) if args[0] == "" else super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if incomplete.startswith("-"):
            return optimize.shell_complete(click.Context(optimize), incomplete)
        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception as cause:
            error = explained(cause)
            show_error(str(error))
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            show_error("interrupted")
            ctx.exit(128 + signal.SIGINT)


optimize.context_class = _Context
opt = _Commands(
    "opt", [bench, compare, inspect, passes, plan], context_settings={"help_option_names": ["-h", "--help"]}
)


def _terminate(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)  # unwinds, which removes staged files and stops the child


def _leave_at_once(exit_codes: list[int]) -> None:
    """Freeing every module and node one by one would add a tenth to a short run."""
    if exit_codes:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(exit_codes[0])


def main() -> None:
    # A stream that the caller closed is None.
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    signal.signal(signal.SIGTERM, _terminate)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _terminate)
    gc.disable()  # as the API does during a job, but for the imports too
    sys.setswitchinterval(0.0005)  # the thread that feeds onnxruntime would wait 5 ms for its turn after each answer
    # numpy's thread pool costs more to start than our few matrix products gain, and spins beside onnxruntime.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    exit_codes: list[int] = []
    atexit.register(_leave_at_once, exit_codes)  # registered first, so it runs after every other handler
    try:
        opt()
    except SystemExit as stop:
        exit_codes += [stop.code] if isinstance(stop.code, int) else []
        raise
