"""Exported C beside the Python runtime, which compiles for the sizes: `python -m benchmarks.export`."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import tilec
from benchmarks.case import EXAMPLES
from benchmarks.timing import captured, seconds_of
from tilec.export import export_c

MATMULS = [(4096, 4096, 4096), (1000, 1000, 1000), (16, 4096, 4096), (1001, 1001, 1001)]  # M, K, N
SOFTMAXES = [(16384, 1024), (8192, 2048), (4096, 4096), (16384, 1001), (4096, 4099), (256, 65536)]
CALLS = 20
HOST_CALLS = 500  # few enough for the driver's queue
LOOP = """#include "k.h"
int loop(int n, void *a, void *b, void *c) {
    int status = 0;
    while (n--) status |= k_matmul_launch(a, b, c, 64, 64, 64, NULL, 0, NULL);
    return status;
}
"""


def build(folder: Path, kernels: list[tilec.Kernel]) -> ctypes.CDLL:
    for name, text in zip(("k.h", "k.c", "loop.c"), (*export_c("k", kernels), LOOP)):
        (folder / name).write_text(text, encoding="utf-8")
    flags = ["-O2", "-shared", "-fPIC", "-o", "k.so", "-l:libcuda.so.1", "-lm", "-pthread"]
    subprocess.run(["cc", "k.c", "loop.c", *flags], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "k.so"))


def microseconds(call: Callable[[], object]) -> float:
    """On the GPU, from a CUDA graph: the best of five."""

    def burst() -> None:
        for _ in range(CALLS):
            call()

    replay = captured(burst)
    return min(seconds_of(replay) for _ in range(5)) * 1e6 / CALLS


def report(
    library: ctypes.CDLL, kernel: tilec.Kernel, inputs: list[torch.Tensor], sizes: tuple[int, ...]
) -> None:
    expected, room = kernel(*inputs), torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    got = torch.full_like(expected, torch.nan)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*inputs, got)]
    rest = [*map(ctypes.c_int64, sizes), ctypes.c_void_p(room.data_ptr()), ctypes.c_size_t(room.numel())]

    def from_c() -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert library[f"k_{kernel.name}_launch"](*pointers, *rest, stream) == 0

    from_c()
    torch.testing.assert_close(got, expected, rtol=2**-6, atol=expected.abs().mean().item() * 2**-6)
    exported, native = microseconds(from_c), microseconds(lambda: kernel(*inputs))
    print(f"| {kernel.name} | {' × '.join(map(str, sizes))} | {exported:.1f} | {native:.1f} |")


def main() -> None:
    matmul, softmax = (
        tilec.load(EXAMPLES / f"{name}.tile")[name].using(tuning=False) for name in ("matmul", "softmax")
    )
    with tempfile.TemporaryDirectory() as folder:
        library = build(Path(folder), [matmul, softmax])
    print(f"{torch.cuda.get_device_name()}\n| kernel | sizes | C, µs | Python, µs |\n|---|---|---|---|")
    for m, k, n in MATMULS:
        inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((m, k), (k, n))]
        report(library, matmul, inputs, (m, k, n))
    for shape in SOFTMAXES:
        report(library, softmax, [torch.randn(shape, device="cuda")], shape)
    small = torch.randn(3, 64, 64, dtype=torch.bfloat16, device="cuda")
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        assert library.loop(HOST_CALLS, *(ctypes.c_void_p(each.data_ptr()) for each in small)) == 0
        times.append((time.perf_counter() - start) * 1e6 / HOST_CALLS)
    print(f"host time of a matmul from C: {min(times):.1f} µs")


if __name__ == "__main__":
    main()
