"""Whether the Myriad X compiler takes the corpus at fixed shapes, before and after --target vpu.

python -m benchmarks.myriad CORPUS ENVIRONMENT [MODEL...]. The compiler needs no device, but an old Python:

    micromamba create -y -p ENVIRONMENT -c conda-forge python=3.9 pip libusb
    ENVIRONMENT/bin/pip install openvino==2021.4.2
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.corpus.feeds import feeds
from benchmarks.measure import corpus_models, print_table
from optimizer import optimize

_SMALL_BYTES = 110_000_000
_PATIENCE = 600
# It asks for a device only once the network has compiled.
_COMPILE = """
import sys
from openvino.inference_engine import IECore
core = IECore()
core.load_network(core.read_network(sys.argv[1]), "MYRIAD", {"VPU_MYRIAD_PLATFORM": "VPU_MYRIAD_2480"})
"""


def _compiles(model: Path, environment: Path) -> str:
    command = [environment / "bin" / "python", "-c", _COMPILE, model]
    variables = os.environ | {"LD_LIBRARY_PATH": str(environment / "lib")}
    try:
        done = subprocess.run(command, env=variables, capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return f"not in {_PATIENCE} s"
    return "yes" if not done.returncode or b"no available devices" in done.stderr else "no"


def _row(model: Path, environment: Path) -> list[object]:
    shapes = {name: fed.shape for name, fed in feeds(model.stem).items() if fed.ndim}
    with tempfile.TemporaryDirectory() as folder:
        fixed, lowered = Path(folder, "fixed.onnx"), Path(folder, "lowered.onnx")
        optimize(model, [], input_shapes=shapes, output=fixed, verify=False)
        report = optimize(model, target="vpu", input_shapes=shapes, output=lowered).report
        verdicts = [_compiles(each, environment) for each in (fixed, lowered)]
    ops = sorted({violation["op"] for violation in report["violations"]})
    return [model.stem, *verdicts, 4 if ops else 0, ", ".join(ops[:4]) + ", ..." * (len(ops) > 4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("environment", type=Path)
    parser.add_argument("models", nargs="*")
    options = parser.parse_args()
    models = [each for each in corpus_models(options.corpus, options.models) if each.stat().st_size < _SMALL_BYTES]
    header = ["Model", "Input compiles", "Result compiles", "Exit with --strict", "Ops that break a limit"]
    print_table(header, (_row(model, options.environment) for model in models))


if __name__ == "__main__":
    main()
