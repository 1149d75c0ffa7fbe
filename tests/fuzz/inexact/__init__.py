"""Programs on inexact floats, whose results are judged by their distance from the exact ones."""

from tests.fuzz.inexact import attention, products, rows
from tests.fuzz.inexact.chains import elementwise
from tests.fuzz.inexact.program import Program

_LATER = {elementwise: 5, rows.whole_rows: 3, rows.running: 2, products.product: 2}


def _composition(p):
    x = p.matrix(rows=[20, 3, 70], columns=[40, 7, 64, 100])
    for _ in range(p.dice.between(2, 4)):
        x = p.dice.weighted(_LATER)(p, x)


def _elementwise(p):
    elementwise(p, p.matrix(rows=[3, 1, 9], columns=[100, 33, 128], is_for_sums=False), steps=(1, 5))


def _rows(p):
    stage = p.dice.pick([rows.whole_rows, rows.running])
    stage(p, p.matrix(rows=[5, 1, 12], columns=[100, 1, 10, 64, 257, 768]))


def _long_rows(p):
    """Long enough to be streamed, or split among blocks."""
    stage = p.dice.pick([rows.whole_rows, rows.running])
    stage(p, p.matrix(rows=[1, 2], columns=[33000, 4200, 40000, 66000]))


def generate(dice):
    p = Program(dice, "f64" if dice.chance(8) else "f32")
    kinds = {_elementwise: 10, _rows: 10, _long_rows: 3, products.alone: 7, _composition: 8}
    if p.wide == "f32":
        kinds |= {attention.in_one_kernel: 7, attention.composed: 6}
    dice.weighted(kinds)(p)
    return p.finish()
