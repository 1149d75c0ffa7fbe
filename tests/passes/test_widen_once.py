"""Long attention widens its 8-bit keys and values once, unless it may read only a part of them."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.rewritten import Rewritten
from tilec.compiler import lower
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.passes.tile.widen_once import WidenOnce

SOURCE = """
kernel f(q: f16[H, S, 32], k: f8e4m3[G, L, 32], v: i8[G, L, 32], used: i32, out o: f32[H, S, 32]):
    grid h in range(H), m in tiles(S):
        acc = zeros([m, 32], f32)
        for n in tiles(KEYS):
            s = q[h, m, :] @ k[HEAD, n, :].to(f16).T
            s = where(m.index[:, None] + L - S >= n.index, s, 0)
            acc += s.to(f16) @ v[HEAD, n, :].to(f16)
        o[h, m, :] = acc
"""


def source(keys="L", head="h // (H // G)"):
    return SOURCE.replace("KEYS", keys).replace("HEAD", head)


@pytest.mark.parametrize(
    ("text", "queries", "stages"),
    [
        (source(), 4096, 3),
        (source(), 512, 1),
        (source(keys="m.stop + L - S"), 8192, 3),
        (source(keys="m.stop + L - S"), 2048, 1),
        (source(keys="used"), 4096, 1),
        (source(head="used"), 4096, 1),
    ],
    ids=["long", "short", "causal", "short causal", "some keys", "one head"],
)
def test_where_it_pays(text, queries, stages):
    module = Rewritten(text, [WidenOnce()], H=8, G=8, S=queries, L=8192, used=5).module
    assert len(tile.stages_in(module)) == stages


def test_the_pick_is_for_the_stage_after_those_that_widen():
    """No other stage sees the queries' number, so the binary is for any; but it must still widen."""
    kernel = tilec.loads(source()).f.using(target="sm_90a", backend="sim")
    instance, variant = kernel.specialize((), dict(H=8, G=8, S=4096, L=8192, used=5))
    lowered = lower(instance.module, variant, tilec.Pipeline.default().up_to("specialize"))
    assert [stage for stage, _ in variant.picked] == [2] and len(tile.stages_in(lowered)) == 3


def test_the_answer_stays(backend, monkeypatch):
    monkeypatch.setattr(tunables, "WIDENING_INSTRUCTIONS", 1e6)
    q, k, v = (
        np.random.default_rng(n).integers(-2, 3, shape)
        for n, shape in enumerate([(2, 270, 32), *[(1, 40, 32)] * 2])
    )
    o = np.zeros((2, 270, 32), np.float32)
    given = q.astype(np.float16), k.astype(ml_dtypes.float8_e4m3fn), v.astype(np.int8), 0
    rewritten = Rewritten(source(), [WidenOnce()], *given, o=o)
    rewritten.run(backend)
    assert len(tile.stages_in(rewritten.module)) == 3
    np.testing.assert_array_equal(o, np.tril(q @ k[0].T, 40 - 270) @ v[0])
