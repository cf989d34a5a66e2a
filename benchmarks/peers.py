"""Time and memory of opt and other optimizers, as whole processes in one environment, interleaved.

python -m benchmarks.peers CORPUS [MODEL...]. The outputs stay in CORPUS/results for `benchmarks.quality`.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.measure import OPT, Measurement, corpus_models, measure, print_table

# Each peer with its default settings and no numerical check, through the quickest documented call.
_SCRIPTS = {
    "onnxslim": "import onnxslim; onnxslim.slim(a, b)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(a)[0], b)",
    "onnxscript": "import onnx_ir, onnxscript.optimizer as o; onnx_ir.save(o.optimize(onnx_ir.load(a)), b)",
    "onnxoptimizer": "import onnx, onnxoptimizer; onnx.save(onnxoptimizer.optimize(onnx.load(a)), b)",
    "onnxruntime": (
        "import onnxruntime as r; o = r.SessionOptions(); o.optimized_model_filepath = b;"
        "o.graph_optimization_level = r.GraphOptimizationLevel.ORT_ENABLE_BASIC; r.InferenceSession(a, o)"
    ),
}
_OUR_FLAGS = {"opt": ["--no-verify"], "opt-verified": []}
TOOLS = (*_OUR_FLAGS, *_SCRIPTS)
RIVALS = ("onnxslim", "onnxsim", "onnxscript")
_ROUNDS, _REPEAT_UNDER_SECONDS = 3, 2.5
_SMALL_BYTES = 25_000_000


def output_of(tool: str, model: Path) -> Path:
    return model.parent / "results" / tool / model.name


def _command(tool: str, model: Path) -> list[str | Path]:
    if tool in _OUR_FLAGS:
        return [OPT, model, "-o", output_of(tool, model), "--config", "none", *_OUR_FLAGS[tool]]
    return [
        sys.executable,
        "-P",
        "-c",
        f"import sys; a, b = sys.argv[1:]; {_SCRIPTS[tool]}",
        model,
        output_of(tool, model),
    ]


def _run(model: Path, tools: Sequence[str]) -> dict[str, Measurement]:
    """Each tool's best of up to three runs. A tool that has used its share of time is not run again."""
    with model.open("rb") as file:  # the first tool must not pay for a cold cache
        while file.read(1 << 24):
            pass
    runs: dict[str, list[Measurement]] = {tool: [] for tool in tools}
    for _ in range(_ROUNDS):
        for tool in tools:
            if sum(run.seconds for run in runs[tool]) < _REPEAT_UNDER_SECONDS:
                output_of(tool, model).parent.mkdir(parents=True, exist_ok=True)
                output_of(tool, model).unlink(missing_ok=True)
                os.sync()  # nor may one tool wait for the disk to take what another left in the cache
                runs[tool].append(measure(_command(tool, model)))
    return {tool: min(measurements) for tool, measurements in runs.items()}


def _speedup(row: dict[str, Measurement], ours: str) -> float:
    return min(row[tool].seconds for tool in RIVALS if tool in row and not row[tool].exit_code) / row[ours].seconds


def _cell(run: Measurement) -> str:
    return f"exit {run.exit_code}" if run.exit_code else f"{run.seconds:.2f} / {run.peak_mib:.0f}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    options = parser.parse_args(arguments)
    models, results = corpus_models(options.corpus, options.models), {}

    def row(model: Path) -> list[str]:
        results[model] = _run(model, options.tools)
        return [model.stem, f"{model.stat().st_size / 1e6:.1f}", *map(_cell, results[model].values())]

    print("Seconds / peak MiB of the process tree.")
    print_table(["Model", "MB", *options.tools], map(row, models))
    record = {model.stem: {tool: run._asdict() for tool, run in runs.items()} for model, runs in results.items()}
    (options.corpus / "results" / "peers.json").write_text(json.dumps(record, indent=1))
    if not set(RIVALS) & set(options.tools):
        return
    rows = []
    for ours in (tool for tool in _OUR_FLAGS if tool in options.tools):
        speedups = {model: _speedup(results[model], ours) for model in models if not results[model][ours].exit_code}
        small = [speedup for model, speedup in speedups.items() if model.stat().st_size < _SMALL_BYTES]
        worst = min(speedups, key=speedups.__getitem__)
        means = (f"{geometric_mean(each):.2f}" if each else "-" for each in (speedups.values(), small))
        rows.append([ours, *means, f"{speedups[worst]:.2f} ({worst.stem})", len(models) - len(speedups)])
    print_table(["Times faster than the fastest rival", "All", "Under 25 MB", "Least", "Failures"], rows)


if __name__ == "__main__":
    main()
