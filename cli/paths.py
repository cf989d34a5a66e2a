"""What a command reads, and where each of its results goes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from optimizer.collisions import inputs_of, refuse_collisions
from optimizer.errors import UsageError
from optimizer.io.inputs import Inputs, entry
from optimizer.io.load import data_files_named_by
from optimizer.settings import Settings

from .config import CONFIG_PATH


def command_inputs(models: Sequence[str], settings: Mapping[str, Any], reports: Sequence[str] = ()) -> Inputs:
    """Everything that the command reads. Refuses `reports` that would replace some of it, or another output."""
    inputs = inputs_of(Settings(**settings))
    if config := click.get_current_context().meta.get(CONFIG_PATH):
        inputs.add(config, "holds the settings")
    # A job protects the weights of its own model from what it writes, which saves reading the model twice.
    needs_weights = len(models) > 1 or any(map(os.path.exists, reports))
    for model in models:
        inputs.add_model(model, data_files_named_by(Path(model)) if needs_weights else ())
    for report in reports:
        for what, key in (("the result", "output"), ("the plan", "plan"), ("the failing inputs", "failing_inputs")):
            if (path := settings.get(key)) and os.path.realpath(path) == os.path.realpath(report):
                raise UsageError(f"{what} and a report cannot both be written to {report}")
        if report in inputs:
            raise UsageError(f"--report: {report} is already used for a model, its weights or another input")
    return inputs


def plan_outputs(
    models: Sequence[str], settings: Mapping[str, Any], inputs: Inputs
) -> tuple[list[tuple[str, Path | None]], list[str]]:
    """Each model with its output, and the models that are left out since another's result goes there."""
    output = settings["output"]
    is_folder = output is not None and (len(models) > 1 or output.endswith(("/", os.sep)) or os.path.isdir(output))
    if is_folder and len(models) > 1 and output.lower().endswith(".onnx") and not os.path.isdir(output):
        raise UsageError(f"with several models, --output must be a folder, not {output}")
    paths = [Path(f"{model[:-5] if model.lower().endswith('.onnx') else model}.opt.onnx") for model in models]
    if output is not None:
        paths = [Path(output, path.name) if is_folder else Path(output) for path in paths]
    places = set(map(entry, paths)) if len(models) > 1 else set()
    earlier_results = [model for model in models if entry(model) in places]
    if missing := next((model for model in earlier_results if not os.path.isfile(model)), None):
        raise UsageError(f"there is no model file {missing}, and each argument is an input; name outputs with -o")
    jobs = [(model, path) for model, path in zip(models, paths, strict=True) if model not in earlier_results]
    if settings["plan"] and len(jobs) > 1:
        raise UsageError("--plan names one file, so it takes one model")
    sources: dict[Path, str] = {}
    for model, path in jobs:
        other = sources.setdefault(entry(path), model)
        if os.path.realpath(other) != os.path.realpath(model):
            raise UsageError(f"{other} and {model} would both be written to {path}")
    others = [("the plan", settings["plan"]), ("the failing inputs", settings["failing_inputs"])]
    refuse_collisions(inputs, [path for _, path in jobs], others)
    try:
        if is_folder:
            Path(output).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {output}: {error.strerror}") from None
    return list(jobs), earlier_results
