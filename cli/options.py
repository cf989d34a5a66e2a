"""Options that several commands share. Each is named after the API keyword that it sets."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from .config import apply_config

F = TypeVar("F", bound=Callable[..., Any])


class _Path(click.Path):
    """The API checks paths itself, and explains better. Shells leave the `~` of `--output=~/x` alone."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value == "":
            self.fail("the path is empty", param, ctx)
        return os.path.expanduser(str(value))


PATH = _Path()


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def complete_passes(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    from optimizer.rewrite.registry import all_passes

    done, comma, last = incomplete.rpartition(",")
    names = [each.name for each in all_passes()]
    if parameter.name == "skip":
        names += [rule.name for each in all_passes() for rule in each.rules]
    return [done + comma + name for name in dict.fromkeys(names) if name.startswith(last)]


def _complete_targets(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[Any]:
    from optimizer.targets import BUILT_IN

    names = [name for name in sorted(BUILT_IN) if name.startswith(incomplete)]
    return [*map(CompletionItem, names)] or [CompletionItem(incomplete, type="file")]


target_option = click.option(
    "--target",
    default="cpu",
    type=os.path.expanduser,
    metavar="NAME|FILE.toml",
    shell_complete=_complete_targets,
    help="cpu (default, portable), onnxruntime, openvino, tract, opencv, vpu, cldnn, gna, or your own profile.",
)
target_options = _together(
    target_option,
    click.option(
        "--state", multiple=True, metavar="OUT=IN", help="An output and an input that are one persistent buffer."
    ),
)

shape_options = _together(
    click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        metavar="NAME:1,3,224,224",
        help="Set an input's shape. Also takes 1x3x224x224, and no name if there is one input.",
    ),
    click.option("--dim", "dims", multiple=True, metavar="NAME=8", help="Fix a named dimension wherever it occurs."),
)

run_options = _together(
    click.option(
        "--input-data",
        multiple=True,
        type=PATH,
        help="Real inputs to run on: .npz, NAME=file.npy, or a test_data_set_N folder.",
    ),
    click.option("--seed", type=int, default=0, help="Seed of the generated inputs."),
    click.option(
        "--timeout", type=float, metavar="SECONDS", help="How long a runtime may take before it counts as hung."
    ),
    click.option(
        "--custom-op-library",
        "custom_op_libraries",
        multiple=True,
        type=PATH,
        help="A shared library with onnxruntime kernels for custom ops.",
    ),
)

verification_options = _together(
    run_options,
    click.option(
        "--test-shape", "test_shapes", multiple=True, metavar="NAME:...", help="A shape for verification only."
    ),
    click.option("--rtol", type=float, help="Relative tolerance at the outputs. By default it suits each one."),
    click.option("--atol", type=float, help="Absolute tolerance at the outputs. By default it scales with each."),
    click.option(
        "--failing-inputs", type=PATH, help="Where to save the inputs of a mismatch (.npz). Default: a temporary file."
    ),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verify_option = click.option("--verify/--no-verify", default=True, help="Check the result with onnxruntime (default).")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print errors only.")
report_option = click.option(
    "--report", "reports", multiple=True, type=PATH, help="Write a .json, .md or .html report, on failure too."
)
config_option = click.option(
    "--config",
    type=PATH,
    is_eager=True,
    expose_value=False,
    callback=apply_config,
    help="Read settings from this TOML file, or from none, instead of [tool.opt] in the nearest pyproject.toml.",
)
