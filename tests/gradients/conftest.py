import pytest

import tilec

SOURCE = """\
kernel gain[T = f32, POWER = 2](
    x: T[M, N], w: T[N], bias: T[N] = None, by: f32 = 1, out y: T[M, N], out top: f32[M]
):
    example M = 3, N = 5
    grid m in tiles(M):
        v = x[m, :] ** POWER * w[:] * by
        y[m, :] = v if bias is None else v + bias[:]
        top[m] = max(x[m, :], axis=1)

# Its forward kernel saves values for the backward one.
kernel attend(q: f32[S, 4], k: f32[S, 4], v: f32[S, 4], out o: f32[S, 4]):
    example S = 5
    grid m in tiles(S):
        top, total, acc = full([m], -3.4e38, f32), zeros([m], f32), zeros([m, 4], f32)
        for n in tiles(S, size=2):
            s = q[m, :] @ k[n, :].T
            new_top = maximum(top, max(s, axis=1))
            p, keep = exp(s - new_top[:, None]), exp(top - new_top)
            top, total, acc = new_top, total * keep + sum(p, axis=1), acc * keep[:, None] + p @ v[n, :]
        o[m, :] = acc / total[:, None]

kernel total(x: f32[N], out y: f32[]):
    grid:
        y[()] = sum(x[:])

kernel bump(inout count: f32[N], x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        count[n] += x[n]
        y[n] = count[n]

kernel mangle(x: f32[N], out y: f32[N] = 0):
    grid n in tiles(N):
        y[n] = atomic_exchange(y[n], x[n]) + atomic_max(y[n], 2 * x[n])
"""


@pytest.fixture(scope="session")
def kernels():
    return tilec.loads(SOURCE, "own.tile")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One that PyTorch has."""
    if not pytest.importorskip("torch").cuda.is_available() and request.param == "cuda":
        pytest.skip("this PyTorch has no CUDA")
    return request.param
