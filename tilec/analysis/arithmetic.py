"""Integer operations on polynomials. Apart from `polynomials.py`, since a warm start must not import xDSL."""

from __future__ import annotations

import operator

from tilec.abi.sizes import FUNCTIONS, Size

_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_LONGEST = 300  # in characters; products of sums would otherwise grow exponentially


def polynomial_of(kind: str, *operands: Size) -> Size | None:
    """Of a map of this kind, were integers unlimited; None where there is none of a reasonable length."""
    if kind not in _RING and kind not in FUNCTIONS:
        return None
    size: Size = _RING[kind](*operands) if kind in _RING else Size.call(kind, *operands)
    fits = all(coefficient.bit_length() < 64 for _, coefficient in size.terms)
    return size if fits and len(str(size)) <= _LONGEST else None
