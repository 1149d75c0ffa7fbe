"""Which quotients must be exact, asked of the frontend's IR."""

import pytest

from tests.frontend.harness import build
from tilec.analysis.sensitivity import needing_exact
from tilec.dialects import tile
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.expand_functions import expand_functions


@pytest.mark.parametrize(
    ("result", "is_needed"),
    [
        ("q", True),
        ("where(x > 1, -q, 0)", True),
        ("q + 1", False),
        ("q.to(bf16)", False),
        ("(q * 2).to(f8e4m3)", True),
        ("exp(q - max(q, axis=1, keepdims=True))", False),
        ("exp(q).to(f8e4m3)", False),
        ("tanh(q) + erf(q) + sigmoid(q) + log(q)", False),
        ("isnan(q) | (q == -inf) | (q > 0)", False),
        ("q - 7 > 0", True),
        ("q > 7", True),
        ("sqrt(1 - q)", True),
        ("floor(q @ x)", True),
        ("argmax(q + 1, axis=1, keepdims=True)", True),
        ("sort(q * 2) + 1", True),
        ("(q + 1).bitcast(i32)", True),
        ("a[(q + 1).to(i32), 0]", True),
        ("floor(cumsum(q, axis=1))", True),
        ("cumsum(q, axis=1) + 1", False),
    ],
)
def test_where_a_quotient_goes(result, is_needed):
    module, _ = build(f"""
        kernel k(a: f32[8, 8], out y: f32[8, 8]):
            grid:
                x = a[:, :]
                q = x / 3
                y[:, :] = {result}
    """)
    expand_functions(module)
    quotient = next(op for op in ops_in(module, tile.MapOp) if op.kind.data == "div")
    assert bool(needing_exact([quotient], tile.kernel_of(quotient))) is is_needed
