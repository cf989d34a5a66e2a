"""Time and memory of each feature, through the command and the Python API. python -m benchmarks.features CORPUS"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.corpus.feeds import feeds
from benchmarks.measure import OPT, measure, print_table

_MODELS = ("ppocr_cls", "unet", "distilbert_ts")
_TARGETS = ("onnxruntime", "openvino", "opencv", "vpu", "cldnn", "gna")


def _commands(model: Path, scratch: Path) -> dict[str, list[str | Path]]:
    output = scratch / "out.onnx"
    fixed = [f"--input-shape={name}:{','.join(map(str, array.shape))}" for name, array in feeds(model.stem).items()]
    optimize: list[str | Path] = [OPT, model, "-o", output]

    def python(call: str) -> list[str | Path]:
        return [
            sys.executable,
            "-P",
            "-c",
            f"import sys, optimizer; a, b = sys.argv[1:]; optimizer.{call}",
            model,
            output,
        ]

    return {
        "`opt MODEL`": optimize,
        "`--no-verify`": [*optimize, "--no-verify"],
        "`optimize(path).save(path)`": python("optimize(a).save(b)"),
        "the same with `verify=False`": python("optimize(a, verify=False).save(b)"),
        "`opt compare`": [OPT, "compare", model, output],
        "`compare(a, b)`": python("compare(a, b)"),
        **{f"`--target {target}`": [*optimize, "--target", target] for target in _TARGETS},
        "`--opset 11`": [*optimize, "--opset", "11"],
        "`optimize(path, opset=11)`": python("optimize(a, opset=11, output=b)"),
        "`opt bench`, timing for 1 s": [OPT, "bench", model],
        "`--memory-budget min`": [*optimize, *fixed, "--memory-budget", "min"],
        "`--report r.html`": [*optimize, *fixed, "--report", scratch / "r.html"],
        "`opt inspect`": [OPT, "inspect", model],
        "`opt plan`": [OPT, "plan", model, *fixed, "-o", scratch / "plan.json"],
        "`opt plan --no-verify`": [OPT, "plan", model, *fixed, "-o", scratch / "plan.json", "--no-verify"],
        "`opt --help`": [OPT, "--help"],
    }


def _cell(command: list[str | Path]) -> str:
    run = measure(command)
    if run.seconds < 1:
        run = min(run, measure(command), measure(command))
    return f"exit {run.exit_code}" if run.exit_code else f"{run.seconds:.2f} / {run.peak_mib:.0f}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*", default=_MODELS)
    options = parser.parse_args(arguments)
    columns = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            commands = _commands(options.corpus / f"{name}.onnx", Path(scratch))
            columns.append({feature: _cell(command) for feature, command in commands.items()})
    print("Seconds / peak MiB of the process tree.")
    print_table(
        ["Feature", *options.models], ([feature, *(column[feature] for column in columns)] for feature in columns[0])
    )


if __name__ == "__main__":
    main()
