"""The one analysis from values to polynomials, with and without bounds."""

from tests.frontend.harness import build
from tilec.analysis.bounds import Bounds
from tilec.analysis.polynomials import Polynomials, ScalarPolynomials, is_of_arguments
from tilec.dialects import tile
from tilec.dialects.queries import kernels_in, ops_in


def printed(*lines):
    """The kernel, and the value of the last line."""
    *statements, last = lines
    body = "".join(f"\n  {line}" for line in (*statements, f"print({last})"))
    module, _ = build(f"kernel k(x: i32[N], a: i32, b: i32):\n grid:{body}")
    (kernel,) = kernels_in(module)
    return kernel, ops_in(kernel, tile.PrintOp)[0].operands[0]


def test_a_chain_may_be_longer_than_the_stack():
    kernel, value = printed("i = a.to(i64)", *["i = i + 1"] * 1200, "i")
    assert str(ScalarPolynomials(kernel)(value)) == "a + 1200"
    assert str(Polynomials(kernel, Bounds(kernel))(value)) == "a + 1200"


def test_what_may_wrap_stays_a_symbol():
    kernel, value = printed("(a + b).to(i64) - a.to(i64)")
    assert not is_of_arguments(ScalarPolynomials(kernel)(value))
    assert not is_of_arguments(Polynomials(kernel, Bounds(kernel))(value))


def test_a_minimum_has_cases_that_agree_with_each_other():
    kernel, value = printed("m = minimum(a.to(i64), b.to(i64))", "m + m")
    assert str(ScalarPolynomials(kernel)(value)) == "2 * min(a, b)"
    assert [str(size) for (size,) in Polynomials(kernel, Bounds(kernel)).cases(value)] == ["2 * a", "2 * b"]


def test_products_of_sums_do_not_explode():
    kernel, value = printed("i = N", *["i = (i // 3 + 1) * (i // 5)"] * 100, "i")
    assert len(str(ScalarPolynomials(kernel)(value))) <= 300
