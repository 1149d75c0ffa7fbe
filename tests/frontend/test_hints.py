"""A hint may mend a slip, but never leads to code that computes something else."""

import itertools
import re

import numpy as np
import pytest

import tilec
from tilec import dtypes
from tilec.frontend.library import BUILTINS
from tilec.frontend.suggestions import holds, suggest
from tilec.reference.elementwise import cast

OTHERS = """
atan2 asin acos atan tan sinh cosh asinh atanh arctanh sinc sinpi cospi sign log10 log3 logb ilogb
logit log_softmax logsumexp logaddexp exp10 expm1 frexp ldexp erfc erfcx erfinv cbrt rcbrt sqr square
atomic_cas atomic_and atomic_or atomic_xor atomic_sub atomic_inc atomic_mul cumprod
cummax cummin nanmax nansum fmax fmin imax softmax median isfinite isin isneginf flip roll trunc randint
randperm rank div sub mul fma norm hardsigmoid logsigmoid argwhere argpartition lexsort split hstack unpad
rescale i4 u4 f8 f128 f8e3m4 f8e4m3fnuz f6e2m3 gelu silu
""".split()  # noqa: SIM905
TYPOS = {
    **{"sqtr": "sqrt", "sqrtt": "sqrt", "epx": "exp", "summ": "sum", "zero": "zeros", "zeroes": "zeros"},
    **{
        "arrange": "arange",
        "maximun": "maximum",
        "minumum": "minimum",
        "sigmiod": "sigmoid",
        "tile": "tiles",
    },
    **{"wehre": "where", "atomicAdd": "atomic_add", "atomci_add": "atomic_add", "cum_sum": "cumsum"},
    **{"arg_max": "argmax", "Exp": "exp", "fp16": "f16", "f23": "f32", "tahn": "tanh", "lgo2": "log2"},
    **{"transpsoe": "transpose", "rnage": "range", "clamp": "clip", "expf": "exp", "log1": "log1p"},
}


def hint_for(expression, a="f32", b="f32"):
    source = f"kernel k(a: {a}[16, 16], b: {b}[16, 16], out y: f64[16, 16]):\n grid: y[:, :] = {expression}"
    with pytest.raises(tilec.CompileError) as caught:
        tilec.loads(source).k.specialize((), {})
    return caught.value.hint


def test_another_function_is_not_a_typo():
    hints = {name: suggest(name, {*BUILTINS, "relu"}) for name in OTHERS if name not in BUILTINS}
    assert {name: hint for name, hint in hints.items() if hint} == {}
    assert hint_for("erfcx(a[:, :])") is None


def test_a_typo_keeps_its_hint():
    assert {name: re.findall("`(.*?)`", suggest(name, BUILTINS) or "") for name in TYPOS} == {
        name: [meant] for name, meant in TYPOS.items()
    }


@pytest.mark.parametrize(("name", "known"), [("row_min", "row_max"), ("k2", "k1"), ("x", "y"), ("mT", "T")])
def test_a_sibling_is_not_a_typo(name, known):
    assert suggest(name, [known]) is None


def test_another_librarys_keyword_is_translated_only_where_ours_exists():
    assert hint_for("sum(a[:, :], dim=0)") == "write `axis=`"
    assert "where=" not in hint_for("sum(a[:, :], mask=True)")
    assert hint_for("a[:, :] * mask") is None
    assert "i64" in hint_for("int(a[:, :])")


def test_a_type_holds_another_if_no_value_changes():
    small = [dtype for dtype in dtypes.BY_NAME.values() if 8 <= dtype.bits <= 16]
    for narrow, wide in itertools.product(small, (*small, dtypes.tf32, dtypes.f32, dtypes.i32, dtypes.u32)):
        values = np.arange(1 << narrow.bits, dtype=f"u{narrow.bytes}").view(narrow.numpy)
        with np.errstate(all="ignore"):
            exact, there = values.astype(np.float64), cast(values, narrow, wide).astype(np.float64)
        expected = wide is narrow or np.array_equal(there, exact, equal_nan=True)
        assert holds(wide, narrow) == expected, (narrow, wide)


@pytest.mark.parametrize(
    ("a", "b", "product"),
    [
        ("bf16", "f8e4m3", "a @ b.to(bf16)"),
        ("f8e5m2", "f16", "a.to(f16) @ b"),
        ("f16", "bf16", "a.to(f32) @ b.to(f32)"),
        ("f32", "f16", "a @ b.to(f32)"),
        ("i8", "bf16", "a.to(bf16) @ b"),
        ("i8", "u8", "a.to(i16) @ b.to(i16)"),
        ("i32", "f32", "a.to(f64) @ b.to(f64)"),
    ],
)
def test_the_cast_for_a_mixed_product_loses_nothing(a, b, product):
    assert re.findall("`(.*?)`", hint_for("a[:, :] @ b[:, :]", a, b)) == [product]


def test_no_cast_is_offered_where_none_is_exact():
    assert "no type holds" in hint_for("a[:, :] @ b[:, :]", "i64", "f32")
    assert "x.to(f64)" in hint_for("where(a[:, :] > 0, a[:, :], 1e300)", "f16")
    assert hint_for("a[:, :] + -1", "u64") is None


def test_a_slip_from_two_names_offers_both():
    assert suggest("atomic_ad", BUILTINS) == "did you mean `atomic_add` or `atomic_and`?"
