import pytest

import tilec
from tilec.codegen import ptxas


def test_doctor_reports_each_part(tilec_command):
    subjects = {line.split()[0] for line in tilec_command("doctor").stdout.splitlines()}
    assert {"assembler", "driver", "cache", "backends", "target"} <= subjects


def test_a_missing_assembler_comes_with_its_remedy(tilec_command, monkeypatch):
    monkeypatch.setattr(ptxas, "find_ptxas", ptxas.find_ptxas.__wrapped__)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert "pip install 'nvidia-cuda-nvcc" in tilec_command("doctor", status=1).stdout
    with pytest.raises(tilec.DeviceError, match="ptxas, is not installed"):
        ptxas.assemble("", "sm_90a")
