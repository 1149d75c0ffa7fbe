"""Shows that compile time grows with the program, not faster. Needs no GPU.

python benchmarks/compile_time.py
"""

from __future__ import annotations

import os
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ["TILEC_CACHE_BYTES"] = "0"  # no disk cache

import tilec  # noqa: E402

HEAD = "kernel f[T = bf16, D = 128](q: T[H, S, D], k: T[H, S, D], v: T[H, S, D], out o: T[10, H, S, D]):\n"
GRID = "grid h in range(H), m in tiles(S):\n"
ATTENTION = """\
top, total, acc = full([m], -1e30, f32), zeros([m], f32), zeros([m, D], f32)
for n in tiles(S):
    s = q[h, m, :] @ k[h, n, :].T * rsqrt(D + {i})
    new_top = maximum(top, max(s, axis=1))
    p, keep = exp(s - new_top[:, None]), exp(top - new_top)
    total = total * keep + sum(p, axis=1)
    acc = acc * keep[:, None] + p.to(T) @ v[h, n, :]
    top = new_top
o[{i}, h, m, :] = acc / total[:, None]
"""


def seconds(copies: int) -> float:
    stages = "".join(GRID + textwrap.indent(ATTENTION.format(i=i), "    ") for i in range(copies))
    start = time.perf_counter()
    tilec.loads(HEAD + textwrap.indent(stages, "    ")).f.compile(target="sm_90a")
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds(1)  # imports, and the parser's tables
    one, ten = seconds(1), seconds(10)
    print(f"attention: {one:.2f} s; ten of them in one kernel: {ten:.2f} s, {ten / one:.1f} times as long")
