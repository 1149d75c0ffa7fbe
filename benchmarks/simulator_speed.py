"""Times the simulator on one core, at two sizes each, to show that its time follows the work.

python benchmarks/simulator_speed.py
"""

from __future__ import annotations

import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # measure this checkout, whatever is installed

import tilec  # noqa: E402

# A label, the example, and the shapes of its inputs. Each second row has 8 times the work of the one before.
ROWS = (
    ("matmul 256 × 256 × 256", "matmul", [(256, 256)] * 2),
    ("matmul 256 × 256 × 2048", "matmul", [(256, 2048), (2048, 256)]),
    ("attention, S = 300, 2 heads", "attention", [(1, 2, 300, 128)] * 3),
    ("attention, S = 300, 16 heads", "attention", [(1, 16, 300, 128)] * 3),
)
ROUNDS = 3


def seconds(example: str, shapes: list[tuple[int, ...]]) -> float:
    """The least processor time of a call, once the kernel is compiled."""
    kernel = tilec.load(ROOT / "examples" / f"{example}.tile")[example].using(backend="sim")
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(ml_dtypes.bfloat16) for shape in shapes]
    kernel.compile(*inputs)
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        kernel(*inputs)
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    for label, example, shapes in ROWS:
        print(f"{label:<30} {seconds(example, shapes):6.2f} s", flush=True)
