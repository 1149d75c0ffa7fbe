import shlex
import shutil

import pytest
from click.testing import CliRunner

from tilec.cli import main


@pytest.fixture
def tilec_command(tmp_path, monkeypatch, examples):
    """Runs a command line in a folder that holds the examples. A traceback fails the test."""
    shutil.copytree(examples, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, input=None):
        result = CliRunner().invoke(main, shlex.split(line), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
