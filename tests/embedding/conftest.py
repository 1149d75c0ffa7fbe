import pytest

import tilec

SOURCE = """\
kernel add[T = f32](x: T[M, N], z: T[M, N], out y: T[M, N]):
    grid m in tiles(M), n in tiles(N):
        y[m, n] = x[m, n] + z[m, n]

kernel scale(x: f32[N], by: f32 = 2, out y: f32[N]):
    grid n in tiles(N):
        y[n] = x[n] * by

kernel tally(inout total: f32[N], x: f32[N], out before: f32[N]):
    grid n in tiles(N):
        before[n] = total[n]
        total[n] += x[n]

kernel reverse_start(x: f32[N], count: i32, out y: f32[N]):
    require count <= N, "too many"
    grid n in tiles(count):
        y[n] = x[count - 1 - n.index]

# Its gathers keep the stages apart, so the first and the last temp share memory.
kernel rotate4(x: f32[N], out y: f32[N]):
    rotate(rotate(rotate(rotate(x))), y=y)

kernel rotate(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        y[n] = x[(n.index + 1) % N]

kernel positions(x: f32[N], out y: i64[N]):
    grid n in tiles(N):
        assert x[n.start] >= 0, "negative"
        y[n] = n.index
"""


@pytest.fixture(scope="session")
def kernels():
    return tilec.loads(SOURCE)


@pytest.fixture
def fresh_kernels():
    """None of them has been compiled or loaded."""
    return tilec.loads(SOURCE)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One that PyTorch has."""
    if not pytest.importorskip("torch").cuda.is_available() and request.param == "cuda":
        pytest.skip("this PyTorch has no CUDA")
    return request.param
