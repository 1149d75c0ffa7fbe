"""An optional input on the command line, and in exported C."""

from pathlib import Path

import numpy as np

from tests.export.harness import STRICT, cuda_include, run_tool
from tests.language.test_optional_inputs import BIAS, SHIFT, X


def test_it_is_left_out_unless_it_is_asked_for(tilec_command):
    Path("k.tile").write_text(SHIFT)
    np.save("x.npy", X)
    np.save("b.npy", BIAS)
    for more, expected in (("", X), ("bias=b.npy", X + BIAS)):
        tilec_command(f"run k.tile x=x.npy {more} --on sim --check -o y.npz")
        assert np.load("y.npz")["y"].tolist() == expected.tolist()
    assert "K = 3" in tilec_command("run k.tile -D table=True --on sim --check").output
    assert "bias" in tilec_command("explain k.tile -D bias=True").output
    assert "-D cannot set" in tilec_command("run k.tile -D bias=1", status=1).output


def test_an_exported_function_has_the_parameter_only_if_asked(tilec_command):
    Path("k.tile").write_text(SHIFT)
    for name, more in (("plain", ""), ("biased", "-D bias=True")):
        tilec_command(f"compile k.tile --emit c --no-fallbacks {more} -o {name}")
        run_tool("gcc", "-std=c99", *STRICT, "-c", f"{name}.c", f"-I{cuda_include()}", folder=Path.cwd())
        header = Path(f"{name}.h").read_text()
        assert (" bias," in header or " bias;" in header) == bool(more)
