"""The script that shows which compiles a change touches."""

from functools import partial

from click.testing import CliRunner

import tilec
from tests.fingerprints import fingerprint, main

SOURCE = "kernel f(x: f32[N], out y: f32[N]):\n    grid n in tiles(N):\n        y[n] = x[n] * {}"


def test_equal_code_has_equal_hashes():
    def hashes(factor):
        return fingerprint(partial(tilec.loads(SOURCE.format(factor)).f.compile, target="sm_80"))

    assert hashes(3) == hashes(3) != hashes(5)


def test_only_what_differs_is_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_BYTES", "0")
    pattern, earlier = "saxpy.*sm_8[06]", tmp_path / "before.txt"
    first, second = CliRunner().invoke(main, [pattern]).output.splitlines()
    earlier.write_text(f"{first}\n{second[:-1]}?\n")
    result = CliRunner().invoke(main, [pattern, "--against", str(earlier)])
    assert (result.exit_code, result.output) == (1, f"{second}\n1 of 2 differ\n")
