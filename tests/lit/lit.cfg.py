"""lit's settings. `pytest tests/test_lit.py` runs these tests, and so does `lit tests/lit`."""

import os
import shlex
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit puts it there
here = Path(__file__).resolve().parent
root = here.parent.parent

config.name = "tilec"
config.suffixes = [".mlir", ".tile"]
config.excludes = ["Inputs"]  # files that tests import or read
config.test_format = lit.formats.ShTest()
config.test_source_root = str(here)
config.test_exec_root = globals()["lit_config"].params.get("output", str(root / "build" / "lit"))
config.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.getenv("PYTHONPATH")]))
# With no GPU in sight, the default target is sm_90a on every machine.
config.environment["CUDA_VISIBLE_DEVICES"] = ""
config.environment["TILEC_CACHE_BYTES"] = "0"  # lit passes no TILEC_CACHE_DIR on, so it would be the user's

python = shlex.quote(sys.executable)
AS_A_WORD = r"(?<![^\s|;&(]){}(?!\S)"
config.substitutions += [
    ("%examples", shlex.quote(str(root / "examples"))),
    (AS_A_WORD.format("tilec"), f"{python} -m tilec"),
    (AS_A_WORD.format("(?:filecheck|FileCheck)"), f"{python} -m filecheck"),
]
