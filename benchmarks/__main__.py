"""Build the corpus and run the benchmarks: python -m benchmarks [FOLDER]

Downloads about 3 GB of packages and models, and needs 40 GB of disk. All the tools share one virtual environment in
FOLDER, so they run on the same onnx, numpy and onnxruntime. PyTorch, which exports the models, has another.
"""

import argparse
import os
import subprocess
import venv
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_EXPORTERS = ("torch==2.13.0", "transformers", "onnx", "onnxscript", "onnxruntime", "huggingface_hub")


def _run(*command: str | Path) -> None:
    subprocess.run(list(map(str, command)), cwd=_ROOT, check=True, env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"})


def _environment(folder: Path, *requirements: str) -> Path:
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    _run(python, "-m", "pip", "install", "--quiet", *requirements)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("corpus"))
    corpus = parser.parse_args().folder.resolve()
    exporter = _environment(corpus / "export-venv", *_EXPORTERS)
    _run(exporter, "-m", "benchmarks.corpus.download", corpus)
    _run(exporter, "-m", "benchmarks.corpus.export", corpus)
    python = _environment(corpus / "tools-venv", f"{_ROOT}[benchmarks]")
    _run(python, "-m", "pip", "install", "--quiet", "--no-deps", "pnnx")  # its converter needs no PyTorch
    for benchmark in ("peers", "quality", "runtimes", "opsets", "features", "budget", "faults"):
        _run(python, "-m", f"benchmarks.{benchmark}", corpus)
    for measurement in ("execute", "sizes", "copies"):
        _run(python, "-m", "benchmarks.plans", measurement, corpus)
    _run(python, "-m", "benchmarks.plans", "speed")
    _run(python, "-m", "benchmarks.scale")


if __name__ == "__main__":
    main()
