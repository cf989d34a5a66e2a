import onnx
import pytest
from click.testing import CliRunner

from examples.conv_pool import build
from onnx_opt_cli.main import opt as command


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, which holds model.onnx."""
    monkeypatch.chdir(tmp_path)
    onnx.save(build(), "model.onnx")
    return tmp_path


@pytest.fixture
def opt(folder):
    def run(*arguments, code=0):
        result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
